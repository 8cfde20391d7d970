// The step that packs a mask of excluded pairs, compiled for the GPU.
#include "core/exclusion_steps.h"
#include "cuda/common/for_each.cuh"

namespace brickwork::cuda {

template void for_each(const Queue&, int64_t, const PackExclusions&);

}  // namespace brickwork::cuda
