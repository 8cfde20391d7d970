// The cells that attention multiplies, and the way between them and rows of tokens.
//
// A cell of 16 x 16 elements is packed in words, each of which holds the neighbours along the summed axis
// that one multiply-add takes. "By lines" that axis runs along the rows of the source, and "by steps" down
// its columns. Where a word is one element, the two are the same.
#pragma once

#include "cpu/attention_plan.h"
#include "cpu/simd/cell_formats.h"

#ifdef __AMX_BF16__
#include "cpu/amx/factor_tile.h"
#endif

namespace brickwork::cpu::BRICKWORK_TIER::attending {

constexpr int64_t kSide = AttentionPlan::kSide;
constexpr int64_t kCell = AttentionPlan::kCell;
constexpr int64_t kChunk = AttentionPlan::kChunk;
constexpr int kMaxRows = QueryTile::kMaxRows;

BW_HOST_DEVICE int64_t bytes_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

/// Calls `put(i, j, vector)` with the vectors of the transposed cell. `get(i, j)` reads those of the cell.
template <class Real, class Get, class Put>
BW_HOST_DEVICE void transpose_cell(const Get& get, const Put& put) {
  constexpr int kLanes = kLanesOf<Real>;
#pragma GCC unroll 1
  for (int64_t square = 0; square < kCell / kLanes / kLanes; ++square) {
    const int64_t i = square / (kSide / kLanes) * kLanes;
    const int64_t j = square % (kSide / kLanes) * kLanes;
    Simd<Real> rows[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = get(i + lane, j);
    transpose(rows);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) put(j + lane, i, rows[lane]);
  }
}

template <class Real>
[[gnu::noinline]] void transpose_cell(const Real* from, Real* to) {
  transpose_cell<Real>([=](int64_t i, int64_t j) { return load(from + i * kSide + j); },
                       [=](int64_t i, int64_t j, Simd<Real> value) { store(to + i * kSide + j, value); });
}

/// A word is one element, widened to the type of the sums.
template <class Wide>
struct Singles {
  using Real = Wide;
  using Word = Wide;
  static constexpr bool kPairs = false;
  static constexpr int64_t kSteps = kSide;

  template <class Run>
  BW_HOST_DEVICE static void with_element(DType dtype, const Run& run) {
    if constexpr (std::is_same_v<Real, float>) {
      if (dtype == DType::kFloat16) return run.template operator()<Float16>();
      if (dtype == DType::kBFloat16) return run.template operator()<BFloat16>();
    }
    return run.template operator()<Real>();
  }

  BW_HOST_DEVICE static Simd<Real> multiply_add(Simd<Word> a, Simd<Word> b, Simd<Real> sum) {
    return sum + a * b;
  }

  template <class T>
  BW_HOST_DEVICE static void pack_lines(const T* from, int64_t stride, Word* cell) {
    convert_cell(StridedReader<T>{from, stride}, cell, kSide);
  }
  template <class T>
  BW_HOST_DEVICE static void pack_steps(const T* from, int64_t stride, Word* cell) {
    pack_lines(from, stride, cell);
  }
  /// The transposed source, by steps.
  template <class T>
  BW_HOST_DEVICE static void pack_transposed(const T* from, int64_t stride, Word* cell) {
    transpose_cell<Real>([=](int64_t i, int64_t j) { return load(from + i * stride + j); },
                         [=](int64_t i, int64_t j, Simd<Real> value) { store(cell + i * kSide + j, value); });
  }

  /// Stores the vectors of two rows, an even one and the next, that start at element `at` of some cells.
  BW_HOST_DEVICE static void put_lines(Word* cells, int64_t at, Simd<Real> even, Simd<Real> odd) {
    store(cells + at, even);
    store(cells + at + kSide, odd);
  }
  BW_HOST_DEVICE static void put_steps(Word* cells, int64_t at, Simd<Real> even, Simd<Real> odd) {
    put_lines(cells, at, even, odd);
  }
};

#ifdef __AVX512BF16__

/// A word is two bfloat16, as the dot-product instruction takes them.
struct Pairs {
  using Real = float;
  using Word = uint32_t;
  static constexpr bool kPairs = true;
  static constexpr int64_t kSteps = kSide / 2;
  using TwoLines = Vector<uint16_t, 2 * kSide>;

  template <class Run>
  BW_HOST_DEVICE static void with_element(DType /*dtype*/, const Run& run) {
    run.template operator()<BFloat16>();
  }

  BW_HOST_DEVICE static Floats multiply_add(Words a, Words b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(b), bits_as<__m512bh>(a));
  }

  BW_HOST_DEVICE static TwoLines rounded(Floats even, Floats odd) {
    return bits_as<TwoLines>(_mm512_cvtne2ps_pbh(odd, even));
  }
  BW_HOST_DEVICE static TwoLines interleaved(TwoLines lines) {
    return __builtin_shufflevector(lines, lines, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8,
                                   24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  }

  BW_HOST_DEVICE static void pack_lines(const BFloat16* from, int64_t stride, Word* cell) {
    CellFormat<BFloat16>::pack_lines({from, stride}, cell);
  }
  BW_HOST_DEVICE static void pack_steps(const BFloat16* from, int64_t stride, Word* cell) {
    CellFormat<BFloat16>::pack_steps({from, stride}, cell);
  }
  BW_HOST_DEVICE static void pack_transposed(const BFloat16* from, int64_t stride, Word* cell) {
    CellFormat<BFloat16>::pack_lines_as_steps({from, stride}, cell);
  }

  BW_HOST_DEVICE static void put_lines(Word* cells, int64_t at, Floats even, Floats odd) {
    store_bytes(cells + (at >> 1), rounded(even, odd));
  }
  BW_HOST_DEVICE static void put_steps(Word* cells, int64_t at, Floats even, Floats odd) {
    store_bytes(cells + (at >> 1), interleaved(rounded(even, odd)));
  }
};

#endif

template <class Format>
constexpr int64_t kCellWords = Format::kSteps * kSide;

/// Calls `run.template operator()<Format>()`.
template <class Run>
void with_format([[maybe_unused]] DType dtype, const Run& run) {
#ifdef __AMX_BF16__
  const TileScope tiles(1);
  run.template operator()<Pairs>();
#else
#ifdef __AVX512BF16__
  if (dtype == DType::kBFloat16) return run.template operator()<Pairs>();
#endif
  if (dtype == DType::kFloat64) return run.template operator()<Singles<double> >();
  return run.template operator()<Singles<float> >();
#endif
}

/// Hands out a task's scratch.
class CellArena {
 public:
  explicit CellArena(std::byte* scratch) : next_(scratch) {}

  template <class T>
  T* take(int64_t cells, int64_t cell_size = kCell) {
    auto* taken = reinterpret_cast<T*>(next_);
    next_ += cells * cell_size * static_cast<int64_t>(sizeof(T));
    return taken;
  }

 private:
  std::byte* next_;
};

/// 16 rows of tokens: either listed, or the first `count` at a stride. The others, and null ones, are absent.
struct TokenRows {
  DType dtype;
  int64_t width;
  void* const* listed = nullptr;
  void* first = nullptr;
  int64_t stride = 0;
  int64_t count = 0;

  bool is_whole() const { return count >= kSide && width % kSide == 0; }

  template <class T>
  BW_HOST_DEVICE T* row(int64_t i) const {
    if (listed != nullptr) return static_cast<T*>(listed[i]);
    return i < count ? static_cast<T*>(first) + i * stride : nullptr;
  }
};

/// Copies up to 16 elements.
template <class T>
BW_HOST_DEVICE void copy_run(T* to, const T* from, int64_t count) {
  if (count >= kSide) {
    __builtin_memcpy(to, from, kSide * sizeof(T));
  } else {
    __builtin_memcpy(to, from, count * sizeof(T));
  }
}

enum class Packing : std::uint8_t { kLines, kSteps, kTransposed, kTransposedLines };

/// For a left factor that is summed down the columns of its source. A tile needs it by lines.
#ifdef __AMX_BF16__
constexpr Packing kKeysSummed = Packing::kTransposedLines;
#else
constexpr Packing kKeysSummed = Packing::kSteps;
#endif

/// Writes the cells `cell_stride` cells apart. Absent rows and the columns past the width become 0.
template <class Format, Packing kPacking>
[[gnu::noinline]] void pack_rows(const TokenRows& rows, typename Format::Word* cells,
                                 int64_t cell_stride = 1) {
  Format::with_element(rows.dtype, [&]<class T>() {
    for (int64_t col = 0; col < rows.width; col += kSide, cells += cell_stride * kCellWords<Format>) {
      alignas(64) T gathered[kCell];
      const bool is_whole = rows.count >= kSide && col + kSide <= rows.width;
      for (int64_t i = 0; i < kSide && !is_whole; ++i) {
        __builtin_memset(gathered + i * kSide, 0, kSide * sizeof(T));
        if (const T* row = rows.row<T>(i)) copy_run(gathered + i * kSide, row + col, rows.width - col);
      }
      const T* from = is_whole ? static_cast<const T*>(rows.first) + col : gathered;
      const int64_t stride = is_whole ? rows.stride : kSide;
      if constexpr (kPacking == Packing::kLines) Format::pack_lines(from, stride, cells);
      if constexpr (kPacking == Packing::kSteps) Format::pack_steps(from, stride, cells);
      if constexpr (kPacking == Packing::kTransposed) Format::pack_transposed(from, stride, cells);
#ifdef __AMX_BF16__
      if constexpr (kPacking == Packing::kTransposedLines) {
        FactorTile<1> tile;
        tile.read_steps(from, stride);
        tile.steps_to_lines();
        tile.write(cells);
      }
#endif
    }
  });
}

/// A row of cells as the products read it, packed or in place. The strides count bytes.
struct CellRow {
  const char* first;
  int64_t line_stride;
  int64_t cell_stride;
};

template <class Format, Packing kPacking>
BW_HOST_DEVICE CellRow packed_cells(const typename Format::Word* cells) {
  constexpr auto kBytes = static_cast<int64_t>(sizeof(*cells));
  return {reinterpret_cast<const char*>(cells),
          (kPacking == Packing::kSteps ? kSide : Format::kSteps) * kBytes, kCellWords<Format> * kBytes};
}

/// Packs the rows into `spare`, unless they can be read where they are.
template <class Format, Packing kPacking>
BW_HOST_DEVICE CellRow cells_of(const TokenRows& rows, typename Format::Word* spare) {
  // At a multiple of this, 16 rows compete for too few sets of L1.
  constexpr int64_t kAliasingBytes = 1024;
  const int64_t bytes = bytes_of(rows.dtype);
  const bool has_words = Format::kPairs ? kPacking == Packing::kLines : bytes == sizeof(*spare);
  if (has_words && rows.is_whole() && rows.stride * bytes % kAliasingBytes != 0) {
    return {static_cast<const char*>(rows.first), rows.stride * bytes, kSide * bytes};
  }
  pack_rows<Format, kPacking>(rows, spare);
  return packed_cells<Format, kPacking>(spare);
}

/// Rounds cells of sums, `cell_stride` cells apart, into the rows that are present. Each row is multiplied by
/// its factor, and becomes 0 if that is, whatever it held.
template <class Real>
[[gnu::noinline]] void unpack_rows(const Real* cells, int64_t cell_stride, bool transposed,
                                   const Real* factors, const TokenRows& rows) {
  Singles<Real>::with_element(rows.dtype, [&]<class T>() {
    for (int64_t col = 0; col < rows.width; col += kSide, cells += cell_stride * kCell) {
      alignas(64) Real turned[kCell];
      if (transposed) transpose_cell(cells, turned);
      const Real* from = transposed ? turned : cells;
      for (int64_t i = 0; i < kSide; ++i) {
        T* row = rows.row<T>(i);
        if (row == nullptr) continue;
        T partial[kSide];
        T* to = col + kSide <= rows.width ? row + col : partial;
        for (int64_t j = 0; j < kSide; j += kLanesOf<Real>) {
          store(to + j, factors[i] == 0 ? Simd<Real>{} : load(from + i * kSide + j) * factors[i]);
        }
        if (to == partial) copy_run(row + col, partial, rows.width - col);
      }
    }
  });
}

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
