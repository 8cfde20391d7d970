#include "cuda/sm80/attention.h"

#include "cuda/backend.h"
#include "cuda/sm90/attention.h"

namespace brickwork::cuda {

void attention(const Queue& queue, [[maybe_unused]] CudaTier tier, const AttentionProblem& problem) {
  Buffer needs_repair;
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90 && sm90::can_attend(problem)) needs_repair = sm90::attention(queue, problem);
  }
  sm80::attention(queue, problem, static_cast<const uint32_t*>(needs_repair.get()));
}

void attention_backward(const Queue& queue, [[maybe_unused]] CudaTier tier, const AttentionProblem& problem) {
  Buffer needs_repair;
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90 && sm90::can_attend(problem))
      needs_repair = sm90::attention_backward(queue, problem);
  }
  sm80::attention_backward(queue, problem, static_cast<const uint32_t*>(needs_repair.get()));
}

}  // namespace brickwork::cuda
