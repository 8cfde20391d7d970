// What the CPU back end offers to the operations.
#pragma once

#include "core/problems.h"
#include "core/queue.h"
#include "core/tiers.h"

namespace brickwork::cpu {

/// The fastest tier in this build, and the fastest of those that this processor runs. Slower ones work too.
CpuTier best_built_tier();
CpuTier best_available_tier();

void copy(const Queue& queue, const CopyProblem& problem);
void product(const Queue& queue, CpuTier tier, const ProductProblem& problem);
void softmax(const Queue& queue, CpuTier tier, const SoftmaxProblem& problem);
void softmax_backward(const Queue& queue, CpuTier tier, const SoftmaxProblem& problem);

/// Calls `step(item)` for every item below `count`, in any order.
template <class Step>
void for_each(int64_t count, const Step& step) {
  constexpr int64_t kItemsWorthThreads = 4096;
#pragma omp parallel for schedule(static) if (count >= kItemsWorthThreads)
  for (int64_t item = 0; item < count; ++item) step(item);
}

}  // namespace brickwork::cpu
