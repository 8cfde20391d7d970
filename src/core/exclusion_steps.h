// The step that turns a block-sparse mask of excluded pairs into the bits of a pattern.
#pragma once

#include "core/pattern_index.h"

namespace brickwork {

/// One item per word of the bit masks of the blocks of `partial`.
struct PackExclusions {
  Operand excluded;
  /// 1 for bool; otherwise the elements are floats of this size.
  int element_bytes;
  Operand partial;
  uint16_t* bits;

  /// `Word` has the size of an element, and `magnitude` all its bits but a sign.
  template <class Word>
  BW_HOST_DEVICE uint32_t zeros_from(int64_t batch, int64_t row, int64_t col, Word magnitude) const {
    const Word* first = excluded.locate<const Word>(excluded.matrix(batch), row, col);
    if (first == nullptr) return low_bits(kMaskBits);
    uint32_t zeros = 0;
    for (int i = 0; i < kMaskBits; ++i) {
      zeros |= static_cast<uint32_t>((first[i * excluded.col_stride] & magnitude) == 0) << i;
    }
    return zeros;
  }

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int shift = partial.block_shift;
    const int64_t element = item * kMaskBits;
    const int64_t inside = partial.block_size() - 1;
    const StoredBlock block = partial.stored_block(element >> (2 * shift));
    const int64_t row = (int64_t{block.block_row} << shift) + ((element >> shift) & inside);
    const int64_t col = (int64_t{block.block_col} << shift) + (element & inside);
    uint32_t kept = 0;
    if (element_bytes == 1) {
      kept = zeros_from<uint8_t>(block.batch, row, col, 0xff);
    } else if (element_bytes == 2) {
      kept = zeros_from<uint16_t>(block.batch, row, col, 0x7fff);
    } else {
      kept = zeros_from<uint32_t>(block.batch, row, col, 0x7fffffff);
    }
    bits[item] = static_cast<uint16_t>(kept);
  }
};

}  // namespace brickwork
