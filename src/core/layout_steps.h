// The steps that build and read a layout. A step is a function of one work-item number that runs unchanged on
// the CPU and on a GPU. Only a GPU runs TransposeWords and WriteEntries; see cpu/layout_index.h.
#pragma once

#include "core/operand.h"

namespace brickwork {

BW_HOST_DEVICE int64_t row_words(const LayoutIndex& index) {
  return index.source_batches * index.rows.lines * index.rows.words_per_line;
}
BW_HOST_DEVICE int64_t all_words(const LayoutIndex& index) {
  return row_words(index) + row_words(index.transposed());
}
/// Squares of 32 x 32 cells.
BW_HOST_DEVICE int64_t word_squares(const LayoutIndex& index) {
  return index.source_batches * index.rows.words_per_line * index.cols.words_per_line;
}

/// A word of the row axis.
struct WordPlace {
  int64_t batch;
  int32_t block_row;
  int32_t word;

  BW_HOST_DEVICE WordPlace(const AxisIndex& rows, int64_t item) {
    const int64_t line = item / rows.words_per_line;
    batch = line / rows.lines;
    block_row = static_cast<int32_t>(line - batch * rows.lines);
    word = static_cast<int32_t>(item - line * rows.words_per_line);
  }

  BW_HOST_DEVICE int32_t first_cell() const { return word * kWordBits; }
  /// How many of the word's cells lie inside the grid.
  BW_HOST_DEVICE int cells(const LayoutIndex& index) const {
    return lesser(kWordBits, index.cols.lines - first_cell());
  }
  /// The same word of another layout.
  BW_HOST_DEVICE uint32_t bits_in(const Operand& layout) const {
    return layout.index.rows.word(layout.matrix(batch).first_row_line + block_row, word).bits;
  }
};

/// One item per row word. `source(place, cells)` gives its bits.
template <class Source>
struct WriteRowWords {
  LayoutIndex index;
  Source source;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const WordPlace place(index.rows, item);
    const int cells = place.cells(index);
    index.rows.words[item].bits = source(place, cells) & low_bits(cells);
  }
};

/// Marks a block in cleared row words; any number of items may mark the same one.
BW_HOST_DEVICE void mark_block(const AxisIndex& rows, int64_t batch, int64_t block_row, int64_t block_col) {
  set_bits_atomically(rows.word(batch * rows.lines + block_row, block_col / kWordBits).bits,
                      1U << (block_col % kWordBits));
}

/// One item per square of 32 x 32 cells. Writes the column words, and the bit count of every word of both
/// axes to `counts`, rows first.
struct TransposeWords {
  LayoutIndex index;
  int64_t* counts;

  BW_HOST_DEVICE static void transpose(uint32_t (&bits)[kWordBits]) {
    uint32_t low_halves = 0xffffU;
    for (int half = 16; half > 0; half /= 2, low_halves ^= low_halves << half) {
      for (int i = 0; i < kWordBits; ++i) {
        if ((i & half) != 0) continue;
        const uint32_t differing = ((bits[i] >> half) ^ bits[i | half]) & low_halves;
        bits[i] ^= differing << half;
        bits[i | half] ^= differing;
      }
    }
  }

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const AxisIndex& rows = index.rows;
    const AxisIndex& cols = index.cols;
    const int64_t across = item % rows.words_per_line;
    const int64_t down = item / rows.words_per_line % cols.words_per_line;
    const int64_t batch = item / rows.words_per_line / cols.words_per_line;
    const int64_t first_row_word = (batch * rows.lines + down * kWordBits) * rows.words_per_line + across;
    const int64_t first_col_word = (batch * cols.lines + across * kWordBits) * cols.words_per_line + down;
    const int64_t height = rows.lines - down * kWordBits;
    const int64_t width = cols.lines - across * kWordBits;
    int64_t* col_counts = counts + row_words(index);

    uint32_t bits[kWordBits];
    for (int64_t i = 0; i < kWordBits; ++i) {
      bits[i] = i < height ? rows.words[first_row_word + i * rows.words_per_line].bits : 0;
    }
    for (int64_t i = 0; i < kWordBits; ++i) {
      if (i < height) counts[first_row_word + i * rows.words_per_line] = count_bits(bits[i]);
    }
    transpose(bits);
    for (int64_t i = 0; i < kWordBits; ++i) {
      if (i >= width) continue;
      cols.words[first_col_word + i * cols.words_per_line].bits = bits[i];
      col_counts[first_col_word + i * cols.words_per_line] = count_bits(bits[i]);
    }
  }
};

/// One item per word of both axes, rows first. `prefix` is the exclusive sum of TransposeWords' counts.
struct WriteEntries {
  LayoutIndex index;
  const int64_t* prefix;

  BW_HOST_DEVICE void write(const AxisIndex& axis, const int64_t* own_prefix, const AxisIndex& other,
                            const int64_t* other_prefix, int64_t item) const {
    const WordPlace place(axis, item);
    const auto line = static_cast<int32_t>(place.batch * axis.lines + place.block_row);
    auto entry = static_cast<int32_t>(own_prefix[item] - own_prefix[0]);
    axis.words[item].rank = entry;
    if (place.word == 0) axis.offsets[line] = entry;
    if (item == 0)
      axis.offsets[index.source_batches * axis.lines] = static_cast<int32_t>(prefix[row_words(index)]);

    for (uint32_t bits = axis.words[item].bits; bits != 0; bits &= bits - 1, ++entry) {
      const int32_t cell = place.first_cell() + lowest_bit(bits);
      // The other axis's ranks are being written by other items, so take them from the prefix.
      const int64_t cross =
          (place.batch * other.lines + cell) * other.words_per_line + place.block_row / kWordBits;
      const int before = count_bits(other.words[cross].bits & low_bits(place.block_row % kWordBits));
      axis.line_of[entry] = line;
      axis.cell_of[entry] = cell;
      axis.cross_entry[entry] = static_cast<int32_t>(other_prefix[cross] - other_prefix[0]) + before;
    }
  }

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t first_col_word = row_words(index);
    if (item < first_col_word) {
      write(index.rows, prefix, index.cols, prefix + first_col_word, item);
    } else {
      write(index.cols, prefix + first_col_word, index.rows, prefix, item - first_col_word);
    }
  }
};

/// One item per cell of the whole batch.
struct WriteGrid {
  Operand layout;
  bool* grid;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t line = item / layout.index.cols.lines;
    const int64_t batch = line / layout.index.rows.lines;
    grid[item] =
        layout.find(layout.matrix(batch), static_cast<int32_t>(line - batch * layout.index.rows.lines),
                    static_cast<int32_t>(item - line * layout.index.cols.lines)) != kAbsent;
  }
};

/// One item per row word of the batch that both layouts broadcast to.
struct FindDifference {
  Operand a;
  Operand b;
  uint32_t* differs;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const WordPlace place(a.index.rows, item);
    if (place.bits_in(a) != place.bits_in(b)) set_bits_atomically(*differs, 1);
  }
};

}  // namespace brickwork
