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

/// Memory that the microkernel prefetches on the side, so that packing and storing need not wait for it.
class Lookahead {
 public:
  /// What one cell product has time for.
  static constexpr int kRuns = 8;
  struct Hint {
    const char* first;
    int64_t stride;
  };

  void add(const void* first, int64_t stride_bytes) {
    if (size_ < kCapacity) hints_[size_++] = {static_cast<const char*>(first), stride_bytes};
  }
  BW_HOST_DEVICE Hint take_or(const void* idle) {
    return taken_ < size_ ? hints_[taken_++] : Hint{static_cast<const char*>(idle), 0};
  }

 private:
  static constexpr int kCapacity = 512;
  Hint hints_[kCapacity];
  int size_ = 0;
  int taken_ = 0;
};

/// The work for 16 rows and one or two vectors of columns.
template <class Format>
struct Chain {
  const Link* links;
  /// At least 1.
  int length;
  const typename Format::Word* a;
  const typename Format::Word* b;
  /// The line of `b` that the next chain will read.
  const typename Format::Word* next_b;
  typename Format::Real* sums;
  /// From the first vector to the second, in `b` and in `sums`.
  int64_t b_gap;
  int64_t sums_gap;
  /// Continue from `sums`, not from zero.
  bool resume;
  Lookahead* lookahead;
};

/// Hides where a pointer came from. Otherwise GCC keeps an index register for every step of an unrolled loop.
template <class T>
BW_HOST_DEVICE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

/// Keeps the factors alive past a multiply-add. Otherwise GCC writes sums over them, and then copies and
/// spills.
template <class Format, class Factor, class Sums>
BW_HOST_DEVICE Sums multiply_add_in_place(Factor a, Factor b, Sums sums) {
  sums = Format::multiply_add(a, b, sums);
#if defined(__x86_64__)
  asm volatile("" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sums) : "w"(a), "w"(b));
#endif
  return sums;
}

/// Adds kRows rows of one cell product to `sums`, and calls `prefetch(step)` along the way.
template <class Format, bool kLineByLine, int kVectors, int kRows, class Prefetch>
BW_HOST_DEVICE void multiply_cells(const typename Format::Word* a, const typename Format::Word* b,
                                   int64_t b_gap, Simd<typename Format::Real>* sums,
                                   const Prefetch& prefetch) {
  using Word = typename Format::Word;
  const Word* const columns[] = {pinned(b), pinned(b + b_gap)};
  a = pinned(a);
#pragma GCC unroll 16
  for (int64_t step = 0; step < Format::kSteps; ++step) {
    Simd<Word> right[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) right[v] = load_bytes<Simd<Word>>(columns[v] + step * kCellSide);
    prefetch(step);
    // Keeps the prefetches from being scheduled in one burst.
    asm volatile("" ::: "memory");
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      const Simd<Word> left = splat(a[kLineByLine ? row * Format::kSteps + step : step * kCellSide + row]);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        sums[row * kVectors + v] = multiply_add_in_place<Format>(left, right[v], sums[row * kVectors + v]);
      }
    }
  }
}

/// The first rows of a chain bring `b` into L1, and the last have time for the lookahead.
template <class Format, bool kLineByLine, int kVectors, int kFirstRow, int kRows>
BW_HOST_DEVICE void multiply_rows(const Chain<Format>& chain) {
  using Word = typename Format::Word;
  using Sums = Simd<typename Format::Real>;
  constexpr bool kIsLast = kFirstRow + kRows == kCellSide;
  constexpr bool kTwoCells = kVectors * kLanesOf<Word> > kCellSide || sizeof(Word) * kCellSide > 64;
  constexpr int kStepsPerRun = Format::kSteps / Lookahead::kRuns;
  auto* const memory = chain.sums + int64_t{kFirstRow} * kCellSide;
  const Word* const a = chain.a + (kLineByLine ? kFirstRow * Format::kSteps : kFirstRow);

  Sums sums[kRows * kVectors];
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    sums[i] = chain.resume ? load(memory + i / kVectors * kCellSide + i % kVectors * chain.sums_gap) : Sums{};
  }
  int link = 0;
  do {
    const Word* ahead =
        pinned(link + 1 < chain.length ? chain.b + chain.links[link + 1].b : chain.next_b + chain.links[0].b);
    const Word* second = pinned(ahead + chain.b_gap);
    Lookahead::Hint hint = kIsLast ? chain.lookahead->take_or(a) : Lookahead::Hint{};
    const auto prefetch = [&](int64_t step) __attribute__((always_inline)) {
      if (kFirstRow == 0) __builtin_prefetch(ahead + step * kCellSide);
      if (kFirstRow == 0 && kTwoCells) __builtin_prefetch(second + step * kCellSide);
      if (kIsLast && step % kStepsPerRun == 0) {
        __builtin_prefetch(hint.first, 0, 2);
        hint.first = pinned(hint.first + hint.stride);
      }
    };
    const Link cells = chain.links[link];
    multiply_cells<Format, kLineByLine, kVectors, kRows>(a + cells.a, chain.b + cells.b, chain.b_gap, sums,
                                                         prefetch);
  } while (++link < chain.length);
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    store(memory + i / kVectors * kCellSide + i % kVectors * chain.sums_gap, sums[i]);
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
