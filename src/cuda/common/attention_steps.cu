// The steps around the attention kernels, compiled for the GPU.
#include "core/attention_steps.h"
#include "cuda/common/for_each.cuh"

namespace brickwork::cuda {

template void for_each(const Queue&, int64_t, const SumFloats&);
template void for_each(const Queue&, int64_t, const ClearEmptyRows&);
template void for_each(const Queue&, int64_t, const WritePositions&);

}  // namespace brickwork::cuda
