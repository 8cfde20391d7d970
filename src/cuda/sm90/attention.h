// Attention on Hopper's tensor cores, for the plain case in half types.
#pragma once

#include "core/attention_problem.h"
#include "core/queue.h"

namespace brickwork::cuda::sm90 {

bool can_attend(const AttentionProblem& problem);

/// Both return a word on the device that is not 0 if the results must be computed again, with more care.
/// These kernels multiply dropped cells by 0, which spreads NaN, and round huge scores too coarsely; they
/// notice both.
Buffer attention(const Queue& queue, const AttentionProblem& problem);
Buffer attention_backward(const Queue& queue, const AttentionProblem& problem);

}  // namespace brickwork::cuda::sm90
