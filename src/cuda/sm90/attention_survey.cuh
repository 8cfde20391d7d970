// Only the device can tell scattered blocks from bands, so it samples the layout.
#pragma once

#include "cuda/common/attention_walk.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {

constexpr uint32_t kSurveySamples = 384;

/// One of `count`, spread evenly over the samples by an irrational `multiplier`.
__device__ __forceinline__ int32_t pick(uint32_t sample, uint32_t multiplier, int32_t count) {
  return static_cast<int32_t>(__umulhi(sample * multiplier, count));
}

/// Adds each thread's numbers to the `totals`, which some thread has just cleared.
template <int kCount>
__device__ __forceinline__ void add_up(const int (&own)[kCount], uint32_t* totals) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int sum = __reduce_add_sync(kAllLanes, threadIdx.x < kSurveySamples ? own[i] : 0);
    if (lane_id() == 0) atomicAdd(&totals[i], sum);
  }
  __syncthreads();
}

/// A thread looks at one word of the lines that a tile would merge.
__device__ __forceinline__ bool is_scattered(const AttentionProblem& p, const ScatteredPlan& plan,
                                             uint32_t* counts) {
  const AxisIndex& rows = p.kept.pattern.kept.index.rows;
  const int32_t source = source_matrix(p.kept, pick(threadIdx.x, 0x9e3779b9U, p.batches),
                                       pick(threadIdx.x, 0xd1b54a33U, p.heads));
  const int32_t first_line = pick(threadIdx.x, 0xabc98389U, rows.lines) & -kStepCells;
  const int32_t word = pick(threadIdx.x, 0x8cb92ba7U, rows.words_per_line);
  const int32_t keys_in_reach = min(p.keys, first_line * kCellTokens + kUnit + p.kept.diagonal);
  const uint32_t in_reach = low_bits((keys_in_reach >> 4) - word * kWordBits);
  uint32_t merged = 0;
  int stored = 0;
#pragma unroll
  for (int i = 0; i < kStepCells; ++i) {
    const int32_t line = source * rows.lines + min(first_line + i, rows.lines - 1);
    const uint32_t bits = rows.word(line, word).bits & in_reach;
    merged |= bits;
    stored += __popc(bits);
  }
  add_up({__popc(in_reach), stored, __popc(merged)}, counts);
  return plan.cost(static_cast<float>(counts[0]), static_cast<float>(counts[1]) / kStepCells) <
         static_cast<float>(counts[2]);
}

/// Whether two neighbouring tiles, of one or two lines each, stream nearly the same blocks. The threads go
/// through all words of some such pairs.
__device__ __forceinline__ bool is_banded(const AttentionProblem& p, uint32_t* counts) {
  constexpr uint32_t kFewestPairs = 12;
  // A shared tile takes that much less time for each step.
  constexpr float kGain = 1.1F;
  const Operand& layout = p.kept.pattern.kept;
  const AxisIndex& rows = layout.index.rows;
  const uint32_t words = rows.words_per_line;
  const int tile_lines = kUnit >> layout.block_shift;
  int apart = 0;
  int together = 0;
  for (uint32_t i = threadIdx.x;
       i < max(kSurveySamples, kFewestPairs * words) && threadIdx.x < kSurveySamples; i += kSurveySamples) {
    const uint32_t pair = i / words + 1;
    const int64_t source = pick(pair, 0xd1b54a33U, static_cast<int32_t>(layout.index.source_batches));
    const int32_t first = pick(pair, 0x9e3779b9U, rows.lines) & -(2 * tile_lines);
    const auto bits = [&](int line) {
      return rows.word(source * rows.lines + min(first + line, rows.lines - 1), i % words).bits;
    };
    const uint32_t upper = bits(0) | bits(tile_lines - 1);
    const uint32_t lower = bits(tile_lines) | bits(2 * tile_lines - 1);
    apart += __popc(upper) + __popc(lower);
    together += 2 * __popc(upper | lower);
  }
  add_up({apart, together}, counts);
  return static_cast<float>(counts[1]) < kGain * static_cast<float>(counts[0]);
}

/// For a whole thread block; every one comes to the same answer. `counts` is shared memory.
__device__ __forceinline__ Course choose_course(const AttentionProblem& p, const ScatteredPlan& scattered,
                                                bool may_share, uint32_t (&counts)[3]) {
  if (!scattered.is_possible() && !may_share) return kUsualCourse;
  if (threadIdx.x < 3) counts[threadIdx.x] = 0;
  if (may_share) return is_banded(p, counts) ? kBandedCourse : kUsualCourse;
  return is_scattered(p, scattered, counts) ? kScatteredCourse : kUsualCourse;
}

}  // namespace brickwork::cuda::sm90
