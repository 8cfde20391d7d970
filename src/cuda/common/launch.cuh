// Checked kernel launches.
#pragma once

#include <atomic>
#include <limits>

#include "core/fail.h"
#include "cuda/common/runtime.h"

namespace brickwork::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;
constexpr int kVectorBytes = 16;
constexpr int64_t kMaxThreadBlocks = std::numeric_limits<int32_t>::max();

/// Lets a kernel use `bytes` of dynamic shared memory; only the first call per device costs anything.
template <auto kKernel>
void allow_shared_memory(const Queue& queue, int bytes) {
  static std::atomic<uint64_t> devices_done;
  const uint64_t bit = queue.device.index < 64 ? uint64_t{1} << queue.device.index : 0;
  if ((devices_done.load() & bit) != 0) return;
  check(queue.op, cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  devices_done |= bit;
}

/// `rows` of `thread_blocks` each, which the kernel tells apart by blockIdx.y.
template <auto kKernel, class... Arguments>
void launch_rows(const Queue& queue, std::size_t rows, int64_t thread_blocks, int threads, int shared_bytes,
                 const Arguments&... arguments) {
  if (thread_blocks > kMaxThreadBlocks) {
    fail(queue.op, "the problem needs ", thread_blocks, " thread blocks, expected at most ",
         kMaxThreadBlocks);
  }
  const dim3 grid(static_cast<unsigned>(thread_blocks), static_cast<unsigned>(rows));
  kKernel<<<grid, threads, shared_bytes, stream_of(queue)>>>(arguments...);
  check(queue.op, cudaGetLastError());
}

template <auto kKernel, class... Arguments>
void launch(const Queue& queue, int64_t thread_blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  launch_rows<kKernel>(queue, 1, thread_blocks, threads, shared_bytes, arguments...);
}

__device__ __forceinline__ int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int lane_id() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// The same value, in a form that the compiler knows to be equal across the warp.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

}  // namespace brickwork::cuda
