// What the planners and the kernel that orders tiles must agree on: which tiles are long, and who takes them.
#pragma once

#include "cuda/common/attention_lengths.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {

/// Tiles up to this length stay whole. It takes one load, so the first round need not wait for the others.
__device__ __forceinline__ float whole_length(const AttentionProblem& p, const TileSchedule& schedule) {
  if (!schedule.cuts) return INFINITY;
  const LayoutIndex& index = p.kept.pattern.kept.index;
  const auto entries = static_cast<float>(index.rows.offsets[index.source_batches * index.rows.lines]);
  return fmaxf(kLongestWholeTile, __fmul_rn(entries, schedule.share_per_entry));
}

/// For a whole warp. False for a long tile of the first round, which comes again among the listed tasks.
template <bool kByKeys>
__device__ __forceinline__ bool narrow_to_task(const AttentionProblem& p, const TileSchedule& schedule,
                                               const Tile& tile, const TileTask& task, bool is_first,
                                               TileRange<kByKeys>& range) {
  if (range.is_empty() || (task.parts == 1 && !(is_first && schedule.cuts))) return true;
  const float limit = whole_length(p, schedule);
  const EntryRun line = longest_line(p, tile, range);
  if (task.parts == 1) return length_of<kByKeys>(p, line.count) <= limit;
  range.narrow(p, line, task.part, task.parts);
  return true;
}

/// For a whole warp, once the tasks are listed. False if none is left.
__device__ __forceinline__ bool take_task(const TileSchedule& schedule, TileTask& task) {
  if (!schedule.is_ordered) return false;
  const uint32_t listed = __ldcg(&schedule.counts->listed);
  const uint32_t number = uniform(lane_id() == 0 ? atomicAdd(&schedule.counts->taken, 1) : 0);
  if (number >= listed) return false;
  task = bits_as<TileTask>(__ldcg(reinterpret_cast<const uint2*>(schedule.tasks) + number));
  return true;
}

}  // namespace brickwork::cuda::sm90
