// Transposes whole contiguous blocks of the smallest size, on which a general rectangle's bookkeeping would
// cost as much as the data.
#pragma once

#include <array>

#include "core/operand.h"
#include "cpu/rectangles.h"

namespace brickwork::cpu {

template <int kBytes>
class SmallTransposer {
 public:
  static bool serves(const Operand& x, const Operand& out) {
    return kBytes < kMoveBytes && x.sparse && x.block_size() == kSide && x.row_stride == 1 &&
           x.col_stride == kSide && out.block_size() == kSide && out.col_stride == 1 &&
           out.row_stride == kSide;
  }

  /// The work lags a few blocks behind, and prefetches the newest.
  void add(const std::byte* from, std::byte* to) {
    blocks_[added_++ % blocks_.size()] = {from, to};
    if (added_ - done_ == blocks_.size()) transpose_oldest();
  }

  void finish() {
    while (done_ < added_) transpose_oldest();
  }

 private:
  struct Block {
    const std::byte* from;
    std::byte* to;
  };
  static constexpr int kSide = 16;
  static constexpr int kRowBytes = kSide * kBytes;
  static constexpr int kSquare = kMoveBytes / kBytes;

  void transpose_oldest() {
    const Block block = blocks_[done_++ % blocks_.size()];
    const Block later = blocks_[(added_ - 1) % blocks_.size()];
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

  std::array<Block, 8> blocks_{};
  std::size_t added_ = 0;
  std::size_t done_ = 0;
};

}  // namespace brickwork::cpu
