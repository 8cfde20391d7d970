#include "core/fail.h"
#include "cuda/backend.h"

namespace brickwork::cuda {

void attention(const Queue& queue, CudaTier /*tier*/, const AttentionProblem& /*problem*/) {
  fail<Error>(queue.op, "there is no kernel for ", queue.device);
}

void attention_backward(const Queue& queue, CudaTier /*tier*/, const AttentionProblem& /*problem*/) {
  fail<Error>(queue.op, "there is no kernel for ", queue.device);
}

}  // namespace brickwork::cuda
