// Where a cell of an operand lies, without regard to its element type.
#pragma once

#include "cpu/cell_set.h"

namespace brickwork::cpu {

/// A cell is 16 runs of 16 contiguous elements. `runs` runs of `length` elements lie inside the matrix.
struct CellPlace {
  void* data;
  int runs;
  int length;

  BW_HOST_DEVICE bool is_whole() const { return runs == kCellSide && length == kCellSide; }
};

/// Whether the runs of an operand are its rows.
BW_HOST_DEVICE bool runs_are_rows(const Operand& operand) { return operand.col_stride == 1; }

BW_HOST_DEVICE int64_t run_stride(const Operand& operand) {
  return runs_are_rows(operand) ? operand.row_stride : operand.col_stride;
}

/// How much of a cell lies inside an axis of `size` elements.
BW_HOST_DEVICE int extent_inside(int64_t size, int64_t cell) {
  return static_cast<int>(clamped<int64_t>(size - cell * kCellSide, 0, kCellSide));
}

/// The cell must exist.
BW_HOST_DEVICE CellPlace place_of(const Operand& operand, const Matrix& matrix, int64_t element_bytes,
                                  int64_t row, int64_t col) {
  const int64_t first_row = row * kCellSide;
  const int64_t first_col = col * kCellSide;
  int64_t offset = matrix.offset + first_row * operand.row_stride + first_col * operand.col_stride;
  if (operand.sparse) {
    const int64_t position = operand.find(matrix, static_cast<int32_t>(first_row >> operand.block_shift),
                                          static_cast<int32_t>(first_col >> operand.block_shift));
    offset = operand.offset_in_block(position, first_row, first_col);
  }
  const int rows = extent_inside(operand.rows, row);
  const int cols = extent_inside(operand.cols, col);
  return {static_cast<char*>(operand.data) + offset * element_bytes, runs_are_rows(operand) ? rows : cols,
          runs_are_rows(operand) ? cols : rows};
}

}  // namespace brickwork::cpu
