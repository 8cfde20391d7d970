// Row bits of a new layout that depend on the values in a tensor.
#pragma once

#include "core/indexed_problem.h"
#include "core/layout_sources.h"

namespace brickwork {

/// A run in each of up to kHeight rows of a dense matrix or of a stored block, and where the first starts in
/// memory. In padding there are none.
template <int kHeight>
struct StoredRuns {
  Coordinates at;
  int height;
  int length;
  int64_t offset;

  static int64_t count(const Operand& x, int64_t batches) {
    if (!x.sparse) return RunPlace::count(batches, ceil_div(x.rows, kHeight), x.cols);
    return (x.index.nnz() << (2 * x.block_shift)) / (int64_t{kHeight} * RunPlace::kLength);
  }

  BW_HOST_DEVICE static StoredRuns of(const Operand& x, int64_t item) {
    const auto with_size = [&](const Coordinates& at, int64_t offset) -> StoredRuns {
      return {at, static_cast<int>(clamped<int64_t>(x.rows - at.row, 0, kHeight)),
              static_cast<int>(clamped<int64_t>(x.cols - at.col, 0, RunPlace::kLength)), offset};
    };
    if (!x.sparse) {
      const RunPlace run(ceil_div(x.rows, kHeight), x.cols, item);
      const int64_t row = run.row * kHeight;
      return with_size({run.batch, row, run.col},
                       x.batch(run.batch) + row * x.row_stride + run.col * x.col_stride);
    }
    const int64_t inside = x.block_size() - 1;
    const int64_t stacked_row = (item * RunPlace::kLength >> x.block_shift) * kHeight;
    const StoredBlock block = x.stored_block(stacked_row >> x.block_shift);
    const int64_t row = (int64_t{block.block_row} << x.block_shift) + (stacked_row & inside);
    const int64_t col = (int64_t{block.block_col} << x.block_shift) + (item * RunPlace::kLength & inside);
    return with_size({block.batch, row, col}, x.offset_in_block(block.position, row, col));
  }
};

/// One item per square of `x`. An element is `parts` words, and is zero if none has a bit of `value_bits`:
/// that leaves out the sign of a float.
template <class Word>
struct MarkNonzero {
  using Square = StoredRuns<RunPlace::kLength>;

  AxisIndex rows;
  int block_shift;
  Operand x;
  int parts;
  Word value_bits;

  BW_HOST_DEVICE Word bits_of_run(const Word* first, int length) const {
    constexpr int kAlignment = 16;
    Word seen = 0;
    if (parts == 1 && x.col_stride == 1 && length == RunPlace::kLength &&
        reinterpret_cast<std::uintptr_t>(first) % kAlignment == 0) {
      const auto* aligned = static_cast<const Word*>(__builtin_assume_aligned(first, kAlignment));
      for (int i = 0; i < RunPlace::kLength; ++i) seen |= aligned[i];
      return seen;
    }
    for (int i = 0; i < length; ++i) {
      for (int part = 0; part < parts; ++part) seen |= first[i * x.col_stride * parts + part];
    }
    return seen;
  }

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const Square square = Square::of(x, item);
    for (int row = 0; row < square.height; ++row) {
      const Word* first = static_cast<const Word*>(x.data) + (square.offset + row * x.row_stride) * parts;
      if ((bits_of_run(first, square.length) & value_bits) != 0)
        return mark_block(rows, square.at.batch, square.at.row >> block_shift, square.at.col >> block_shift);
    }
  }
};

/// One item per run of the index. The problem has no table; `rows` takes its place.
struct MarkIndexed {
  using Run = StoredRuns<1>;

  AxisIndex rows;
  IndexedProblem problem;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const Run run = Run::of(problem.index, item);
    const int64_t batch = problem.table_batch(run.at.batch);
    const int shift = problem.index.block_shift;
    for (int i = 0; i < run.height * run.length; ++i) {
      const int64_t value = problem.index_at(run.offset + i);
      if (!problem.accept(value)) continue;
      const Coordinates to = problem.target({batch, run.at.row, run.at.col + i}, value);
      mark_block(rows, to.batch, to.row >> shift, to.col >> shift);
    }
  }
};

/// What building from a grid of numbers finds out.
struct GridReport {
  int64_t nnz;
  int64_t not_binary;
};

/// A grid of any real dtype, compared bit by bit with that dtype's 0 and 1.
struct BinaryGridSource {
  Operand grid;
  int element_bytes;
  /// All but the sign of a float.
  uint64_t value_bits;
  /// 0 for bool, where every other byte is true.
  uint64_t one;
  GridReport* report;

  BW_HOST_DEVICE uint64_t bits_at(int64_t offset) const {
    if (element_bytes == 1) return static_cast<const std::uint8_t*>(grid.data)[offset];
    if (element_bytes == 2) return static_cast<const uint16_t*>(grid.data)[offset];
    if (element_bytes == 4) return static_cast<const uint32_t*>(grid.data)[offset];
    return static_cast<const uint64_t*>(grid.data)[offset];
  }

  BW_HOST_DEVICE uint32_t operator()(const WordPlace& place, int cells) const {
    const int64_t first =
        grid.batch(place.batch) + place.block_row * grid.row_stride + place.first_cell() * grid.col_stride;
    uint32_t bits = 0;
    bool binary = true;
    for (int i = 0; i < cells; ++i) {
      const uint64_t cell = bits_at(first + i * grid.col_stride);
      const bool stored = (cell & value_bits) != 0;
      binary &= !stored || cell == one;
      bits |= static_cast<uint32_t>(stored) << i;
    }
    if (!binary && one != 0) store_atomically(report->not_binary, 1);
    return bits;
  }
};

/// The sizes of the groups of a block-diagonal layout.
struct Groups {
  const void* sizes;
  int64_t stride;
  bool wide;
  int64_t count;
  int block_shift;

  BW_HOST_DEVICE int64_t size(int64_t group) const {
    return wide ? static_cast<const int64_t*>(sizes)[group * stride]
                : static_cast<const int32_t*>(sizes)[group * stride];
  }

  /// Capped far above any layout's limit, so that sums cannot overflow.
  BW_HOST_DEVICE int64_t block_rows(int64_t group) const {
    return size(group) <= 0 ? 0 : lesser(((size(group) - 1) >> block_shift) + 1, int64_t{1} << 32);
  }
};

/// One item per block row, which finds its group once for all its words. Rows past the groups join the last.
struct WriteGroupRows {
  AxisIndex rows;
  Groups groups;
  int64_t cells_per_group;

  BW_HOST_DEVICE void operator()(int64_t block_row) const {
    int64_t group = 0;
    for (int64_t end = groups.block_rows(0); end <= block_row && group + 1 < groups.count;)
      end += groups.block_rows(++group);
    for (int32_t word = 0; word < rows.words_per_line; ++word) {
      const int64_t first = group * cells_per_group - int64_t{word} * kWordBits;
      rows.word(block_row, word).bits = low_bits(first + cells_per_group) & ~low_bits(first);
    }
  }
};

struct GroupTotals {
  int64_t block_rows;
  int64_t smallest;
};

/// One item.
struct SumGroups {
  Groups groups;
  GroupTotals* totals;

  BW_HOST_DEVICE void operator()(int64_t /*item*/) const {
    GroupTotals sum{0, 0};
    for (int64_t group = 0; group < groups.count; ++group) {
      sum = {sum.block_rows + groups.block_rows(group), lesser(sum.smallest, groups.size(group))};
    }
    *totals = sum;
  }
};

}  // namespace brickwork
