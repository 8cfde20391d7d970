// Runs a step with one thread per item.
#pragma once

#include "cuda/backend.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {

constexpr int kStepThreads = 128;

template <class Step>
__global__ void __launch_bounds__(kStepThreads)
    step_kernel(int64_t count, const __grid_constant__ Step step) {
  const int64_t item = global_thread();
  if (item < count) step(item);
}

template <class Step>
void for_each(const Queue& queue, int64_t count, const Step& step) {
  launch<step_kernel<Step>>(queue, ceil_div(count, kStepThreads), kStepThreads, 0, count, step);
}

}  // namespace brickwork::cuda
