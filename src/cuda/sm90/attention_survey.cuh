// Only the device can tell scattered blocks from bands, so it samples the layout.
#pragma once

#include "cuda/common/attention_walk.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {

constexpr int kSurveySamples = 384;

/// One of `count`, spread evenly over the threads by an irrational `multiplier`.
__device__ __forceinline__ int32_t pick(uint32_t multiplier, int32_t count) {
  return static_cast<int32_t>(__umulhi(threadIdx.x * multiplier, count));
}

/// Adds each thread's numbers to the `totals`, which start at 0.
template <int kCount>
__device__ __forceinline__ void add_up(const int (&own)[kCount], uint32_t* totals) {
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
  const int32_t source = source_matrix(p.kept, pick(0x9e3779b9U, p.batches), pick(0xd1b54a33U, p.heads));
  const int32_t first_line = pick(0xabc98389U, rows.lines) & -kStepCells;
  const int32_t word = pick(0x8cb92ba7U, rows.words_per_line);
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

/// Whether two neighbouring tiles stream nearly the same blocks. A thread takes one stored block, and looks
/// for its column in the other lines of both.
__device__ __forceinline__ bool is_banded(const AttentionProblem& p, uint32_t* counts) {
  // Any number of a tile's lines divides it.
  constexpr int kWeight = 12;
  const Operand& layout = p.kept.pattern.kept;
  const AxisIndex& rows = layout.index.rows;
  const int32_t entries = rows.offsets[layout.index.source_batches * rows.lines];
  if (entries == 0) return false;
  const int32_t entry = pick(0x9e3779b9U, entries);
  const int32_t column = rows.cell_of[entry];
  const int32_t line = rows.line_of[entry];
  const auto row = static_cast<int32_t>(static_cast<uint32_t>(line) % rows.lines);
  const int tile_lines = kUnit >> layout.block_shift;
  // In its own tile, and in the other.
  int stored[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kStepCells; ++i) {
    const int32_t other = row ^ (i % kStepCells) ^ (i / kStepCells * tile_lines);
    if (i % kStepCells < tile_lines && other < rows.lines)
      stored[i / kStepCells] += rows.word(line - row + other, column >> 5).has(column & 31);
  }
  const int weight = kWeight / stored[0];
  add_up({weight, stored[1] == 0 ? weight : 0}, counts);
  // A shared tile takes about a tenth less time for each step.
  return 10 * counts[1] <= counts[0];
}

/// For a whole thread block; every one comes to the same answer. `counts` is shared memory.
__device__ __forceinline__ Course choose_course(const AttentionProblem& p, const ScatteredPlan& scattered,
                                                bool may_share, SurveyCounts& counts) {
  if (!scattered.is_possible() && !may_share) return kUsualCourse;
  if (threadIdx.x == 0) counts = {};
  __syncthreads();
  if (scattered.is_possible() && is_scattered(p, scattered, counts.scattered)) return kScatteredCourse;
  return may_share && is_banded(p, counts.banded) ? kBandedCourse : kUsualCourse;
}

}  // namespace brickwork::cuda::sm90
