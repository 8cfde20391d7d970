// The products of attention: a row of cells times a matrix of cells. Words of the first are broadcast, and
// the second is read in vectors.
#pragma once

#include "cpu/simd/attention_cells.h"

namespace brickwork::cpu::BRICKWORK_TIER::attending {

/// Memory that the next chunk will read. The products fetch it on the side, a little with each cell.
class Upcoming {
 public:
  void clear() { size_ = taken_ = 0; }

  /// 16 rows of `bytes` each.
  void add(const void* first, int64_t stride_bytes, int64_t bytes) {
    const bool is_contiguous = stride_bytes == bytes;
    for (int64_t at = 0; at < bytes && size_ < kCapacity; at += kLine) {
      runs_[size_++] = {static_cast<const char*>(first) + (is_contiguous ? at * kSide : at),
                        is_contiguous ? kLine : stride_bytes};
    }
  }

  BW_HOST_DEVICE void fetch_some() {
    if (taken_ == size_) return;
    const Run run = runs_[taken_++];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) __builtin_prefetch(run.first + i * run.stride, 0, 2);
  }

 private:
  struct Run {
    const char* first;
    int64_t stride;
  };
  static constexpr int64_t kLine = 64;
  static constexpr int kCapacity = 256;

  Run runs_[kCapacity];
  int size_ = 0;
  int taken_ = 0;
};

enum class Product : std::uint8_t {
  /// out = scale a b, with `a` by lines.
  kScores,
  /// out = factors * out + a^T b, with `a` by steps.
  kOverKeys,
  /// out += a b, with `a` by lines.
  kOverQueries,
};

template <class Format>
struct Strip {
  /// `depth` cells, `a_stride` cells apart.
  const typename Format::Word* a;
  int64_t a_stride;
  /// [depth, cols] cells, by steps.
  const typename Format::Word* b;
  /// [cols] cells.
  typename Format::Real* out;
  int64_t depth;
  int64_t cols;
  typename Format::Real scale = 1;
  /// One for each column, or null.
  const typename Format::Real* factors = nullptr;
};

/// Hides where a pointer came from. Otherwise GCC keeps an index register for every step of an unrolled loop.
template <class T>
BW_HOST_DEVICE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

/// Adds kRows rows of the product of two cells, or of one and two neighbours.
template <class Format, bool kByLines, int kRows, int kVectors>
BW_HOST_DEVICE void add_cell_product(const typename Format::Word* a, const typename Format::Word* b,
                                     Simd<typename Format::Real> (&sums)[kRows][kVectors]) {
  using Word = typename Format::Word;
  constexpr int64_t kGap = kLanesOf<Word> == kSide ? kCellWords<Format> : kLanesOf<Word>;
#pragma GCC unroll 16
  for (int64_t step = 0; step < Format::kSteps; ++step) {
    Simd<Word> right[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) right[v] = load_bytes<Simd<Word>>(b + step * kSide + v * kGap);
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      const Simd<Word> left = splat(a[kByLines ? row * Format::kSteps + step : step * kSide + row]);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        auto sum = Format::multiply_add(left, right[v], sums[row][v]);
        // Keeps the factors alive. Otherwise GCC writes sums over them, and then copies and spills.
#if defined(__x86_64__)
        if constexpr (kVectors == 1) asm volatile("" : "+v"(sum) : "v"(right[v]));
        if constexpr (kVectors == 2) asm volatile("" : "+v"(sum) : "v"(left), "v"(right[v]));
#elif defined(__aarch64__)
        asm volatile("" : "+w"(sum) : "w"(left), "w"(right[v]));
#endif
        sums[row][v] = sum;
      }
    }
  }
}

/// kRows rows from `first_row`, and kVectors vectors from column `col`.
template <class Format, Product kProduct, int kRows, int kVectors>
BW_HOST_DEVICE void multiply_patch(const Strip<Format>& strip, int64_t first_row, int64_t col,
                                   Upcoming& upcoming) {
  using Real = typename Format::Real;
  constexpr bool kByLines = kProduct != Product::kOverKeys;
  constexpr int64_t kGap = kLanesOf<Real> == kSide ? kCell : kLanesOf<Real>;
  const auto* a = strip.a + first_row * (kByLines ? Format::kSteps : 1);
  const auto* b = strip.b + (col >> 4) * kCellWords<Format> + (col & 15);
  Real* out = opaque(strip.out + (col >> 4) * kCell + first_row * kSide + (col & 15));

  Simd<Real> sums[kRows][kVectors];
#pragma GCC unroll 2
  for (int64_t v = 0; v < kVectors; ++v) {
    const bool has_factors = kProduct == Product::kOverKeys && strip.factors != nullptr;
    const Simd<Real> factor = has_factors ? load(strip.factors + col + v * kLanesOf<Real>) : splat<Real>(1);
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      sums[row][v] = kProduct == Product::kScores ? Simd<Real>{} : load(out + row * kSide + v * kGap);
      if (kProduct == Product::kOverKeys) sums[row][v] *= factor;
    }
  }
  for (int64_t left = strip.depth; left > 0; --left) {
    upcoming.fetch_some();
    add_cell_product<Format, kByLines>(opaque(a), opaque(b), sums);
    a += strip.a_stride * kCellWords<Format>;
    b += strip.cols * kCellWords<Format>;
  }
  const Real scale = strip.scale;
#pragma GCC unroll 16
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int64_t v = 0; v < kVectors; ++v) {
      store(out + row * kSide + v * kGap, kProduct == Product::kScores ? sums[row][v] * scale : sums[row][v]);
    }
  }
}

/// Takes as many rows at a time as the registers hold.
template <class Format, Product kProduct>
[[gnu::noinline]] void multiply(const Strip<Format>& strip, Upcoming& upcoming) {
  constexpr int64_t kLanes = kLanesOf<typename Format::Real>;
  constexpr int kRows = kVectorRegisters == 32 ? 8 : 5;
  constexpr int kSpareRows = kSide % kRows;
  const int64_t width = strip.cols * kSide;
  int64_t col = 0;
  for (; col + 2 * kLanes <= width; col += 2 * kLanes) {
    if constexpr (kSpareRows != 0)
      multiply_patch<Format, kProduct, kRows + kSpareRows, 2>(strip, 0, col, upcoming);
#pragma GCC unroll 1
    for (int64_t row = kSpareRows == 0 ? 0 : kRows + kSpareRows; row < kSide; row += kRows) {
      multiply_patch<Format, kProduct, kRows, 2>(strip, row, col, upcoming);
    }
  }
  if constexpr (kLanes == kSide) {
    if (col < width) multiply_patch<Format, kProduct, kSide, 1>(strip, 0, col, upcoming);
  }
}

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
