// Host-side helpers over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "core/arithmetic.h"
#include "core/queue.h"

namespace brickwork::cuda {

struct DeviceFacts {
  int compute_capability = 0;
  int multiprocessors = 0;
  int l2_bytes = 0;
  int shared_bytes_per_block = 0;
};

/// Read once per process.
const DeviceFacts& device_facts(int device);

/// Throws Error unless `status` is success.
void check(const char* op, cudaError_t status);

/// A function of the driver, which is fetched at run time so that the library loads without one.
void* driver_function(const char* op, const char* name);

inline cudaStream_t stream_of(const Queue& queue) { return static_cast<cudaStream_t>(queue.context.stream); }

}  // namespace brickwork::cuda
