// The forward pass for scattered blocks of 16, where merged block rows would mostly multiply absent cells.
//
// Each warp owns one block row and multiplies only that row's blocks, with mma.sync. L2 could not serve each
// warp by itself, so one more warp brings all keys and values through a ring of stages, once for the tile.
#include <cute/arch/copy_sm75.hpp>

#include "cuda/common/attention_walk.cuh"
#include "cuda/sm80/warp_math.cuh"
#include "cuda/sm90/attention_softmax.cuh"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int kStages = 7;

struct ScatteredMemory {
  /// Keys and values, each as two boxes: the panels of kUnit tokens, or twice as many narrow tokens.
  alignas(kStageAlignment) char boxes[kStages][2][2][kPanelBytes];
  BarrierPair barriers[kStages];
};

template <class T, int kDim>
class ScatteredWarp {
  static constexpr int kSlices = kDim / kSlice;
  static constexpr int kStageCells = 2 * kUnit / kDim * kStepCells;
  using Queries = uint32_t[kSlices][4];
  using Sums = float[kSlices][kSquareSums];

 public:
  __device__ ScatteredWarp(const AttentionParams& params, ScatteredMemory& memory)
      : params_(params), p_(params.problem), memory_(memory) {}

  __device__ __forceinline__ void load(const Tile& tile, int32_t cells) {
    const int32_t key_head = tile.head / p_.group();
    for (int32_t first = 0; first < cells; first += kStageCells, next_stage()) {
      BarrierPair& barriers = memory_.barriers[stage_];
      Barrier::wait(&barriers.empty, phase_ ^ 1U);
      if (!cute::elect_one_sync()) continue;
      Barrier::arrive_and_expect_tx(&barriers.full, sizeof(memory_.boxes[0]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const TokenMap& from = params_.steps[i / 2];
        const int offset = i % 2 * kUnit;
        cute::SM90_TMA_LOAD_4D::copy(&from.map, &barriers.full, params_.streamed_hint,
                                     memory_.boxes[stage_][i / 2][i % 2], kDim == kUnit ? 0 : offset,
                                     first * kCellTokens + (kDim == kUnit ? offset : 0),
                                     key_head & from.head_mask, tile.batch & from.batch_mask);
      }
    }
  }

  /// `own` is this warp's line, and `cells` are those that pass by for the whole tile.
  __device__ __forceinline__ void attend(const Tile& own, int32_t cells) {
    const TileRange<false> range(p_, own, kCellTokens);
    const int32_t line = range.first_line(p_, own);
    const auto bits_from = [&](int32_t cell) {
      return cell < range.end_block ? range.axis(p_).word(line, cell >> 5).bits : 0;
    };
    Queries q;
    load_queries(own, q);
    Sums out = {};
    RunningSoftmax softmax;
    uint32_t bits = 0;
    uint32_t next_bits = bits_from(0);
    for (int32_t first = 0; first < cells; first += kStageCells, next_stage()) {
      if (first % kWordBits == 0) {
        bits = uniform(next_bits) & low_bits(range.end_block - first);
        next_bits = bits_from(first + kWordBits);
      }
      Barrier::wait(&memory_.barriers[stage_].full, phase_);
      for (uint32_t stored = bits & low_bits(kStageCells); stored != 0; stored &= stored - 1) {
        const int cell = lowest_bit(stored);
        add_cell(cell, (first + cell) * kCellTokens, own.first_token, q, softmax, out);
      }
      bits >>= kStageCells;
      arrive(memory_.barriers[stage_].empty);
    }
    store(own, softmax, out);
  }

 private:
  __device__ void next_stage() {
    phase_ ^= uint32_t{stage_ == kStages - 1};
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

  __device__ __forceinline__ void load_queries(const Tile& own, Queries& q) const {
#pragma unroll
    for (int i = 0; i < kSlices * 4; ++i) {
      const int32_t query = own.first_token + row_at(i % 2);
      const int column = i / 2 * 8 + col_at(0);
      const T* pair = p_.q.row<T>(own.batch, own.head, query) + column;
      q[i / 4][i % 4] = query < p_.queries && column < p_.dim ? *reinterpret_cast<const uint32_t*>(pair) : 0;
    }
  }

  __device__ __forceinline__ void add_cell(int cell, int32_t key, int32_t query, const Queries& q,
                                           RunningSoftmax& softmax, Sums& out) const {
    const auto keys_of = [&](int row) { return min(p_.keys, query + row + p_.kept.diagonal + 1) - key; };
    float scores[kSquareSums] = {};
    if (keys_of(0) < kCellTokens) [[unlikely]]
      drop_scores<false>(scores, [&](int row) { return (1U << clamped(keys_of(row), 0, kCellTokens)) - 1; });
    const uint32_t keys = cute::cast_smem_ptr_to_uint(memory_.boxes[stage_]) + cell * kCellTokens * kRowBytes;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) multiply<false>(scores, q[slice], keys, slice);
    uint32_t weights[4];
    softmax.add<T, false>(scores, PresentCells{1}, params_.scale, weights);
    if (__any_sync(kAllLanes, softmax.has_large_weights())) [[unlikely]] {
      float factors[2];
      softmax.add_again<T>(scores, PresentCells{1}, params_.scale, weights, factors);
#pragma unroll
      for (int i = 0; i < kSlices * kSquareSums; ++i)
        out[i / kSquareSums][i % kSquareSums] *= factors[row_slot(i)];
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      multiply<true>(out[slice], weights, keys + 2 * kPanelBytes, slice);
  }

  /// Adds `left` times one slice of the cell at an address, which is transposed unless it holds values.
  template <bool kValues>
  __device__ __forceinline__ static void multiply(float (&sums)[kSquareSums], const uint32_t* left,
                                                  uint32_t cell, int slice) {
    using Math = sm80::HalfMath<std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16>;
    using Load = std::conditional_t<kValues, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    const int lane = lane_id();
    const int row = lane % 8 + (kValues ? lane / 8 % 2 : lane / 16) * 8;
    const int vector = kValues ? lane / 16 : lane / 8 % 2;
    // The swizzle of `vector_at`, in a form that takes one register for all slices.
    const uint32_t first = cell + row * kRowBytes + (vector ^ lane % 8) * kVectorBytes;
    const uint32_t address = (first ^ slice % 4 * 2 * kVectorBytes) + slice / 4 * kPanelBytes;
    typename Math::Right right;
    auto& [q0, q1, q2, q3] = right.at;
    Load::copy(*static_cast<cute::uint128_t*>(__cvta_shared_to_generic(address)), q0, q1, q2, q3);
    Math::multiply(sums, {left[0], left[1], left[2], left[3]}, right);
  }

  __device__ __forceinline__ void store(const Tile& own, const RunningSoftmax& softmax,
                                        const Sums& out) const {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int32_t query = own.first_token + row_at(slot);
      const FinishedRow finished = softmax.finish(params_, slot, query < p_.queries);
      if (query >= p_.queries) continue;
      if (lane_member() == 0) write_statistics(p_, own.batch, own.head, query, finished.statistics);
      T* row = p_.out.row<T>(own.batch, own.head, query) + col_at(0);
#pragma unroll
      for (int half = 0; half < 2 * kSlices; ++half) {
        const float* pair = out[half / 2] + half % 2 * 4 + slot * 2;
        const auto scaled = [&](float sum) { return finished.factor == 0 ? 0 : sum * finished.factor; };
        if (half * 8 < p_.value_dim)
          reinterpret_cast<Vector<T, 2>&>(row[half * 8]) = round_pair<T>(scaled(pair[0]), scaled(pair[1]));
      }
    }
  }

  const AttentionParams& params_;
  const AttentionProblem& p_;
  ScatteredMemory& memory_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

template <class T, int kDim>
__global__ void __launch_bounds__((most_scattered_lines(kDim) + 1) * kWarpSize, 1)
    scattered_kernel(const __grid_constant__ AttentionParams params) {
  const ScatteredPlan& plan = params.schedules[kUsualCourse].scattered;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (__ldcg(plan.is_chosen) == 0) return;

  extern __shared__ __align__(kStageAlignment) char shared[];
  auto& memory = *reinterpret_cast<ScatteredMemory*>(shared);
  if (threadIdx.x < kStages) {
    Barrier::init(&memory.barriers[threadIdx.x].full, 1);
    Barrier::init(&memory.barriers[threadIdx.x].empty, plan.lines());
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  ScatteredWarp<T, kDim> worker(params, memory);
  for (uint32_t number = blockIdx.x; number < plan.grid.tiles; number += gridDim.x) {
    const Tile tile = plan.grid.at(number);
    const int32_t cells = TileRange<false>(params.problem, tile, plan.grid.tile_tokens).end_block;
    if (warp == plan.lines()) {
      worker.load(tile, cells);
    } else {
      worker.attend({tile.batch, tile.head, tile.first_token + warp * kCellTokens}, cells);
    }
  }
}

template <class T, int kDim>
void launch_kernel(const Queue& queue, const AttentionParams& params) {
  static_assert(sizeof(ScatteredMemory) <= shared_budget(1));
  allow_shared_memory<scattered_kernel<T, kDim>>(queue, sizeof(ScatteredMemory));
  launch_early<scattered_kernel<T, kDim>>(queue, params.schedules[kUsualCourse].thread_blocks,
                                          (params.schedules[kUsualCourse].scattered.lines() + 1) * kWarpSize,
                                          sizeof(ScatteredMemory), params);
}

}  // namespace

void attend_if_scattered(const Queue& queue, const AttentionParams& params) {
  with_instance(params.problem,
                [&]<DType kDType, int kDim>() { launch_kernel<HalfType<kDType>, kDim>(queue, params); });
}

}  // namespace brickwork::cuda::sm90
