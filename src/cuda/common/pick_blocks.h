// The usual copy from a dense tensor to blocks.
#pragma once

#include "core/problems.h"
#include "core/queue.h"

namespace brickwork::cuda {

/// Does nothing and returns false unless `x` is dense, has no partly used block, and its rows are aligned and
/// evenly spaced throughout the batch.
bool pick_whole_blocks(const Queue& queue, const CopyProblem& problem);

}  // namespace brickwork::cuda
