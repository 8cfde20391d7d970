// The persistent Hopper attention kernel: the consumer warpgroups, and after them each team's planner and
// loader.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/attention_all_gradients.cuh"
#include "cuda/sm90/attention_forward.cuh"
#include "cuda/sm90/attention_loader.cuh"
#include "cuda/sm90/attention_planner.cuh"
#include "cuda/sm90/attention_query_gradient.cuh"
#include "cuda/sm90/attention_survey.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
struct WarpBudget {
  static constexpr int kHelperGroups = (2 * Config::kConsumers + kGroupWarps - 1) / kGroupWarps;
  static constexpr int kGroups = Config::kConsumers + kHelperGroups;
  static constexpr int kThreads = kGroups * kWarpgroupThreads;
  static constexpr int kConsumerRegisters = Config::kConsumers == 3           ? 136
                                            : Config::kIsOnlyPass             ? 232
                                            : Config::kDim == kUnit           ? 208
                                            : Config::kPass == Pass::kForward ? 224
                                                                              : 232;
  /// What is left of the registers that the thread block starts with, which come in eights.
  static constexpr int kHelperRegisters =
      (64 / kGroups * 8 * kGroups - Config::kConsumers * kConsumerRegisters) / kHelperGroups / 8 * 8;
};

/// Only an instance that `kMayShare` looks for bands, as finding its schedule at run time costs about 1%.
template <class Config, bool kMayShare>
__global__ void __launch_bounds__(WarpBudget<Config>::kThreads, 1)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(kStageAlignment) char shared[];
  auto& memory = *reinterpret_cast<AttentionMemory<Config>*>(shared);
  if (!params.follows_ordering) wait_for_previous_kernel();
  allow_next_kernel();
  if (threadIdx.x == 0) params.repair_flags[blockIdx.x] = 0;
  int course = kUsualCourse;
  if constexpr (Config::kPass == Pass::kForward && !Config::kHasExtras && !Config::kIsHalved) {
    const ScatteredPlan& scattered = params.schedules[kUsualCourse].scattered;
    course = choose_course(params.problem, scattered, kMayShare, memory.survey_counts);
    if (scattered.is_possible() && global_thread() == 0) *scattered.is_chosen = course == kScatteredCourse;
    if (course == kScatteredCourse) return wait_for_previous_kernel();
    course = kMayShare ? uniform(course) : kUsualCourse;
  }
  const int teams = params.schedules[course].teams;
  Channels<Config>::initialise(memory, teams);
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp < Config::kConsumers * kGroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<WarpBudget<Config>::kConsumerRegisters>();
    AttentionConsumer<Config> consumer(params, course, memory, warp);
    if constexpr (Config::kPass == Pass::kForward) attend(consumer);
    if constexpr (Config::kPass == Pass::kQueryGradient) QueryGradient<Config>(consumer).run();
    if constexpr (Config::kByKeys && !Config::kIsOnlyPass) KeyGradients<Config>(consumer).run();
    if constexpr (Config::kIsOnlyPass) AllGradients<Config>(consumer).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<WarpBudget<Config>::kHelperRegisters>();
    const int team = (warp - Config::kConsumers * kGroupWarps) / 2;
    if (team >= teams) return;
    if (warp % 2 == 0) {
      Planner<Config>(params, params.schedules[course], memory, team).run();
    } else {
      Loader<Config>(params, params.schedules[course], memory, team).run();
    }
  }
}

template <class Config, bool kMayShare = false>
void launch_kernel(const Queue& queue, const AttentionParams& params) {
  constexpr int kBytes = sizeof(AttentionMemory<Config>);
  static_assert(kBytes <= shared_budget(1));
  allow_shared_memory<attention_kernel<Config, kMayShare>>(queue, kBytes);
  launch_early<attention_kernel<Config, kMayShare>>(queue, params.schedules[kUsualCourse].thread_blocks,
                                                    WarpBudget<Config>::kThreads, kBytes, params);
}

template <DType kDType, int kDim>
void launch_attention(const Queue& queue, Pass pass, const AttentionParams& params) {
  using T = HalfType<kDType>;
  with_pass(pass, [&]<Pass kPass>() {
    using Plain = AttentionConfig<T, kDim, kPass, false>;
    if (has_extras(params.problem))
      return launch_kernel<AttentionConfig<T, kDim, kPass, true>>(queue, params);
    if constexpr (kPass == Pass::kForward && kDim == kSummedDim) {
      if (params.schedules[kBandedCourse].teams != 0) return launch_kernel<Plain, true>(queue, params);
    }
    launch_kernel<Plain>(queue, params);
  });
}

template <DType kDType, int kDim>
void launch_only_pass(const Queue& queue, const AttentionParams& params) {
  launch_kernel<AttentionConfig<HalfType<kDType>, kDim, Pass::kKeyGradients, false, true>>(queue, params);
}

}  // namespace brickwork::cuda::sm90
