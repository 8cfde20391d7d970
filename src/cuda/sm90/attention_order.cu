// Lists the tasks of the Hopper attention passes while their first round runs.
#include "cuda/common/attention_timetable.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/sm90/attention_survey.cuh"
#include "cuda/sm90/attention_tasks.cuh"

namespace brickwork::cuda::sm90 {
namespace {

/// One thread block for each schedule.
__global__ void __launch_bounds__(kListingThreads)
    order_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileSchedule by_queries,
                 const __grid_constant__ TileSchedule second, bool backward) {
  __shared__ uint32_t survey_counts[3];
  allow_next_kernel();
  const TileSchedule& schedule = blockIdx.x == 0 ? by_queries : second;
  if (!schedule.is_ordered) return;
  if (!backward && choose_course(p, by_queries.scattered, second.teams != 0, survey_counts) !=
                       static_cast<int>(blockIdx.x)) {
    if (threadIdx.x == 0) *schedule.counts = {};
    return;
  }
  const ListingRules rules{schedule.workers(), schedule.workers(), whole_length(p, schedule), kShortestPart};
  const TaskCounts counts =
      list_tasks(p, schedule.parts, backward && blockIdx.x == 1, rules, schedule.lengths, schedule.tasks);
  if (threadIdx.x == 0) *schedule.counts = counts;
}

}  // namespace

void order_tiles(const Queue& queue, const AttentionProblem& problem, const TileSchedule& by_queries,
                 const TileSchedule& second, bool backward) {
  launch<order_kernel>(queue, second.is_ordered ? 2 : 1, kListingThreads, 0, problem, by_queries, second,
                       backward);
}

}  // namespace brickwork::cuda::sm90
