// The inner loop: sums a chain of cell products in registers. Words of `a` are broadcast, and `b` is read in
// vectors.
#pragma once

#include "cpu/simd/cell_formats.h"

namespace brickwork::cpu::BRICKWORK_TIER {

/// One cell product: where its factors lie, in words from the start of a line of cells.
struct Link {
  int32_t a;
  int32_t b;
};

/// The work for 16 rows and one or two vectors of columns.
template <class Format>
struct Chain {
  const Link* links;
  int length;
  const typename Format::Word* a;
  const typename Format::Word* b;
  /// The first cell of `b` that the next chain will read.
  const typename Format::Word* next_b;
  typename Format::Real* sums;
  /// From the first vector to the second, in `b` and in `sums`.
  int64_t b_gap;
  int64_t sums_gap;
  /// Continue from `sums`, not from zero.
  bool resume;
};

template <class Format, bool kLineByLine, int kVectors, int kFirstRow, int kRows>
BW_HOST_DEVICE void multiply_rows(const Chain<Format>& chain) {
  using Word = typename Format::Word;
  using Sums = Simd<typename Format::Real>;
  constexpr int64_t kRowPitch = kLineByLine ? Format::kSteps : 1;
  constexpr int64_t kStepPitch = kLineByLine ? 1 : kCellSide;
  auto* const memory = chain.sums + int64_t{kFirstRow} * kCellSide;
  const int64_t sums_gap = chain.sums_gap;

  Sums sums[kRows * kVectors];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i) {
    sums[i] = chain.resume ? load(memory + i / kVectors * kCellSide + i % kVectors * sums_gap) : Sums{};
  }
  for (int link = 0; link < chain.length; ++link) {
    const Word* a = chain.a + chain.links[link].a + kFirstRow * kRowPitch;
    const Word* b = chain.b + chain.links[link].b;
    const Word* ahead = link + 1 < chain.length ? chain.b + chain.links[link + 1].b : chain.next_b;
#pragma GCC unroll 16
    for (int64_t step = 0; step < Format::kSteps; ++step) {
      Simd<Word> columns[kVectors];
#pragma GCC unroll 2
      for (int64_t v = 0; v < kVectors; ++v) {
        columns[v] = load_bytes<Simd<Word>>(b + step * kCellSide + v * chain.b_gap);
        if (kFirstRow == 0 && (v == 0 || kVectorBytes == 64))
          __builtin_prefetch(ahead + step * kCellSide + v * chain.b_gap);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kRows * kVectors; ++i) {
        sums[i] = Format::multiply_add(splat(a[i / kVectors * kRowPitch + step * kStepPitch]),
                                       columns[i % kVectors], sums[i]);
      }
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i) {
    store(memory + i / kVectors * kCellSide + i % kVectors * sums_gap, sums[i]);
  }
}

/// Takes as many rows at a time as the registers hold.
template <class Format, bool kLineByLine, int kVectors>
[[gnu::noinline]] void multiply_chain(const Chain<Format>& chain) {
  if constexpr (kVectorRegisters == 32 && kVectors == 1) {
    multiply_rows<Format, kLineByLine, kVectors, 0, 16>(chain);
  } else if constexpr (kVectorRegisters == 32 || kVectors == 1) {
    multiply_rows<Format, kLineByLine, kVectors, 0, 8>(chain);
    multiply_rows<Format, kLineByLine, kVectors, 8, 8>(chain);
  } else {
    multiply_rows<Format, kLineByLine, kVectors, 0, 6>(chain);
    multiply_rows<Format, kLineByLine, kVectors, 6, 5>(chain);
    multiply_rows<Format, kLineByLine, kVectors, 11, 5>(chain);
  }
}

}  // namespace brickwork::cpu::BRICKWORK_TIER
