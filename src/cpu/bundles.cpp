#include "cpu/bundles.h"

namespace brickwork::cpu {
namespace {

int64_t batches_of(const Operand& operand) { return operand.index.source_batches * operand.index.repeats; }
int64_t padded_rows(const Operand& operand) {
  return int64_t{operand.index.rows.lines} << operand.block_shift;
}
int64_t padded_cols(const Operand& operand) {
  return int64_t{operand.index.cols.lines} << operand.block_shift;
}

}  // namespace

Bundles::Bundles(const IndexedProblem& problem, TileShape across)
    : problem_(problem),
      element_bytes_(element_size(problem.dtype)),
      slot_shift_(problem.axis == IndexedAxis::kBatch ? 0 : problem.table.block_shift) {
  const Operand& index = problem.index;
  const int64_t side = lesser(index.block_size(), problem.table.block_size());
  const auto tile_of = [&](const Operand& operand) {
    return TileShape{problem.axis == IndexedAxis::kRows ? operand.block_size() : lesser(across.rows, side),
                     problem.axis == IndexedAxis::kCols ? operand.block_size() : lesser(across.cols, side)};
  };
  index_tile_ = tile_of(index);
  table_tile_ = tile_of(problem.table);

  // The indexed batch axis is the digit that does not move in the table.
  const BatchMap& digits = problem.table_batch;
  int64_t step = 1;
  for (int digit = 0; digit < digits.rank && problem.axis == IndexedAxis::kBatch; ++digit) {
    if (digits.strides[digit] == 0) {
      fibre_batches_ = digits.sizes[digit];
      fibre_batch_step_ = step;
    }
    step *= digits.sizes[digit];
  }
  groups_ = batches_of(index) / fibre_batches_;
  down_ = problem.axis == IndexedAxis::kRows ? 1 : padded_rows(index) / index_tile_.rows;
  across_ = problem.axis == IndexedAxis::kCols ? 1 : padded_cols(index) / index_tile_.cols;
}

bool Bundles::cover_table() const {
  const Operand& table = problem_.table;
  const IndexedAxis axis = problem_.axis;
  return groups_ * (axis == IndexedAxis::kBatch ? problem_.extent : 1) == batches_of(table) &&
         (axis == IndexedAxis::kRows || padded_rows(problem_.index) >= padded_rows(table)) &&
         (axis == IndexedAxis::kCols || padded_cols(problem_.index) >= padded_cols(table));
}

Coordinates Bundles::bundle(int64_t number) const {
  const int64_t group = number / across_ / down_;
  const int64_t inner = group % fibre_batch_step_;
  return {(group - inner) * fibre_batches_ + inner, number / across_ % down_ * index_tile_.rows,
          number % across_ * index_tile_.cols};
}

}  // namespace brickwork::cpu
