// A BlockView as kernels read it: the answer to "where is element (batch, row, column)?".
#pragma once

#include "brickwork/block_view.h"
#include "core/digit_map.h"
#include "core/layout_index.h"

namespace brickwork {

/// One matrix of an operand's batch. Dense operands use `offset`; sparse ones use the rest.
struct Matrix {
  int64_t offset = 0;
  int64_t first_row_line = 0;
  int64_t first_col_line = 0;
  int64_t shift = 0;
};

/// A stored block, as Operand::stored_block finds it.
struct StoredBlock {
  int64_t batch;
  int32_t block_row;
  int32_t block_col;
  int64_t position;
};

/// Transposition is already applied: rows, strides and index all describe the logical matrix.
/// Offsets and strides count elements.
struct Operand {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  /// Inside a block if sparse.
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  /// From the problem's batch to an offset if dense, to the layout's batch if sparse.
  BatchMap batch;

  bool sparse = false;
  /// Values follow the entries of `index.cols`, not of `index.rows`.
  bool stored_by_col = false;
  int block_shift = 0;
  int64_t block_stride = 0;
  LayoutIndex index;

  BW_HOST_DEVICE int block_size() const { return 1 << block_shift; }

  BW_HOST_DEVICE Matrix matrix(int64_t problem_batch) const {
    const int64_t own = batch(problem_batch);
    if (!sparse) return {own, 0, 0, 0};
    const LayoutSlice slice = index.slice(own);
    return {0, slice.source * index.rows.lines, slice.source * index.cols.lines, slice.shift};
  }

  /// The position in the values of an entry of `index.rows`.
  BW_HOST_DEVICE int64_t position_of(const Matrix& matrix, int32_t row_entry) const {
    return matrix.shift + (stored_by_col ? index.rows.cross_entry[row_entry] : row_entry);
  }

  /// The position in the values of a block inside the grid, or kAbsent.
  BW_HOST_DEVICE int64_t find(const Matrix& matrix, int32_t block_row, int32_t block_col) const {
    const int32_t entry = stored_by_col ? index.cols.find(matrix.first_col_line + block_col, block_row)
                                        : index.rows.find(matrix.first_row_line + block_row, block_col);
    return entry == kAbsent ? kAbsent : matrix.shift + entry;
  }

  /// The offset of the element of a stored block that lies at (row, col) of the matrix.
  BW_HOST_DEVICE int64_t offset_in_block(int64_t position, int64_t row, int64_t col) const {
    const int64_t mask = block_size() - 1;
    return position * block_stride + (row & mask) * row_stride + (col & mask) * col_stride;
  }

  /// The address of an element, dense or sparse, or null if its block is absent.
  template <class T>
  BW_HOST_DEVICE T* locate(const Matrix& matrix, int64_t row, int64_t col) const {
    T* base = static_cast<T*>(data);
    if (!sparse) return base + matrix.offset + row * row_stride + col * col_stride;
    const int64_t position =
        find(matrix, static_cast<int32_t>(row >> block_shift), static_cast<int32_t>(col >> block_shift));
    return position == kAbsent ? nullptr : base + offset_in_block(position, row, col);
  }

  /// Enumerates the blocks, for `number` below `index.nnz()`. The batch is the layout's own.
  BW_HOST_DEVICE StoredBlock stored_block(int64_t number) const {
    const AxisIndex& axis = stored_by_col ? index.cols : index.rows;
    const int64_t repeat = index.repeats == 1 ? 0 : number / index.source_nnz;
    const int64_t entry = number - repeat * index.source_nnz;
    const int32_t source = axis.line_of[entry] / axis.lines;
    const int32_t line = axis.line_of[entry] - source * axis.lines;
    const int32_t cell = axis.cell_of[entry];
    const int64_t own_batch = index.batch_of(source, repeat);
    return {own_batch, stored_by_col ? cell : line, stored_by_col ? line : cell,
            entry + index.slice(own_batch).shift};
  }

  Operand transposed() const;
};

/// The batch axes that a problem loops over. The flat batch number counts `summed` axes fastest.
struct BatchSpace {
  Dims sizes;
  uint32_t summed = 0;

  bool is_summed(int axis) const { return ((summed >> axis) & 1U) != 0; }
  /// For an operand whose batch, aligned at the right, broadcasts to `sizes`.
  BatchMap map(const Dims& own_sizes, const Dims& own_strides) const;
};

/// The view must have been checked, and its batch must broadcast to the space.
Operand make_operand(const BlockView& view, const BatchSpace& space);
/// An operand without values, for reading a layout under broadcasting.
Operand make_operand(const LayoutView& layout, const BatchSpace& space);

}  // namespace brickwork
