// The accumulator layout of mma.sync and wgmma. Of a 16 x 16 square, lane (group, member) holds rows group
// and group + 8, and columns 2 member + {0, 1, 8, 9}.
#pragma once

#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {

constexpr int kSquare = 16;
constexpr int kSquareSums = 8;

__device__ __forceinline__ int lane_group() { return lane_id() / 4; }
__device__ __forceinline__ int lane_member() { return lane_id() % 4; }

/// Which of its lane's two rows, and of its four columns, a sum lies in.
__device__ __forceinline__ constexpr int row_slot(int sum) { return (sum & 2) / 2; }
__device__ __forceinline__ constexpr int col_slot(int sum) { return (sum & 4) / 2 + (sum & 1); }
__device__ __forceinline__ int row_at(int slot) { return lane_group() + slot * 8; }
__device__ __forceinline__ int col_at(int slot) { return 2 * lane_member() + (slot & 2) * 4 + (slot & 1); }
__device__ __forceinline__ int row_of_sum(int sum) { return row_at(row_slot(sum)); }
__device__ __forceinline__ int col_of_sum(int sum) { return col_at(col_slot(sum)); }

/// Over the four lanes that share a row.
template <class A>
__device__ __forceinline__ A row_sum(A value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

/// Ignores NaN.
template <class A>
__device__ __forceinline__ A row_max(A value) {
  value = fmax(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmax(value, __shfl_xor_sync(kAllLanes, value, 2));
}

/// A square in a half type, which is also the form of a left factor.
template <class T>
__device__ __forceinline__ void round_square(const float* sums, uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = bits_as<uint32_t>(round_pair<T>(sums[2 * i], sums[2 * i + 1]));
}

}  // namespace brickwork::cuda
