// The block map: each output block is one input block, or a sum of several.
#pragma once

#include "core/layout_steps.h"

namespace brickwork {

/// Between the row-major cell numbers of two grids. Repeating gives each axis two digits.
using CellMap = DigitMap<2 * Dims::kMaxRank>;

struct CellSource {
  /// Sparse and not transposed; its batch map is the identity.
  Operand x;
  /// Term t of an output cell comes from the cell `cells(output cell) + terms(t)` of `x`.
  CellMap cells;
  CellMap terms;
  int64_t term_count = 1;
  int64_t out_block_rows = 0;
  int64_t out_block_cols = 0;

  BW_HOST_DEVICE int64_t first_cell(int64_t batch, int32_t block_row, int32_t block_col) const {
    return cells((batch * out_block_rows + block_row) * out_block_cols + block_col);
  }

  /// The position in the values of `x`, or kAbsent.
  BW_HOST_DEVICE int64_t find(int64_t cell) const {
    const int64_t line = cell / x.index.cols.lines;
    const int64_t batch = line / x.index.rows.lines;
    return x.find(x.matrix(batch), static_cast<int32_t>(line - batch * x.index.rows.lines),
                  static_cast<int32_t>(cell - line * x.index.cols.lines));
  }

  /// As a source for WriteRowWords.
  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int count) const {
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) {
      const bool stored = find(first_cell(place.batch, place.block_row, place.first_cell() + i)) != kAbsent;
      bits |= static_cast<uint32_t>(stored) << i;
    }
    return bits;
  }
};

/// Blocks are contiguous runs of `block_bytes`, on a GPU aligned to 16 bytes; padding moves with them. A
/// block with no stored term is zero. With one term any bytes move. With more they are numbers of the float
/// `dtype`, added in the order of the terms; half types sum in float32.
struct BlockMapProblem {
  CellSource source;
  Operand out;
  int64_t block_bytes = 0;
  DType dtype = DType::kFloat32;
};

/// One item per row of a stored block of contiguous `x`.
struct ClearPadding {
  Operand x;
  int element_bytes;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const StoredBlock block = x.stored_block(item >> x.block_shift);
    const int64_t row = (int64_t{block.block_row} << x.block_shift) + (item & (x.block_size() - 1));
    const int64_t kept = row < x.rows ? x.cols - (int64_t{block.block_col} << x.block_shift) : 0;
    auto* bytes =
        static_cast<unsigned char*>(x.data) + x.offset_in_block(block.position, row, 0) * element_bytes;
    for (int64_t at = kept * element_bytes; at < int64_t{x.block_size()} * element_bytes; ++at) bytes[at] = 0;
  }
};

}  // namespace brickwork
