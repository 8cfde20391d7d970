// Attention on Hopper's tensor cores, in half types.
#pragma once

#include "core/queue.h"
#include "cuda/common/attention_parts.h"

namespace brickwork::cuda::sm90 {

bool can_attend(const Queue& queue, const AttentionProblem& problem);

/// Of the problems that pass `can_attend`. `decode` does the whole forward pass.
bool suits_decoding(const Queue& queue, const AttentionProblem& problem);
void decode(const Queue& queue, const AttentionProblem& problem);

/// The results are complete only after the sequels. These kernels multiply dropped cells by 0, which spreads
/// NaN, and round huge scores too coarsely; they notice both, and ask for a repair.
Sequels attention(const Queue& queue, const AttentionProblem& problem);
Sequels attention_backward(const Queue& queue, const AttentionProblem& problem);

}  // namespace brickwork::cuda::sm90
