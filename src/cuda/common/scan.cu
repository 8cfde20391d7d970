#include <cub/device/device_scan.cuh>

#include "cuda/backend.h"
#include "cuda/common/runtime.h"

namespace brickwork::cuda {

void exclusive_sum(const Queue& queue, int64_t* values, int64_t count) {
  std::size_t bytes = 0;
  check(queue.op, cub::DeviceScan::ExclusiveSum(nullptr, bytes, values, values, count, stream_of(queue)));
  const Buffer scratch = queue.allocate(bytes);
  check(queue.op,
        cub::DeviceScan::ExclusiveSum(scratch.get(), bytes, values, values, count, stream_of(queue)));
}

}  // namespace brickwork::cuda
