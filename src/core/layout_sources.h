// Where the row bits of a new layout come from: sources for WriteRowWords.
#pragma once

#include "core/layout_steps.h"

namespace brickwork {

/// The bits of `count` bools along a row of a dense operand.
BW_HOST_DEVICE uint32_t pack_bools(const Operand& bools, int64_t batch, int64_t row, int64_t col, int count) {
  const auto* first = bools.locate<const unsigned char>(bools.matrix(batch), row, col);
  uint32_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= static_cast<uint32_t>(first[i * bools.col_stride] != 0) << i;
  return bits;
}

struct GridSource {
  Operand grid;

  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int cells) const {
    return pack_bools(grid, place.batch, place.block_row, place.first_cell(), cells);
  }
};

/// Keeps a cell if its draw from a SplitMix64 sequence, which can be entered anywhere, is below `density`.
struct RandomSource {
  uint64_t seed;
  double density;
  int64_t block_rows;
  int64_t block_cols;

  BW_HOST_DEVICE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int cells) const {
    const uint64_t first = (place.batch * block_rows + place.block_row) * block_cols + place.first_cell();
    const auto threshold = static_cast<uint64_t>(density * 0x1p53);
    const uint64_t start = mix(seed);
    uint32_t bits = 0;
    for (int i = 0; i < cells; ++i) {
      const uint64_t draw = mix(start + (first + i + 1) * 0x9e3779b97f4a7c15ULL) >> 11;
      bits |= static_cast<uint32_t>(draw < threshold) << i;
    }
    return bits;
  }
};

struct FullSource {
  BW_HOST_DEVICE uint32_t operator()(const WordPlace& /*place*/, int /*cells*/) const { return ~0U; }
};

enum class SetOperation : std::uint8_t { kUnite, kIntersect, kComplement };

struct SetSource {
  SetOperation operation;
  Operand a;
  Operand b;

  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int /*cells*/) const {
    if (operation == SetOperation::kComplement) return ~place.bits_in(a);
    if (operation == SetOperation::kUnite) return place.bits_in(a) | place.bits_in(b);
    return place.bits_in(a) & place.bits_in(b);
  }
};

struct ProductSource {
  Operand a;
  Operand b;

  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int cells) const {
    const AxisIndex& rows = a.index.rows;
    const int64_t line = a.matrix(place.batch).first_row_line + place.block_row;
    const int64_t first_b_line = b.matrix(place.batch).first_row_line;
    uint32_t bits = 0;
    for (int32_t entry = rows.offsets[line]; entry < rows.offsets[line + 1] && bits != low_bits(cells);
         ++entry) {
      bits |= b.index.rows.word(first_b_line + rows.cell_of[entry], place.word).bits;
    }
    return bits;
  }
};

/// A run of up to 16 elements along a row, which never crosses a block.
struct RunPlace {
  static constexpr int kLength = 16;
  int64_t batch;
  int64_t row;
  int64_t col;
  int length;

  static int64_t count(int64_t batches, int64_t rows, int64_t cols) {
    return Dims{batches, rows, ceil_div(cols, kLength)}.product();
  }

  BW_HOST_DEVICE RunPlace(int64_t rows, int64_t cols, int64_t item) {
    const int64_t runs = ceil_div(cols, kLength);
    const int64_t flat_row = item / runs;
    batch = flat_row / rows;
    row = flat_row - batch * rows;
    col = (item - flat_row * runs) * kLength;
    length = static_cast<int>(lesser<int64_t>(kLength, cols - col));
  }
};

}  // namespace brickwork
