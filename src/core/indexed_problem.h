// Indexed access: where an index points, for gather, scatter and the layout of a scatter.
#pragma once

#include "brickwork/indexed.h"
#include "core/operand.h"

namespace brickwork {

enum class IndexedAxis : std::uint8_t { kBatch, kRows, kCols };

/// Zero until an index is out of range; then `value` is one such index.
struct BadIndex {
  int64_t found;
  int64_t value;
};

struct Coordinates {
  int64_t batch;
  int64_t row;
  int64_t col;

  /// The same with `value` along `axis`. Along a batch axis, `batch` must be at 0.
  BW_HOST_DEVICE Coordinates with(IndexedAxis axis, int64_t value, int64_t batch_step) const {
    if (axis == IndexedAxis::kBatch) return {batch + value * batch_step, row, col};
    return axis == IndexedAxis::kRows ? Coordinates{batch, value, col} : Coordinates{batch, row, value};
  }
};

/// All three sets of values are sparse, contiguous, not transposed, and on a GPU aligned to 16 bytes. `index`
/// has blocks, the table may have none, and their block sizes may differ. The padding of `index` is ignored.
/// Gather writes all of `elements`, and scatter all of the table, with zero wherever no value arrives.
struct IndexedProblem {
  Operand index;
  /// What is indexed. Its own batch map is the identity.
  Operand table;
  /// Values in the layout of `index`: the output of gather, the input of scatter.
  void* elements = nullptr;
  DType dtype = DType::kFloat32;
  bool wide_index = false;

  IndexedAxis axis = IndexedAxis::kCols;
  /// The table's size along the axis.
  int64_t extent = 0;
  /// From a batch number of `index` to the table's, taking 0 along the axis, and one step along a batch axis.
  BatchMap table_batch;
  int64_t batch_step = 0;
  /// Null if indices are not checked.
  BadIndex* bad = nullptr;

  BW_HOST_DEVICE int64_t index_at(int64_t offset) const {
    return wide_index ? static_cast<const int64_t*>(index.data)[offset]
                      : static_cast<const int32_t*>(index.data)[offset];
  }

  /// Whether `value` is in range. Records it if not.
  BW_HOST_DEVICE bool accept(int64_t value) const {
    if (static_cast<uint64_t>(value) < static_cast<uint64_t>(extent)) return true;
    if (bad != nullptr) {
      store_atomically(bad->value, value);
      store_atomically(bad->found, 1);
    }
    return false;
  }

  /// Where an accepted index points. `own.batch` has been through `table_batch`.
  BW_HOST_DEVICE Coordinates target(const Coordinates& own, int64_t value) const {
    return own.with(axis, value, batch_step);
  }

  /// The offset in the table's values, or kAbsent. `matrix` is that of `at.batch`.
  BW_HOST_DEVICE int64_t table_offset(const Matrix& matrix, const Coordinates& at) const {
    const int shift = table.block_shift;
    const int32_t entry = table.index.rows.find(matrix.first_row_line + (at.row >> shift),
                                                static_cast<int32_t>(at.col >> shift));
    if (entry == kAbsent) return kAbsent;
    const uint32_t mask = table.block_size() - 1;
    return (matrix.shift + entry) * table.block_stride +
           ((static_cast<uint32_t>(at.row) & mask) << shift | (static_cast<uint32_t>(at.col) & mask));
  }
};

}  // namespace brickwork
