// The small kernels around an attention pass: one lists its tasks, and one joins the tiles that were cut.
#include "cuda/common/attention_join.cuh"
#include "cuda/common/attention_timetable.cuh"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/warp_math.cuh"

namespace brickwork::cuda::sm80 {
namespace {

constexpr int kJoiningThreads = 256;

__global__ void __launch_bounds__(kListingThreads)
    list_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TaskList list,
                bool by_keys) {
  const ListingRules rules{static_cast<uint32_t>(list.slots), 0, 0, list.shortest_part};
  const TaskCounts counts = list_tasks(p, list.parts, by_keys, rules, list.lengths, list.tasks);
  if (threadIdx.x == 0) *list.counts = counts;
}

template <class T, Pass kPass>
__global__ void __launch_bounds__(kJoiningThreads)
    join_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileParts parts) {
  join_parts<T, kPass>(p, parts, *parts.cut_count);
}

}  // namespace

void make_task_list(const Queue& queue, Pass pass, const AttentionParams& params) {
  launch<list_kernel>(queue, 1, kListingThreads, 0, params.problem, params.list, pass == Pass::kKeyGradients);
}

void join_cut_tiles(const Queue& queue, Pass pass, const AttentionParams& params) {
  with_precision(params.problem.dtype, false, [&]<Precision kPrecision>() {
    if constexpr (kPrecision != Precision::kFloat64) {
      with_pass(pass, [&]<Pass kPass>() {
        launch<join_kernel<typename WarpMath<kPrecision>::Element, kPass>>(
            queue, params.list.slots, kJoiningThreads, 0, params.problem, params.list.parts);
      });
    }
  });
}

}  // namespace brickwork::cuda::sm80
