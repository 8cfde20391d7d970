// The steps that build a pattern from a rule. A rule gives the bits of 16 columns of a row; most also
// classify the blocks of a word without looking at their elements.
#pragma once

#include "core/layout_sources.h"
#include "core/pattern_index.h"

namespace brickwork {

struct WordStates {
  uint32_t kept = 0;
  uint32_t partial = 0;

  /// For blocks that keep `any` of their pairs, and if so perhaps `all`.
  BW_HOST_DEVICE static WordStates alike(bool any, bool all) {
    return {any ? ~0U : 0, any && !all ? ~0U : 0};
  }
};

/// Pairs of tokens, with both ends included.
struct Rectangle {
  int64_t top;
  int64_t left;
  int64_t bottom;
  int64_t right;
};

/// For a rule that tells the state of any rectangle: asks about the whole word before it asks about blocks.
template <class Rule>
BW_HOST_DEVICE WordStates classify_rectangles(const Rule& rule, const WordPlace& place, int cells) {
  const int shift = rule.block_shift;
  const int64_t row = place.block_row;
  const auto states_of = [&](int64_t col, int count) {
    return rule.states_in({row << shift, col << shift, lesser((row + 1) << shift, rule.tokens) - 1,
                           lesser((col + count) << shift, rule.tokens) - 1});
  };
  const WordStates whole = states_of(place.first_cell(), cells);
  if (whole.partial == 0) return whole;
  WordStates states;
  for (int i = 0; i < cells; ++i) {
    const WordStates block = states_of(place.first_cell() + i, 1);
    states.kept |= block.kept & (1U << i);
    states.partial |= block.partial & (1U << i);
  }
  return states;
}

/// Keeps (i, j) if j - i lies from `lowest` to `highest`, or if i or j is below `leading`.
/// Classification is exact if one of the two conditions is never met.
struct BandRule {
  int64_t tokens;
  int block_shift;
  int64_t lowest;
  int64_t highest;
  int64_t leading;

  BW_HOST_DEVICE uint32_t bits(int64_t /*batch*/, int64_t row, int64_t col) const {
    if (row < leading) return ~0U;
    return low_bits(leading - col) | (low_bits(row + highest + 1 - col) & ~low_bits(row + lowest - col));
  }

  BW_HOST_DEVICE WordStates states_in(const Rectangle& r) const {
    const bool any = lesser(r.top, r.left) < leading ||
                     greater(r.left - r.bottom, lowest) <= lesser(r.right - r.top, highest);
    const bool all =
        lesser(r.bottom, r.right) < leading || (r.left - r.bottom >= lowest && r.right - r.top <= highest);
    return WordStates::alike(any, all);
  }

  BW_HOST_DEVICE WordStates classify(const WordPlace& place, int cells) const {
    return classify_rectangles(*this, place, cells);
  }
};

/// Keeps (i, j) if i - j is a multiple of `stride`.
struct StrideRule {
  int64_t tokens;
  int block_shift;
  int64_t stride;

  /// How far `value` lies above a multiple of the stride.
  BW_HOST_DEVICE int64_t excess(int64_t value) const {
    const int64_t remainder = value % stride;
    return remainder < 0 ? remainder + stride : remainder;
  }

  BW_HOST_DEVICE uint32_t bits(int64_t /*batch*/, int64_t row, int64_t col) const {
    uint32_t bits = 0;
    for (int64_t i = excess(row - col); i < kMaskBits; i += stride) bits |= 1U << i;
    return bits;
  }

  BW_HOST_DEVICE WordStates states_in(const Rectangle& r) const {
    const int64_t lowest = r.left - r.bottom;
    const int64_t highest = r.right - r.top;
    return WordStates::alike(highest - excess(highest) >= lowest, stride == 1 || lowest == highest);
  }

  BW_HOST_DEVICE WordStates classify(const WordPlace& place, int cells) const {
    return classify_rectangles(*this, place, cells);
  }
};

/// The union or the intersection of two patterns.
struct CombineRule {
  bool unite;
  PatternIndex a;
  PatternIndex b;

  BW_HOST_DEVICE uint32_t bits(int64_t batch, int64_t row, int64_t col) const {
    const uint32_t from_a = a.bits_at(a.matrix(batch), row, col);
    const uint32_t from_b = b.bits_at(b.matrix(batch), row, col);
    return unite ? from_a | from_b : from_a & from_b;
  }

  /// Whether a block that both keep in part comes out whole (union) or empty (intersection).
  BW_HOST_DEVICE bool is_uniform(int64_t batch, int32_t block_row, int32_t block_col) const {
    const BlockMask from_a = a.block(a.matrix(batch), block_row, block_col);
    const BlockMask from_b = b.block(b.matrix(batch), block_row, block_col);
    const int size = a.kept.block_size();
    const int64_t height = lesser<int64_t>(size, a.kept.rows - int64_t{block_row} * size);
    const int64_t width = lesser<int64_t>(size, a.kept.cols - int64_t{block_col} * size);
    for (int row = 0; row < height; ++row) {
      for (int col = 0; col < width; col += kMaskBits) {
        const uint32_t x = from_a.bits(size, row, col);
        const uint32_t y = from_b.bits(size, row, col);
        if (((unite ? ~(x | y) : x & y) & low_bits(lesser<int64_t>(kMaskBits, width - col))) != 0)
          return false;
      }
    }
    return true;
  }

  BW_HOST_DEVICE static WordStates states_of(const PatternIndex& pattern, const WordPlace& place) {
    const int64_t line = pattern.matrix(place.batch).first_row_line + place.block_row;
    return {pattern.kept.index.rows.word(line, place.word).bits,
            pattern.partial_rows.word(line, place.word).bits};
  }

  BW_HOST_DEVICE WordStates classify(const WordPlace& place, int /*cells*/) const {
    const WordStates x = states_of(a, place);
    const WordStates y = states_of(b, place);
    uint32_t uniform = 0;
    for (uint32_t both = x.partial & y.partial; both != 0; both &= both - 1) {
      const int bit = lowest_bit(both);
      if (is_uniform(place.batch, place.block_row, place.first_cell() + bit)) uniform |= 1U << bit;
    }
    if (unite) {
      const uint32_t whole = (x.kept & ~x.partial) | (y.kept & ~y.partial) | uniform;
      return {x.kept | y.kept, (x.partial | y.partial) & ~whole};
    }
    const uint32_t kept = x.kept & y.kept & ~uniform;
    return {kept, kept & (x.partial | y.partial)};
  }
};

/// A dense bool mask. Its blocks are classified by MarkMask.
struct MaskRule {
  Operand mask;

  BW_HOST_DEVICE uint32_t bits(int64_t batch, int64_t row, int64_t col) const {
    return pack_bools(mask, batch, row, col, static_cast<int>(lesser<int64_t>(kMaskBits, mask.cols - col)));
  }
};

/// One item per `run` row words, which lie in one line.
template <class Rule>
struct ClassifyWords {
  LayoutIndex kept;
  AxisIndex partial;
  int run;
  Rule rule;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t end = (item + 1) * run;
    WordPlace place(kept.rows, end - run);
    for (int64_t word = end - run; word < end; ++word, ++place.word) {
      const int cells = place.cells(kept);
      const WordStates states = rule.classify(place, cells);
      kept.rows.words[word].bits = states.kept & low_bits(cells);
      partial.words[word].bits = states.partial & low_bits(cells);
    }
  }
};

/// One item per run of the mask. Marks the blocks that keep a pair and those that drop one.
struct MarkMask {
  AxisIndex keeping;
  AxisIndex dropping;
  int block_shift;
  MaskRule rule;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const RunPlace run(rule.mask.rows, rule.mask.cols, item);
    const uint32_t bits = rule.bits(run.batch, run.row, run.col);
    if (bits != 0) mark_block(keeping, run.batch, run.row >> block_shift, run.col >> block_shift);
    if (bits != low_bits(run.length))
      mark_block(dropping, run.batch, run.row >> block_shift, run.col >> block_shift);
  }
};

/// One item per row word. Turns MarkMask's dropping blocks into the partly kept ones.
struct KeepPartial {
  AxisIndex keeping;
  AxisIndex dropping;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    dropping.words[item].bits &= keeping.words[item].bits;
  }
};

/// One item per `run` words of the blocks' bit masks, which lie in one block.
template <class Rule>
struct WriteBlockBits {
  Operand partial;
  uint16_t* bits;
  int run;
  Rule rule;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int shift = partial.block_shift;
    const int64_t first = item * run;
    const StoredBlock block = partial.stored_block((first * kMaskBits) >> (2 * shift));
    for (int64_t word = first; word < first + run; ++word) {
      const int64_t element = word * kMaskBits;
      const int64_t row =
          (int64_t{block.block_row} << shift) + ((element >> shift) & (partial.block_size() - 1));
      const int64_t col = (int64_t{block.block_col} << shift) + (element & (partial.block_size() - 1));
      const bool inside = row < partial.rows && col < partial.cols;
      bits[word] =
          static_cast<uint16_t>(inside ? rule.bits(block.batch, row, col) & low_bits(partial.cols - col) : 0);
    }
  }
};

/// One item per run of the mask.
struct WriteMask {
  PatternIndex pattern;
  bool* mask;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t rows = pattern.kept.rows;
    const int64_t cols = pattern.kept.cols;
    const RunPlace run(rows, cols, item);
    const uint32_t bits = pattern.bits_at(pattern.matrix(run.batch), run.row, run.col);
    bool* first = mask + (run.batch * rows + run.row) * cols + run.col;
    for (int i = 0; i < run.length; ++i) first[i] = ((bits >> i) & 1U) != 0;
  }
};

}  // namespace brickwork
