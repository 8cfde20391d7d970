// The index of a layout, as kernels read it.
//
// It is symmetric. Each axis has lines (block rows, or block columns), numbered through all matrices of the
// source batch, and numbers the stored blocks line by line: its entries. Transposing swaps the two axes.
#pragma once

#include <cstddef>

#include "brickwork/layout.h"
#include "core/arithmetic.h"

namespace brickwork {

constexpr int kWordBits = 32;
constexpr int32_t kAbsent = -1;

/// 32 cells of one line, and the entry of the first stored one.
struct alignas(8) MaskWord {
  uint32_t bits;
  int32_t rank;

  BW_HOST_DEVICE bool has(int bit) const { return ((bits >> bit) & 1U) != 0; }
  BW_HOST_DEVICE int32_t entry(int bit) const { return rank + count_bits(bits & ((1U << bit) - 1)); }
};

struct AxisIndex {
  /// [all lines, words_per_line]
  MaskWord* words = nullptr;
  /// [all lines + 1]: line i holds the entries from offsets[i] up to offsets[i + 1].
  int32_t* offsets = nullptr;
  /// Per entry: its line, its cell along that line, and its entry on the other axis.
  int32_t* line_of = nullptr;
  int32_t* cell_of = nullptr;
  int32_t* cross_entry = nullptr;
  /// In one matrix.
  int32_t lines = 0;
  int32_t words_per_line = 0;

  BW_HOST_DEVICE MaskWord& word(int64_t line, int64_t index) const {
    return words[line * words_per_line + index];
  }

  /// The entry at a cell, or kAbsent.
  BW_HOST_DEVICE int32_t find(int64_t line, int32_t cell) const {
    const MaskWord found = word(line, cell >> 5);
    return found.has(cell & 31) ? found.entry(cell & 31) : kAbsent;
  }
};

/// One matrix of a layout's batch: the source matrix that describes it, and what to add to that one's
/// entries to get positions in the values.
struct LayoutSlice {
  int64_t source = 0;
  int64_t shift = 0;
};

/// The batch is [outer repeats, source_batches, inner_repeats].
struct LayoutIndex {
  AxisIndex rows;
  AxisIndex cols;
  int64_t source_batches = 1;
  int64_t source_nnz = 0;
  int64_t inner_repeats = 1;
  int64_t repeats = 1;

  BW_HOST_DEVICE int64_t nnz() const { return source_nnz * repeats; }

  BW_HOST_DEVICE LayoutSlice slice(int64_t batch) const {
    if (repeats == 1) return {batch, 0};
    if (source_batches == 1) return {0, batch * source_nnz};
    const int64_t group = batch / inner_repeats;
    const int64_t outer = group / source_batches;
    const int64_t source = group - outer * source_batches;
    const int64_t first = rows.offsets[source * rows.lines];
    const int64_t count = rows.offsets[(source + 1) * rows.lines] - first;
    const int64_t inner = batch - group * inner_repeats;
    return {source, (outer * source_nnz + first) * inner_repeats + inner * count - first};
  }

  /// The batch number of one of the `repeats` copies of a source matrix.
  BW_HOST_DEVICE int64_t batch_of(int64_t source, int64_t repeat) const {
    if (inner_repeats == 1) return repeat * source_batches + source;
    return ((repeat / inner_repeats) * source_batches + source) * inner_repeats + repeat % inner_repeats;
  }

  BW_HOST_DEVICE LayoutIndex transposed() const {
    return {cols, rows, source_batches, source_nnz, inner_repeats, repeats};
  }
};

LayoutIndex index_of(const LayoutView& layout);

/// The sizes of a layout's two buffers. The first depends on the shape alone.
std::size_t masks_bytes(const LayoutView& layout);
std::size_t entries_bytes(const LayoutView& layout);

}  // namespace brickwork
