// The products of attention. Words of the left factor are broadcast, and the right one is read in vectors.
#pragma once

#include "cpu/simd/attention_strip.h"

namespace brickwork::cpu::BRICKWORK_TIER::attending {

/// Keeps the factors alive. Otherwise GCC writes sums over them, and then copies and spills.
template <class Format, int kVectors, class Factor, class Sum>
BW_HOST_DEVICE void accumulate(const char* word, const Factor (&right)[kVectors], Sum (&sums)[kVectors]) {
  const Factor left = splat(load_bytes<typename Format::Word>(word));
#pragma GCC unroll 2
  for (int v = 0; v < kVectors; ++v) {
    Sum sum = Format::multiply_add(left, right[v], sums[v]);
#if defined(__x86_64__)
    if constexpr (kVectors == 1) asm volatile("" : "+v"(sum) : "v"(right[v]));
    if constexpr (kVectors == 2) asm volatile("" : "+v"(sum) : "v"(left), "v"(right[v]));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(sum) : "w"(left), "w"(right[v]));
#endif
    sums[v] = sum;
  }
}

/// Adds kRows rows of the product of two cells, or of one and two neighbours.
template <class Format, bool kByLines, int kRows, int kVectors>
BW_HOST_DEVICE void add_cell_product(const char* a, int64_t line_stride, const typename Format::Word* b,
                                     Simd<typename Format::Real> (&sums)[kRows][kVectors],
                                     Upcoming& upcoming) {
  using Word = typename Format::Word;
  constexpr int64_t kGap = kLanesOf<Word> == kSide ? kCellWords<Format> : kLanesOf<Word>;
  // Each line needs a general register.
  constexpr int kAtOnce = kByLines ? lesser(kRows, 8) : kRows;
  // A burst of misses would hold up the loads behind it.
  constexpr bool kSpreads = kVectorBytes < 64;
  if (!kSpreads) upcoming.fetch_some();
  Upcoming::Run run = kSpreads ? upcoming.next_run() : Upcoming::Run{};
#pragma GCC unroll 2
  for (int first = 0; first < kRows; first += kAtOnce) {
    const char* lines[kAtOnce];
#pragma GCC unroll 8
    for (int row = 0; row < kAtOnce && kByLines; ++row, a += line_stride) lines[row] = a = pinned(a);
#pragma GCC unroll 16
    for (int64_t step = 0; step < Format::kSteps; ++step) {
      Simd<Word> right[kVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) right[v] = load_bytes<Simd<Word>>(b + step * kSide + v * kGap);
      if (kSpreads && step % (kSide / Upcoming::kRunLines) == 0) run.fetch_line();
      if (kSpreads) asm volatile("" ::: "memory");
#pragma GCC unroll 16
      for (int row = 0; row < kAtOnce; ++row) {
        accumulate<Format>(kByLines ? lines[row] + step * sizeof(Word) : a + row * sizeof(Word), right,
                           sums[first + row]);
      }
      if (!kByLines) a = pinned(a + line_stride);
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
  const auto* b = strip.b + (col >> 4) * kCellWords<Format> + (col & 15);
  Real* out = pinned(strip.out + (col >> 4) * kCell + first_row * kSide + (col & 15));

  // Starting from 0 keeps the chains short, as rounding grows with their length.
  Simd<Real> sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Simd<Real>{};
  for (int64_t cell = 0; cell < strip.depth; ++cell) {
    const CellRow& a = strip.a[kByLines ? 0 : cell];
    const int64_t offset = kByLines ? cell * a.cell_stride + first_row * a.line_stride
                                    : strip.a_cell * a.cell_stride + first_row * int64_t{sizeof(*b)};
    add_cell_product<Format, kByLines>(a.first + offset, a.line_stride, pinned(b), sums, upcoming);
    b += strip.cols * kCellWords<Format>;
  }
  const Real scale = strip.scale;
#pragma GCC unroll 2
  for (int64_t v = 0; v < kVectors; ++v) {
    const bool has_factors = kProduct == Product::kOverKeys && strip.factors != nullptr;
    const Simd<Real> factor = has_factors ? load(strip.factors + col + v * kLanesOf<Real>) : splat<Real>(1);
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      Real* const to = out + row * kSide + v * kGap;
      store(to, kProduct == Product::kScores ? sums[row][v] * scale : load(to) * factor + sums[row][v]);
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

constexpr Packing kDiagonalPacking = Packing::kTransposed;

/// Adds the diagonal of the scores of a row of cells, packed as kDiagonalPacking, and the first of `cols`
/// columns of cells. The bits are those that `multiply` gives.
template <class Format>
void add_diagonal(const typename Format::Word* a, const typename Format::Word* b, int64_t depth, int64_t cols,
                  typename Format::Real* out) {
  using Real = typename Format::Real;
  using Factor = Simd<typename Format::Word>;
  constexpr int64_t kWords = kCellWords<Format>;
  for (int64_t lane = 0; lane < kSide; lane += kLanesOf<Real>) {
    Simd<Real> sum{};
    for (int64_t cell = 0; cell < depth; ++cell) {
      for (int64_t at = lane; at < kWords; at += kSide) {
        sum = Format::multiply_add(load_bytes<Factor>(a + cell * kWords + at),
                                   load_bytes<Factor>(b + cell * cols * kWords + at), sum);
      }
    }
    store(out + lane, load(out + lane) + sum);
  }
}

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
