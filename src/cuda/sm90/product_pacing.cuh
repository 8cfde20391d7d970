// Lets the thread blocks start each round of long tiles together. Tiles share their loads in L2 only while
// they are at about the same place of the inner axis, and left alone they drift apart.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/sm90/product_params.h"

namespace brickwork::cuda::sm90 {

/// A bit of Pacing::started_tiles, which lifts it past the end of every round.
constexpr uint32_t kPacingEnded = 1U << 31;

/// Once no whole round is left.
__device__ __forceinline__ void end_pacing(const Pacing& pacing) {
  if (lane_id() == 0) atomicOr(pacing.started_tiles, kPacingEnded);
}

/// For a whole warp, before it loads a tile. No result depends on the wait. One that lasts too long, as when
/// other kernels hold some multiprocessors, is the last.
__device__ __forceinline__ void wait_for_round(const Pacing& pacing) {
  const uint32_t earlier = uniform(lane_id() == 0 ? atomicAdd(pacing.started_tiles, 1) : 0);
  const uint32_t round_end = (earlier % kPacingEnded / gridDim.x + 1) * gridDim.x;
  const volatile uint32_t& started = *pacing.started_tiles;
  const auto first = static_cast<uint32_t>(clock());
  while (__any_sync(kAllLanes, started < round_end)) {
    if (static_cast<uint32_t>(clock()) - first > pacing.most_cycles) end_pacing(pacing);
    __nanosleep(100);
  }
}

}  // namespace brickwork::cuda::sm90
