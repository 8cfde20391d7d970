// Walks a range of the stored blocks of an operand.
#pragma once

#include "core/operand.h"

namespace brickwork::cpu {

/// Gives what Operand::stored_block does. It divides only on entering a line, since that takes about as long
/// as moving a small block.
class StoredBlocks {
 public:
  explicit StoredBlocks(const Operand& operand) : operand_(operand) {}

  /// `number` must not fall from one call to the next.
  BW_HOST_DEVICE StoredBlock at(int64_t number) {
    if (number >= end_) enter_line(number);
    StoredBlock block = first_block_;
    (operand_.stored_by_col ? block.block_row : block.block_col) = cells_[number - first_];
    block.position += number - first_;
    return block;
  }

 private:
  void enter_line(int64_t number) {
    const AxisIndex& axis = operand_.stored_by_col ? operand_.index.cols : operand_.index.rows;
    const int64_t entry = number % operand_.index.source_nnz;
    first_block_ = operand_.stored_block(number);
    cells_ = axis.cell_of + entry;
    first_ = number;
    end_ = number + axis.offsets[axis.line_of[entry] + 1] - entry;
  }

  const Operand& operand_;
  StoredBlock first_block_{};
  const int32_t* cells_ = nullptr;
  int64_t first_ = 0;
  int64_t end_ = 0;
};

}  // namespace brickwork::cpu
