// Transposes whole contiguous blocks. On the smallest, a general rectangle's bookkeeping would cost as much
// as the data. Larger ones come here if the output is large enough to stream.
#pragma once

#include "cpu/lagging_queue.h"
#include "cpu/streaming.h"

namespace brickwork::cpu {

template <int kBytes>
class BlockTransposer {
 public:
  using Job = BlockMove;
  static constexpr int kMaxLag = 7;
  static constexpr int kMaxSide = 128;

  static bool serves(const Operand& x, const Operand& out) {
    const int side = out.block_size();
    return kBytes < kMoveBytes && x.sparse && x.block_size() == side && side <= kMaxSide &&
           x.row_stride == 1 && x.col_stride == side && out.col_stride == 1 && out.row_stride == side &&
           (side == 16 || should_stream(out, kBytes));
  }

  explicit BlockTransposer(const Operand& out)
      : side_(out.block_size()), streams_(should_stream(out, kBytes)) {}

  int64_t lag() const { return side_ == 16 ? kMaxLag : side_ == 32 ? 2 : 1; }

  void operator()(const BlockMove block, const BlockMove later) const {
    if constexpr (kBytes < kMoveBytes) {
      if (!streams_) return transpose_smallest(block, later);
      if (side_ == 16) return stream<16>(block, later);
      if (side_ == 32) return stream<32>(block, later);
      if (side_ == 64) return stream<64>(block, later);
      stream<kMaxSide>(block, later);
    }
  }

 private:
  static constexpr int64_t kSquare = kMoveBytes / kBytes;

  BW_HOST_DEVICE static void transpose_smallest(const BlockMove block, const BlockMove later) {
    constexpr int64_t kRowBytes = int64_t{16} * kBytes;
    for (int64_t row = 0; row < 16; row += kSquare) {
      prefetch_run(later.from + row * kRowBytes, kSquare * kRowBytes);
      prefetch_run(later.to + row * kRowBytes, kSquare * kRowBytes);
      for (int64_t col = 0; col < 16; col += kSquare) {
        transpose_square<kBytes>(block.from + col * kRowBytes + row * kBytes, kRowBytes,
                                 block.to + row * kRowBytes + col * kBytes, kRowBytes);
      }
    }
  }

  /// Each band of rows is gathered in L1 first, so that it leaves in whole lines.
  template <int kSide>
  [[gnu::noinline]] static void stream(const BlockMove block, const BlockMove later) {
    constexpr int64_t kRowBytes = int64_t{kSide} * kBytes;
    alignas(kCacheLine) std::byte band[kSquare * kRowBytes];
    for (int64_t row = 0; row < kSide; row += kSquare) {
      for (int64_t col = 0; col < kSide; col += kSquare) {
        prefetch_run(later.from + row * kRowBytes + col * kMoveBytes, kSquare * kMoveBytes);
        transpose_square<kBytes>(block.from + col * kRowBytes + row * kBytes, kRowBytes, band + col * kBytes,
                                 kRowBytes);
      }
#pragma GCC unroll 4
      for (int64_t at = 0; at < kSquare * kRowBytes; at += kMoveBytes) {
        copy_piece<true>(band + at, block.to + row * kRowBytes + at);
      }
    }
  }

  int side_;
  bool streams_;
};

}  // namespace brickwork::cpu
