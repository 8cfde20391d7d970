#pragma once

#include "core/indexed_problem.h"
#include "core/queue.h"

namespace brickwork::cuda {

/// Scatters into a cleared table by sorting the elements by target, which takes 32 bytes of scratch for
/// each. Serves every mode and dtype, and combines the elements of a target in their order along the axis.
void scatter_sorted(const Queue& queue, const IndexedProblem& problem, ScatterMode mode);

}  // namespace brickwork::cuda
