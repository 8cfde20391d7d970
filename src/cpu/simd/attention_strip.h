// What the products of attention are given: a row of cells times a matrix of cells.
#pragma once

#include "cpu/simd/attention_cells.h"

namespace brickwork::cpu::BRICKWORK_TIER::attending {

/// Memory that the next chunk will read. The products fetch it on the side, a little with each cell.
class Upcoming {
 public:
  /// Narrow vectors take so many turns through a cell that short runs will do.
  static constexpr int64_t kRunLines = kVectorBytes == 64 ? kSide : kSide / 2;

  /// kRunLines cache lines.
  struct Run {
    const char* first;
    int64_t stride;

    BW_HOST_DEVICE void fetch_line() {
      __builtin_prefetch(first, 0, 2);
      first = pinned(first + stride);
    }
  };

  void clear() { size_ = taken_ = 0; }

  /// 16 rows of `bytes` each.
  void add(const void* first, int64_t stride_bytes, int64_t bytes) {
    const bool is_contiguous = stride_bytes == bytes;
    const int64_t stride = is_contiguous ? kLine : stride_bytes;
    for (int64_t at = 0; at < bytes && size_ < kCapacity; at += kLine) {
      const char* start = static_cast<const char*>(first) + (is_contiguous ? at * kSide : at);
      for (int64_t line = 0; line < kSide; line += kRunLines)
        runs_[size_++] = {start + line * stride, stride};
    }
  }

  /// With nothing left, it names a line that is near already.
  BW_HOST_DEVICE Run next_run() {
    return taken_ == size_ ? Run{reinterpret_cast<const char*>(this), 0} : runs_[taken_++];
  }

  /// 16 lines.
  BW_HOST_DEVICE void fetch_some() {
    if (taken_ == size_) return;
    Run run = runs_[taken_];
    taken_ += kSide / kRunLines;
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) run.fetch_line();
  }

 private:
  static constexpr int64_t kLine = 64;
  static constexpr int kCapacity = 256 * kSide / kRunLines;

  Run runs_[kCapacity];
  int size_ = 0;
  int taken_ = 0;
};

enum class Product : std::uint8_t {
  /// out = scale a b, with `a` by lines.
  kScores,
  /// out = factors * out + a^T b, with `a` packed as kKeysSummed.
  kOverKeys,
  /// out += a b, with `a` by lines.
  kOverQueries,
};

template <class Format>
struct Strip {
  /// `depth` cells: those of one row or, over keys, cell `a_cell` of that many rows.
  const CellRow* a;
  /// [depth, cols] cells, by steps.
  const typename Format::Word* b;
  /// [cols] cells.
  typename Format::Real* out;
  int64_t depth;
  int64_t cols;
  typename Format::Real scale = 1;
  /// One for each column, or null.
  const typename Format::Real* factors = nullptr;
  int64_t a_cell = 0;
};

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
