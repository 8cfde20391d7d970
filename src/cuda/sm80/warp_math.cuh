// One warp's product of two slices of 16 rows, for each precision. All share the layout of square.cuh.
// A Tile is shared memory with `at(row, k)` and kDepthContiguous.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/common/square.cuh"
#include "cuda/sm80/precision.h"

namespace brickwork::cuda::sm80 {

/// Fragments hold the four quarters of 16 rows by one slice, in the order that mma.sync takes them.
template <bool kIsLeft>
struct Quarters {
  uint32_t at[4];

  __device__ static int row_half(int quarter) { return kIsLeft ? quarter & 1 : quarter >> 1; }
  __device__ static int depth_half(int quarter) { return kIsLeft ? quarter >> 1 : quarter & 1; }
};

/// The tensor cores would truncate, which biases sums. Hopper has a single instruction for it.
__device__ __forceinline__ void round_to_tf32(uint32_t& bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
}

template <class T, class Instruction>
struct TensorCoreMath {
  using Element = T;
  using Left = Quarters<true>;
  using Right = Quarters<false>;
  static constexpr int kSlice = 32 / sizeof(T);

  template <class Fragment, class Tile>
  __device__ static void load(Fragment& fragment, Tile& tile, int row, int k) {
    auto& [q0, q1, q2, q3] = fragment.at;
    const int line = lane_id() % 8;
    const int quarter_row = row + Fragment::row_half(lane_id() / 8) * 8;
    const int quarter_k = k + Fragment::depth_half(lane_id() / 8) * kSlice / 2;
    if constexpr (Tile::kDepthContiguous) {
      cute::SM75_U32x4_LDSM_N::copy(
          reinterpret_cast<cute::uint128_t&>(tile.at(quarter_row + line, quarter_k)), q0, q1, q2, q3);
    } else if constexpr (sizeof(T) == 2) {
      cute::SM75_U16x8_LDSM_T::copy(
          reinterpret_cast<cute::uint128_t&>(tile.at(quarter_row, quarter_k + line)), q0, q1, q2, q3);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment.at[i] = __float_as_uint(tile.at(row + Fragment::row_half(i) * 8 + lane_group(),
                                                 k + Fragment::depth_half(i) * 4 + lane_member()));
      }
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& bits : fragment.at) round_to_tf32(bits);
    }
  }

  __device__ static void multiply(float (&sums)[kSquareSums], const Left& left, const Right& right) {
    const auto& a = left.at;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* s = sums + 4 * half;
      Instruction::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], right.at[2 * half],
                       right.at[2 * half + 1], s[0], s[1], s[2], s[3]);
    }
  }
};

/// Exact products, without the tensor cores.
template <class T>
struct ScalarMath {
  using Element = T;
  static constexpr int kSlice = Vector<T>::kSize;
  struct Left {
    Vector<T> rows[2];
  };
  struct Right {
    Vector<T> rows[4];
  };

  template <class Tile>
  __device__ static Vector<T> load_row(Tile& tile, int row, int k) {
    Vector<T> slice;
    if constexpr (Tile::kDepthContiguous) {
      slice = reinterpret_cast<Vector<T>&>(tile.at(row, k));
    } else {
#pragma unroll
      for (int i = 0; i < kSlice; ++i) slice.at[i] = tile.at(row, k + i);
    }
    return slice;
  }

  template <class Tile>
  __device__ static void load(Left& fragment, Tile& tile, int row, int k) {
#pragma unroll
    for (int i = 0; i < 2; ++i) fragment.rows[i] = load_row(tile, row + row_at(i), k);
  }

  template <class Tile>
  __device__ static void load(Right& fragment, Tile& tile, int row, int k) {
    if constexpr (Tile::kDepthContiguous) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.rows[i] = load_row(tile, row + col_at(i), k);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kSlice; ++i) {
        const auto pair = reinterpret_cast<Vector<T, 2>&>(tile.at(row + col_at(i % 2 * 2), k + i / 2));
        fragment.rows[i % 2 * 2].at[i / 2] = pair.at[0];
        fragment.rows[i % 2 * 2 + 1].at[i / 2] = pair.at[1];
      }
    }
  }

  __device__ static void multiply(T (&sums)[kSquareSums], const Left& left, const Right& right) {
#pragma unroll
    for (int k = 0; k < kSlice; ++k) {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        sums[i] = fma(left.rows[row_slot(i)].at[k], right.rows[col_slot(i)].at[k], sums[i]);
      }
    }
  }
};

template <Precision kPrecision>
struct WarpMath;
template <>
struct WarpMath<Precision::kFloat16> : TensorCoreMath<__half, cute::SM80_16x8x16_F32F16F16F32_TN> {};
template <>
struct WarpMath<Precision::kBFloat16> : TensorCoreMath<__nv_bfloat16, cute::SM80_16x8x16_F32BF16BF16F32_TN> {
};
template <>
struct WarpMath<Precision::kTf32> : TensorCoreMath<float, cute::SM80_16x8x8_F32TF32TF32F32_TN> {};
template <>
struct WarpMath<Precision::kFloat32> : ScalarMath<float> {};
template <>
struct WarpMath<Precision::kFloat64> : ScalarMath<double> {};

template <DType kDType>
using HalfMath = WarpMath<kDType == DType::kFloat16 ? Precision::kFloat16 : Precision::kBFloat16>;

}  // namespace brickwork::cuda::sm80
