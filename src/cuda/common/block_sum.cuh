// Sums over a thread block.
#pragma once

#include <cub/block/block_reduce.cuh>

namespace brickwork::cuda {

/// The sum of `term(i)` for i below `count`, in a fixed order, for each of the `kThreads`.
template <int kThreads, class Term>
__device__ float sum_over(uint32_t count, const Term& term) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float total;
  float sum = 0;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += kThreads) sum += term(i);
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) total = sum;
  __syncthreads();
  return total;
}

}  // namespace brickwork::cuda
