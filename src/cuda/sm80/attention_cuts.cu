// Cuts the attention tiles that would leave most of the device idle, and joins their parts.
#include "cuda/common/attention_join.cuh"
#include "cuda/common/attention_lengths.cuh"
#include "cuda/common/block_sum.cuh"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/warp_math.cuh"

namespace brickwork::cuda::sm80 {
namespace {

constexpr int kCuttingThreads = 1024;
constexpr int kJoiningThreads = 256;

__global__ void __launch_bounds__(kCuttingThreads)
    cut_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileCuts cuts,
               bool by_keys) {
  // In shares of all work. Parts of a shorter tile would only push others into a second round.
  constexpr float kLongestWhole = 1.5F;
  constexpr float kGrowth = 1.2F;
  __shared__ uint32_t cut_count;
  __shared__ uint32_t used_slots;
  if (threadIdx.x == 0) cut_count = used_slots = 0;
  const TileGrid& grid = cuts.parts.grid;
  const auto tiles = static_cast<uint32_t>(grid.tiles);
  const auto slots = static_cast<float>(cuts.slots);
  const float total = sum_over<kCuttingThreads>(tiles, [&](uint32_t tile) {
    const float length = by_keys ? measure<true>(p, grid, tile) : measure<false>(p, grid, tile);
    return kTaskOverhead + (cuts.lengths[tile] = length);
  });

  // As many thread blocks run at once as there are slots.
  const float share = total / slots;
  float part_length = fmaxf(share / 2, cuts.shortest_part);
  const auto parts_of = [&](uint32_t tile) {
    const float length = cuts.lengths[tile];
    return length < kLongestWhole * share
               ? 1
               : clamped<float>(truncf(length / part_length), 1, TileTask::kMaxParts);
  };
  // All that would delay the end must fit in the first round. Fewer tiles than slots are that long.
  const auto urgent_tasks = [&](uint32_t tile) { return cuts.lengths[tile] > share ? parts_of(tile) : 0; };
  while (sum_over<kCuttingThreads>(tiles, urgent_tasks) > slots) part_length *= kGrowth;

#pragma unroll 1
  for (uint32_t tile = threadIdx.x; tile < tiles; tile += kCuttingThreads) {
    const auto parts = static_cast<std::uint8_t>(parts_of(tile));
    if (parts == 1) continue;
    cuts.lengths[tile] = -1;
    TileTask task{tile, static_cast<std::int16_t>(atomicAdd(&used_slots, parts)), 0, parts};
    cuts.parts.cut_tiles[atomicAdd(&cut_count, 1)] = task;
    for (; task.part < parts; ++task.part, ++task.slot) cuts.tasks[task.slot] = task;
  }
  __syncthreads();
  for (uint32_t slot = used_slots + threadIdx.x; slot < cuts.slots; slot += kCuttingThreads)
    cuts.tasks[slot] = {};
  if (threadIdx.x == 0) *cuts.parts.cut_count = cut_count;
}

template <class T, Pass kPass>
__global__ void __launch_bounds__(kJoiningThreads)
    join_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileParts parts) {
  join_parts<T, kPass>(p, parts, *parts.cut_count);
}

}  // namespace

void cut_tiles(const Queue& queue, Pass pass, const AttentionParams& params) {
  launch<cut_kernel>(queue, 1, kCuttingThreads, 0, params.problem, params.cuts, pass == Pass::kKeyGradients);
}

void join_cut_tiles(const Queue& queue, Pass pass, const AttentionParams& params) {
  with_precision(params.problem.dtype, false, [&]<Precision kPrecision>() {
    if constexpr (kPrecision != Precision::kFloat64) {
      with_pass(pass, [&]<Pass kPass>() {
        launch<join_kernel<typename WarpMath<kPrecision>::Element, kPass>>(
            queue, params.cuts.slots, kJoiningThreads, 0, params.problem, params.cuts.parts);
      });
    }
  });
}

}  // namespace brickwork::cuda::sm80
