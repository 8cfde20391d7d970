// Turns at the tensor cores.
#pragma once

#include "cuda/sm90/hardware.h"

namespace brickwork::cuda::sm90 {

/// Two consumers that share their stages fall into step, and the tensor cores then idle while both work on
/// their scores. So they take turns to start a step's products. Each method is for a whole warpgroup.
class Turns {
 public:
  __device__ Turns(int group, bool is_shared) : group_(group), is_shared_(is_shared) {
    if (group == 1) pass();
  }

  /// These are never a branch.
  __device__ __forceinline__ void take() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync %1, %2; }" ::"r"(int{is_shared_}),
                 "r"(1 + group_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }
  __device__ __forceinline__ void pass() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }" ::"r"(int{is_shared_}),
                 "r"(2 - group_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }

  /// Leaves no barrier waiting.
  __device__ void finish() const {
    if (group_ == 0) take();
  }

 private:
  int group_;
  bool is_shared_;
};

}  // namespace brickwork::cuda::sm90
