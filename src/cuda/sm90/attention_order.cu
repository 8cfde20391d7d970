// A counting sort of attention tiles by the latest time at which each should start.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/common/attention_walk.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {
namespace {

/// Also the number of buckets.
constexpr int kThreads = 1024;
/// What a tile costs beside its steps, in streamed tokens.
constexpr float kTileOverhead = 64;

/// The tokens that the tile's longest line streams.
template <bool kByKeys>
__device__ float weight_of(const AttentionProblem& p, const Tile& tile, int tile_tokens) {
  using Range = TileRange<kByKeys>;
  const Range range(p, tile, tile_tokens);
  if (range.first_block == range.end_block) return kTileOverhead;
  const int shift = p.kept.pattern.kept.block_shift;
  const AxisIndex& axis = Range::axis(p);
  const int32_t first_line =
      source_matrix(p.kept, tile.batch, kByKeys ? tile.head * p.group() : tile.head) * axis.lines;
  int32_t blocks = 0;
#pragma unroll 4
  for (int32_t line = range.own_begin >> shift; line <= (range.own_end - 1) >> shift; ++line) {
    const int2 entries = range.entries_of(p, first_line + line);
    blocks = max(blocks, entries.y - entries.x);
  }
  return kTileOverhead + static_cast<float>(blocks << shift) * static_cast<float>(kByKeys ? p.group() : 1);
}

/// One thread block for each pass.
__global__ void __launch_bounds__(kThreads)
    order_kernel(const __grid_constant__ AttentionProblem p, TileSchedule by_queries, TileSchedule by_keys,
                 uint32_t* needs_repair) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Reduce::TempStorage reduce_storage;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t starts[kThreads];
  __shared__ float total;

  allow_next_kernel();
  const TileSchedule schedule = blockIdx.x == 0 ? by_queries : by_keys;
  const TileGrid& grid = schedule.grid;
  const auto tiles = static_cast<uint32_t>(grid.tiles);
  const uint32_t workers = schedule.workers();
  float* weights = schedule.weights;
  if (threadIdx.x == 0) *schedule.counter = *needs_repair = 0;
  if (tiles <= workers) return;

  float sum = 0;
#pragma unroll 2
  for (uint32_t tile = threadIdx.x; tile < tiles; tile += kThreads) {
    sum += weights[tile] = blockIdx.x == 0 ? weight_of<false>(p, grid.at(tile), grid.tile_tokens)
                                           : weight_of<true>(p, grid.at(tile), grid.tile_tokens);
  }
  sum = Reduce(reduce_storage).Sum(sum);
  if (threadIdx.x == 0) total = sum;
  starts[threadIdx.x] = 0;
  __syncthreads();

  // The run lasts from time 0 to 1, and a tile should start twice its own length before the end.
  const float lead_per_weight = 2.0F * static_cast<float>(workers) / total;
  const auto bucket_of = [&](uint32_t tile) -> uint32_t& {
    const float time = fminf(__fdividef(static_cast<float>(tile), static_cast<float>(tiles)),
                             __fmaf_rn(-lead_per_weight, weights[tile], 1.0F));
    // Squeezes all the times before 0 into the first half of the buckets.
    const float place = time < 0 ? __frcp_rn(1 - time) : 1 + time;
    return starts[min(static_cast<int>(place * (kThreads / 2)), kThreads - 1)];
  };
  for (uint32_t tile = workers + threadIdx.x; tile < tiles; tile += kThreads) atomicAdd(&bucket_of(tile), 1);
  __syncthreads();
  Scan(scan_storage).ExclusiveSum(starts[threadIdx.x], starts[threadIdx.x]);
  __syncthreads();
  for (uint32_t tile = workers + threadIdx.x; tile < tiles; tile += kThreads) {
    schedule.order[workers + atomicAdd(&bucket_of(tile), 1)] = tile;
  }
}

}  // namespace

void order_tiles(const Queue& queue, const AttentionProblem& problem, const TileSchedule& by_queries,
                 const TileSchedule* by_keys, uint32_t* needs_repair) {
  launch<order_kernel>(queue, by_keys == nullptr ? 1 : 2, kThreads, 0, problem, by_queries,
                       by_keys == nullptr ? by_queries : *by_keys, needs_repair);
}

}  // namespace brickwork::cuda::sm90
