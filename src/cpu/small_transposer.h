// Transposes whole contiguous blocks of the smallest size, on which a general rectangle's bookkeeping would
// cost as much as the data.
#pragma once

#include "core/operand.h"
#include "cpu/lagging_queue.h"
#include "cpu/rectangles.h"

namespace brickwork::cpu {

template <int kBytes>
class SmallTransposer {
 public:
  using Job = BlockMove;
  static constexpr int kMaxLag = 7;

  static bool serves(const Operand& x, const Operand& out) {
    return kBytes < kMoveBytes && x.sparse && x.block_size() == kSide && x.row_stride == 1 &&
           x.col_stride == kSide && out.block_size() == kSide && out.col_stride == 1 &&
           out.row_stride == kSide;
  }

  void operator()(const BlockMove block, const BlockMove later) const {
    if constexpr (kBytes < kMoveBytes) {
      for (int row = 0; row < kSide; row += kSquare) {
        prefetch_run(later.from + row * kRowBytes, kSquare * kRowBytes);
        prefetch_run(later.to + row * kRowBytes, kSquare * kRowBytes);
        for (int col = 0; col < kSide; col += kSquare) {
          transpose_square<kBytes>(block.from + col * kRowBytes + row * kBytes, kRowBytes,
                                   block.to + row * kRowBytes + col * kBytes, kRowBytes);
        }
      }
    }
  }

 private:
  static constexpr int kSide = 16;
  static constexpr int kRowBytes = kSide * kBytes;
  static constexpr int kSquare = kMoveBytes / kBytes;
};

}  // namespace brickwork::cpu
