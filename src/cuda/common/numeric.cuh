// Element types on the device, and vectors of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numbers>
#include <type_traits>

#include "brickwork/types.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <DType kDType>
using HalfType = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;

/// The type that sums are kept in.
template <class T>
using Accumulator = std::conditional_t<kIsHalf<T>, float, T>;

/// Elements that move together.
template <class T, int kCount = kVectorBytes / sizeof(T)>
struct alignas(lesser<int>(kCount * sizeof(T), kVectorBytes)) Vector {
  static constexpr int kSize = kCount;
  T at[kCount];

  __device__ static Vector all(T value) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.at[i] = value;
    return result;
  }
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

/// The lower halves of two pairs of a half type, or the upper ones.
__device__ __forceinline__ uint32_t same_halves(uint32_t first, uint32_t second, int half) {
  return __byte_perm(first, second, half == 0 ? 0x5410 : 0x7632);
}

constexpr float kLog2E = std::numbers::log2e_v<float>;

__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}
__device__ __forceinline__ double power_of_two(double exponent) { return exp2(exponent); }

/// The larger number, or NaN if either is one.
template <class A>
__device__ __forceinline__ A maximum(A x, A y) {
  return x > y || x != x ? x : y;
}

template <>
__device__ __forceinline__ float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
__device__ __forceinline__ uint4 round_vector(const Accumulator<T> (&sums)[Vector<T>::kSize]) {
  Vector<Vector<T, 2>> pairs;
#pragma unroll
  for (int i = 0; i < pairs.kSize; ++i) pairs.at[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
  return bits_as<uint4>(pairs);
}

/// Calls `body.operator()<T>()` with the device type of a float dtype.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) body.template operator()<__half>();
  if (dtype == DType::kBFloat16) body.template operator()<__nv_bfloat16>();
  if (dtype == DType::kFloat32) body.template operator()<float>();
  if (dtype == DType::kFloat64) body.template operator()<double>();
}

/// The same with a plain type of that size, for moving elements.
template <class Body>
void with_word_type(int bytes, const Body& body) {
  if (bytes == 1) body.template operator()<std::uint8_t>();
  if (bytes == 2) body.template operator()<uint16_t>();
  if (bytes == 4) body.template operator()<uint32_t>();
  if (bytes == 8) body.template operator()<uint64_t>();
  if (bytes == 16) body.template operator()<uint4>();
}

}  // namespace brickwork::cuda
