#include "core/fail.h"
#include "cpu/backend.h"

namespace brickwork::cpu {

void attention(const Queue& queue, CpuTier /*tier*/, const AttentionProblem& /*problem*/) {
  fail<Error>(queue.op, "there is no kernel for ", queue.device);
}

void attention_backward(const Queue& queue, CpuTier /*tier*/, const AttentionProblem& /*problem*/) {
  fail<Error>(queue.op, "there is no kernel for ", queue.device);
}

}  // namespace brickwork::cpu
