// Cuts long attention tiles, and sorts the tasks by the latest time at which each should start.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/common/attention_lengths.cuh"
#include "cuda/common/attention_parts.h"

namespace brickwork::cuda {

/// Also the number of buckets.
constexpr int kListingThreads = 1024;
/// What a task costs beside its steps, in streamed tokens.
constexpr float kTaskOverhead = 64;
/// Of the mean length.
constexpr float kFillerShare = 0.7F;

struct ListingRules {
  /// The tasks that run at once.
  uint32_t workers;
  /// So many tiles go by number, without waiting for the list, unless they are longer than `whole_length`.
  uint32_t first_round;
  /// In streamed tokens.
  float whole_length;
  float shortest_part;
};

/// The sum of `term(tile)` over all tiles, in a fixed order, for every thread.
template <class Term>
__device__ float sum_over(uint32_t tiles, const Term& term) {
  using Reduce = cub::BlockReduce<float, kListingThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float total;
  float sum = 0;
#pragma unroll 1
  for (uint32_t tile = threadIdx.x; tile < tiles; tile += kListingThreads) sum += term(tile);
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) total = sum;
  __syncthreads();
  return total;
}

/// Where tiles are cut and when their tasks start.
struct Timetable {
  uint32_t tiles;
  uint32_t first_round;
  /// In streamed tokens: a worker's share of all work, and the lengths that decide on cuts.
  float share;
  float whole_length;
  float part_length;
  /// Tiles below this length, from this number on, wait to fill the gaps at the end.
  float filler_length;
  float first_filler;

  __device__ bool is_listed(uint32_t tile, float length) const {
    return tile >= first_round || length > whole_length;
  }
  __device__ bool outlasts_others(float length) const { return length > fmaxf(whole_length, share); }

  __device__ int parts_of(float length) const {
    if (!outlasts_others(length)) return 1;
    return clamped(static_cast<int>(__fdividef(length, part_length)), 1, TileTask::kMaxParts);
  }

  /// The run lasts from time 0 to 1, and a task should start twice its own length before the end.
  __device__ int bucket_of(uint32_t tile, float length, int parts) const {
    const float duration = __fdividef(kTaskOverhead + __fdividef(length, static_cast<float>(parts)), share);
    const auto number = static_cast<float>(tile);
    const bool is_filler = length < filler_length && number >= first_filler;
    const float time = fminf(is_filler ? 1 : __fdividef(number, static_cast<float>(tiles)), 1 - 2 * duration);
    // Squeezes all the times before 0 into the first half of the buckets.
    const float place = time < 0 ? __fdividef(1, 1 - time) : 1 + time;
    return min(static_cast<int>(place * (kListingThreads / 2)), kListingThreads - 1);
  }
};

/// Also writes the lengths.
__device__ inline Timetable make_timetable(const AttentionProblem& p, const TileGrid& grid, bool by_keys,
                                           const ListingRules& rules, float* lengths) {
  Timetable table{static_cast<uint32_t>(grid.tiles), rules.first_round, 0, rules.whole_length};
  const auto workers = static_cast<float>(rules.workers);
  const float total = sum_over(table.tiles, [&](uint32_t tile) {
    const float length = by_keys ? measure<true>(p, grid, tile) : measure<false>(p, grid, tile);
    return kTaskOverhead + (lengths[tile] = length);
  });
  table.share = __fdividef(total, workers);
  const float long_total = sum_over(
      table.tiles, [&](uint32_t tile) { return table.outlasts_others(lengths[tile]) ? lengths[tile] : 0; });
  // The second bound keeps the parts within the slots, of which each worker has one.
  table.part_length =
      fmaxf(fmaxf(table.share / 2, __fdividef(long_total, workers + 0.5F)), rules.shortest_part);

  // Fillers find nothing in L2, so there are no more than it takes for half a round.
  const auto tiles = static_cast<float>(table.tiles);
  const float mean = __fdividef(total, tiles);
  table.filler_length = kFillerShare * mean - kTaskOverhead;
  const float filler_total = sum_over(table.tiles, [&](uint32_t tile) {
    return lengths[tile] < table.filler_length ? kTaskOverhead + lengths[tile] : 0;
  });
  table.first_filler = tiles * (1 - __fdividef(mean * workers / 2, filler_total));
  return table;
}

/// For a whole thread block of kListingThreads. Fills `tasks` and the cut tiles of `cuts`; `spare_lengths` is
/// scratch for each tile.
__device__ __forceinline__ TaskCounts list_tasks(const AttentionProblem& p, const TileParts& cuts,
                                                 bool by_keys, const ListingRules& rules,
                                                 float* spare_lengths, TileTask* tasks) {
  // Up to this many keep their lengths in shared memory.
  constexpr int kFewTiles = 8192;
  using Scan = cub::BlockScan<uint32_t, kListingThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t starts[kListingThreads];
  __shared__ uint32_t cut_tiles;
  __shared__ uint32_t slots;
  __shared__ float few_lengths[kFewTiles];

  float* lengths = cuts.grid.tiles <= kFewTiles ? few_lengths : spare_lengths;
  starts[threadIdx.x] = 0;
  if (threadIdx.x == 0) cut_tiles = slots = 0;
  const Timetable table = make_timetable(p, cuts.grid, by_keys, rules, lengths);
  // Takes places in the bucket of each listed tile, and calls `visit(tile, parts, first place)`.
  const auto take_places = [&](const auto& visit) {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < table.tiles; tile += kListingThreads) {
      const float length = lengths[tile];
      if (!table.is_listed(tile, length)) continue;
      const int parts = table.parts_of(length);
      visit(tile, parts, atomicAdd(&starts[table.bucket_of(tile, length, parts)], parts));
    }
    __syncthreads();
  };

  take_places([](uint32_t, int, uint32_t) {});
  uint32_t listed;
  Scan(scan_storage).ExclusiveSum(starts[threadIdx.x], starts[threadIdx.x], listed);
  __syncthreads();
  take_places([&](uint32_t tile, int parts, uint32_t place) {
    TileTask task{tile};
    if (parts > 1) {
      task.slot = static_cast<std::int16_t>(atomicAdd(&slots, parts));
      task.parts = static_cast<std::uint8_t>(parts);
      cuts.cut_tiles[atomicAdd(&cut_tiles, 1)] = task;
    }
#pragma unroll 1
    for (; task.part < parts; ++task.part, ++task.slot) tasks[place + task.part] = task;
  });
  return {0, listed, cut_tiles};
}

}  // namespace brickwork::cuda
