// What the microkernel multiplies, and how one cell gets there and back.
//
// A packed cell of `a` or `b` has 16 lines (rows of `a`, columns of `b`) of kSteps words along the inner
// axis. It lies line by line or step by step; `b` always lies step by step.
#pragma once

#include "cpu/cell_set.h"
#include "cpu/simd/elements.h"

namespace brickwork::cpu::BRICKWORK_TIER {

/// to[i][j] = from[i][j], converted. The strides are those of i.
template <class From, class To>
BW_HOST_DEVICE void convert_cell(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
#pragma GCC unroll 4
  for (int i = 0; i < kCellSide; ++i, from += from_stride, to += to_stride) {
#pragma GCC unroll 8
    for (int j = 0; j < kCellSide; j += kLanesOf<RealOf<From>>) store(to + j, load(from + j));
  }
}

/// to[j][i] = from[i][j], converted.
template <class From, class To>
BW_HOST_DEVICE void transpose_cell(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
  constexpr int kLanes = kLanesOf<RealOf<From>>;
  // Whole rows in memory are finished early, since a stride of 4096 bytes lets L1 hold only a few.
  constexpr bool kByTarget = sizeof(To) <= sizeof(From);
  for (int outer = 0; outer < kCellSide; outer += kLanes) {
    for (int inner = 0; inner < kCellSide; inner += kLanes) {
      const int i = kByTarget ? inner : outer;
      const int j = kByTarget ? outer : inner;
      Simd<RealOf<From>> square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(from + (i + lane) * from_stride + j);
      transpose(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) store(to + (j + lane) * to_stride + i, square[lane]);
    }
  }
}

/// A word is one element, widened to the type of the sums.
template <class T>
struct CellFormat {
  using Real = RealOf<T>;
  using Word = Real;
  static constexpr int kSteps = kCellSide;

  BW_HOST_DEVICE static Simd<Real> multiply_add(Simd<Word> a, Simd<Word> b, Simd<Real> sum) {
    return sum + a * b;
  }

  /// The source has a stride of 1 along the inner axis; the cell lies line by line.
  BW_HOST_DEVICE static void pack_lines(const T* from, int64_t stride, Word* cell) {
    convert_cell(from, stride, cell, kCellSide);
  }
  /// The source has a stride of 1 across the lines; the cell lies step by step.
  BW_HOST_DEVICE static void pack_steps(const T* from, int64_t stride, Word* cell) {
    convert_cell(from, stride, cell, kCellSide);
  }
  /// The source is as for pack_lines, and the cell as for pack_steps.
  BW_HOST_DEVICE static void pack_lines_as_steps(const T* from, int64_t stride, Word* cell) {
    transpose_cell(from, stride, cell, kCellSide);
  }
};

#ifdef __AVX512BF16__

/// A word is two neighbours along the inner axis, as the dot-product instruction takes them.
template <>
struct CellFormat<BFloat16> {
  using Real = float;
  using Word = uint32_t;
  static constexpr int kSteps = kCellSide / 2;
  using Line = Vector<Word, kSteps>;

  BW_HOST_DEVICE static Floats multiply_add(Words a, Words b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(b), bits_as<__m512bh>(a));
  }

  BW_HOST_DEVICE static void pack_lines(const BFloat16* from, int64_t stride, Word* cell) {
#pragma GCC unroll 4
    for (int64_t line = 0; line < kCellSide; ++line) {
      store_bytes(cell + line * kSteps, load_bytes<Line>(from + line * stride));
    }
  }

  BW_HOST_DEVICE static void pack_steps(const BFloat16* from, int64_t stride, Word* cell) {
#pragma GCC unroll 4
    for (int64_t step = 0; step < kSteps; ++step, from += 2 * stride) {
      store_bytes(cell + step * kCellSide,
                  widen(load_bytes<HalfWords>(from)) | widen(load_bytes<HalfWords>(from + stride)) << 16);
    }
  }

  BW_HOST_DEVICE static void pack_lines_as_steps(const BFloat16* from, int64_t stride, Word* cell) {
    for (int64_t first = 0; first < kCellSide; first += kSteps) {
      Line square[kSteps];
#pragma GCC unroll 8
      for (int64_t line = 0; line < kSteps; ++line)
        square[line] = load_bytes<Line>(from + (first + line) * stride);
      transpose(square);
#pragma GCC unroll 8
      for (int64_t step = 0; step < kSteps; ++step)
        store_bytes(cell + step * kCellSide + first, square[step]);
    }
  }
};

#endif

}  // namespace brickwork::cpu::BRICKWORK_TIER
