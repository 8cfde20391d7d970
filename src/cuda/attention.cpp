#include "cuda/sm80/attention.h"

#include "cuda/backend.h"
#include "cuda/sm90/attention.h"

namespace brickwork::cuda {

void attention(const Queue& queue, [[maybe_unused]] CudaTier tier, const AttentionProblem& problem) {
  Sequels sequels;
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90 && sm90::can_attend(queue, problem)) {
      if (sm90::suits_decoding(queue, problem)) {
        sm90::decode(queue, problem);
        return;
      }
      sequels = sm90::attention(queue, problem);
    }
  }
  sm80::attention(queue, problem, sequels);
}

void attention_backward(const Queue& queue, [[maybe_unused]] CudaTier tier, const AttentionProblem& problem) {
  Sequels sequels;
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90 && sm90::can_attend(queue, problem))
      sequels = sm90::attention_backward(queue, problem);
  }
  sm80::attention_backward(queue, problem, sequels);
}

}  // namespace brickwork::cuda
