// wgmma, with its left factor in shared memory or in registers.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/common/numeric.cuh"

namespace brickwork::cuda::sm90 {

using cute::SM90::GMMA::Major;
using cute::SM90::GMMA::ScaleOut;

template <class T, int kN, Major kA, Major kB>
__device__ auto wgmma_instruction() {
  using namespace cute::SM90::GMMA;
  if constexpr (std::is_same_v<T, __half>) {
    if constexpr (kN == 16) return MMA_64x16x16_F32F16F16_SS<kA, kB>{};
    if constexpr (kN == 32) return MMA_64x32x16_F32F16F16_SS<kA, kB>{};
    if constexpr (kN == 64) return MMA_64x64x16_F32F16F16_SS<kA, kB>{};
    if constexpr (kN == 128) return MMA_64x128x16_F32F16F16_SS<kA, kB>{};
    if constexpr (kN == 256) return MMA_64x256x16_F32F16F16_SS<kA, kB>{};
  } else {
    if constexpr (kN == 16) return MMA_64x16x16_F32BF16BF16_SS<kA, kB>{};
    if constexpr (kN == 32) return MMA_64x32x16_F32BF16BF16_SS<kA, kB>{};
    if constexpr (kN == 64) return MMA_64x64x16_F32BF16BF16_SS<kA, kB>{};
    if constexpr (kN == 128) return MMA_64x128x16_F32BF16BF16_SS<kA, kB>{};
    if constexpr (kN == 256) return MMA_64x256x16_F32BF16BF16_SS<kA, kB>{};
  }
}

template <class T, int kN, Major kB>
__device__ auto register_wgmma_instruction() {
  using namespace cute::SM90::GMMA;
  if constexpr (std::is_same_v<T, __half>) {
    if constexpr (kN == 16) return MMA_64x16x16_F32F16F16_RS<Major::K, kB>{};
    if constexpr (kN == 32) return MMA_64x32x16_F32F16F16_RS<Major::K, kB>{};
    if constexpr (kN == 64) return MMA_64x64x16_F32F16F16_RS<Major::K, kB>{};
    if constexpr (kN == 128) return MMA_64x128x16_F32F16F16_RS<Major::K, kB>{};
  } else {
    if constexpr (kN == 16) return MMA_64x16x16_F32BF16BF16_RS<Major::K, kB>{};
    if constexpr (kN == 32) return MMA_64x32x16_F32BF16BF16_RS<Major::K, kB>{};
    if constexpr (kN == 64) return MMA_64x64x16_F32BF16BF16_RS<Major::K, kB>{};
    if constexpr (kN == 128) return MMA_64x128x16_F32BF16BF16_RS<Major::K, kB>{};
  }
}

/// Adds a 64 x kN x 16 product to the kN / 2 registers at `sums`, or replaces them. Asynchronous.
template <class T, int kN, Major kA, Major kB>
__device__ __forceinline__ void wgmma(float* sums, uint64_t a, uint64_t b, bool adds = true) {
  using Instruction = decltype(wgmma_instruction<T, kN, kA, kB>());
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(a, b, sums[kIndex]..., static_cast<ScaleOut>(adds));
  }(std::make_integer_sequence<int, kN / 2>{});
}

/// The same with each warp's square of the left factor in four registers.
template <class T, int kN, Major kB>
__device__ __forceinline__ void wgmma(float* sums, const uint32_t* a, uint64_t b, bool adds = true) {
  using Instruction = decltype(register_wgmma_instruction<T, kN, kB>());
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]..., static_cast<ScaleOut>(adds));
  }(std::make_integer_sequence<int, kN / 2>{});
}

/// What one slice adds to the descriptor of a side whose swizzled rows hold `run` elements.
template <Major kMajor>
__device__ __forceinline__ uint32_t slice_steps(int run) {
  return kSlice * kElementBytes * (kMajor == Major::K ? 1 : run) >> 4;
}

/// Keeps the compiler from moving the uses of registers across the start or the end of a wgmma.
template <class Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

/// A descriptor moved on by `steps` units of 16 bytes. Addresses never carry into the upper half.
__device__ __forceinline__ uint64_t moved(uint64_t descriptor, uint32_t steps) {
  return (descriptor & 0xffffffff00000000ULL) | (static_cast<uint32_t>(descriptor) + steps);
}

}  // namespace brickwork::cuda::sm90
