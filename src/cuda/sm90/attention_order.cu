// Cuts long attention tiles, and sorts the tasks by the latest time at which each should start.
#include <cub/block/block_scan.cuh>

#include "cuda/common/block_sum.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/sm90/attention_survey.cuh"
#include "cuda/sm90/attention_tasks.cuh"

namespace brickwork::cuda::sm90 {
namespace {

/// Also the number of buckets.
constexpr int kThreads = 1024;
/// Of the mean length.
constexpr float kFillerShare = 0.7F;
/// Up to this many keep their lengths in shared memory.
constexpr int kFewTiles = 8192;

/// Where tiles are cut and when their tasks start.
struct Timetable {
  uint32_t tiles;
  uint32_t workers;
  /// In streamed tokens: a team's share of all work, and the lengths that decide on cuts.
  float share;
  float whole_length;
  float part_length;
  /// Tiles below this length, from this number on, wait to fill the gaps at the end.
  float filler_length;
  float first_filler;

  __device__ bool is_listed(uint32_t tile, float length) const {
    return tile >= workers || length > whole_length;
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
    return min(static_cast<int>(place * (kThreads / 2)), kThreads - 1);
  }
};

/// Also writes the lengths.
__device__ Timetable make_timetable(const AttentionProblem& p, const TileSchedule& schedule, bool by_keys,
                                    float* lengths) {
  const TileGrid& grid = schedule.parts.grid;
  Timetable table{static_cast<uint32_t>(grid.tiles), schedule.workers(), 0, whole_length(p, schedule)};
  const auto workers = static_cast<float>(table.workers);
  const float total = sum_over<kThreads>(table.tiles, [&](uint32_t tile) {
    const float length = by_keys ? measure<true>(p, grid, tile) : measure<false>(p, grid, tile);
    return kTaskOverhead + (lengths[tile] = length);
  });
  table.share = __fdividef(total, workers);
  const float long_total = sum_over<kThreads>(
      table.tiles, [&](uint32_t tile) { return table.outlasts_others(lengths[tile]) ? lengths[tile] : 0; });
  // The second bound keeps the parts within the slots, of which each team has one.
  table.part_length = fmaxf(fmaxf(table.share / 2, __fdividef(long_total, workers + 0.5F)), kShortestPart);

  // Fillers find nothing in L2, so there are no more than it takes for half a round.
  const auto tiles = static_cast<float>(table.tiles);
  const float mean = __fdividef(total, tiles);
  table.filler_length = kFillerShare * mean - kTaskOverhead;
  const float filler_total = sum_over<kThreads>(table.tiles, [&](uint32_t tile) {
    return lengths[tile] < table.filler_length ? kTaskOverhead + lengths[tile] : 0;
  });
  table.first_filler = tiles * (1 - __fdividef(mean * workers / 2, filler_total));
  return table;
}

/// One thread block for each schedule.
__global__ void __launch_bounds__(kThreads)
    order_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileSchedule by_queries,
                 const __grid_constant__ TileSchedule second, bool backward) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t starts[kThreads];
  __shared__ uint32_t cut_tiles;
  __shared__ uint32_t slots;
  __shared__ uint32_t survey_counts[3];
  __shared__ float few_lengths[kFewTiles];

  allow_next_kernel();
  const TileSchedule& schedule = blockIdx.x == 0 ? by_queries : second;
  if (!schedule.is_ordered) return;
  if (!backward && choose_course(p, by_queries.scattered, second.teams != 0, survey_counts) !=
                       static_cast<int>(blockIdx.x)) {
    if (threadIdx.x == 0) *schedule.counts = {};
    return;
  }
  float* lengths = schedule.parts.grid.tiles <= kFewTiles ? few_lengths : schedule.lengths;
  starts[threadIdx.x] = 0;
  if (threadIdx.x == 0) cut_tiles = slots = 0;
  const Timetable table = make_timetable(p, schedule, backward && blockIdx.x == 1, lengths);
  // Takes places in the bucket of each listed tile, and calls `visit(tile, parts, first place)`.
  const auto take_places = [&](const auto& visit) {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < table.tiles; tile += kThreads) {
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
      schedule.parts.cut_tiles[atomicAdd(&cut_tiles, 1)] = task;
    }
#pragma unroll 1
    for (; task.part < parts; ++task.part, ++task.slot) schedule.tasks[place + task.part] = task;
  });
  if (threadIdx.x == 0) *schedule.counts = {0, listed, cut_tiles};
}

}  // namespace

void order_tiles(const Queue& queue, const AttentionProblem& problem, const TileSchedule& by_queries,
                 const TileSchedule& second, bool backward) {
  launch<order_kernel>(queue, second.is_ordered ? 2 : 1, kThreads, 0, problem, by_queries, second, backward);
}

}  // namespace brickwork::cuda::sm90
