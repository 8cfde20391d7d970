// Element types on the device, and vectors of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "brickwork/types.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {

/// The type that sums are kept in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Elements that move with one instruction.
template <class T, int kCount = kVectorBytes / sizeof(T)>
struct alignas(kCount * sizeof(T)) Vector {
  static constexpr int kSize = kCount;
  T at[kCount];
};

/// Rounds two sums to T; half types take one instruction for both.
template <class T>
__device__ __forceinline__ Vector<T, 2> round_pair(Accumulator<T> first, Accumulator<T> second) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return {{pair.x, pair.y}};
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return {{pair.x, pair.y}};
  } else {
    return {{first, second}};
  }
}

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// Calls `body.operator()<T>()` with the device type of a float dtype.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) body.template operator()<__half>();
  if (dtype == DType::kBFloat16) body.template operator()<__nv_bfloat16>();
  if (dtype == DType::kFloat32) body.template operator()<float>();
  if (dtype == DType::kFloat64) body.template operator()<double>();
}

}  // namespace brickwork::cuda
