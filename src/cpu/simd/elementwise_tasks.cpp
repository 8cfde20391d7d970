// Arithmetic and conversions that treat each float element on its own.
#include "cpu/memory_tasks.h"
#include "cpu/simd/elements.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

/// Moves one vector of elements between memory and the type that they compute in.
template <class T>
struct Singles {
  using Element = T;
  using Value = Simd<RealOf<T>>;
  static constexpr int kCount = kLanesOf<RealOf<T>>;

  BW_HOST_DEVICE static Value read(const T* from) { return load(from); }
  BW_HOST_DEVICE static void write(T* to, Value value) { store(to, value); }

  BW_HOST_DEVICE static Value repeat(const T* from) {
    if constexpr (sizeof(T) == 2) {
      const HalfWords halves = HalfWords{} + static_cast<uint16_t>(*from);
      return load(reinterpret_cast<const T*>(&halves));
    } else {
      return splat(*from);
    }
  }
};

/// The same for twice as many bfloat16. Keeping even and odd ones apart needs no move between lanes.
struct BFloat16Pairs {
  using Element = BFloat16;
  static constexpr int kCount = 2 * kLanesOf<float>;

  struct Value {
    Floats even;
    Floats odd;

    BW_HOST_DEVICE Value operator+(const Value& y) const { return {even + y.even, odd + y.odd}; }
    BW_HOST_DEVICE Value operator-(const Value& y) const { return {even - y.even, odd - y.odd}; }
    BW_HOST_DEVICE Value operator*(const Value& y) const { return {even * y.even, odd * y.odd}; }
    BW_HOST_DEVICE Value operator/(const Value& y) const { return {even / y.even, odd / y.odd}; }
  };

  BW_HOST_DEVICE static Value read(const BFloat16* from) {
    const auto pairs = load_bytes<Words>(from);
    return {bits_as<Floats>(pairs << 16), bits_as<Floats>(pairs & 0xFFFF0000U)};
  }

  BW_HOST_DEVICE static Value repeat(const BFloat16* from) {
    const auto all = bits_as<Floats>(splat(static_cast<uint32_t>(*from) << 16));
    return {all, all};
  }

  /// A NaN computed from bfloat16 has no low bits, so rounding leaves it a NaN.
  BW_HOST_DEVICE static void write(BFloat16* to, const Value& value) {
    store_bytes(to, rounded(value.even) >> 16 | (rounded(value.odd) & 0xFFFF0000U));
  }

  BW_HOST_DEVICE static Words rounded(Floats value) {
    const auto bits = bits_as<Words>(value);
    return bits + 0x7FFFU + ((bits >> 16) & 1U);
  }
};

template <class T>
using Widest = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Pairs, Singles<T>>;

template <Arithmetic kArithmetic, class V>
BW_HOST_DEVICE V apply(const V& x, const V& y) {
  if constexpr (kArithmetic == Arithmetic::kAdd) return x + y;
  if constexpr (kArithmetic == Arithmetic::kSubtract) return x - y;
  if constexpr (kArithmetic == Arithmetic::kMultiply) return x * y;
  return x / y;
}

/// One row of a tile. Reading it prefetches the same row of another tile.
template <class Format, bool kRepeats>
class RowReader {
 public:
  BW_HOST_DEVICE RowReader(const TileSource& source, const void* upcoming, int64_t row)
      : row_(static_cast<const T*>(source.data) + row * source.row_stride),
        upcoming_(static_cast<const T*>(upcoming) + row * source.row_stride) {
    if constexpr (kRepeats) repeated_ = Format::repeat(row_);
  }

  BW_HOST_DEVICE typename Format::Value read(int col) const {
    if constexpr (kRepeats) return repeated_;
    __builtin_prefetch(upcoming_ + col, 0, 2);
    return Format::read(row_ + col);
  }

 private:
  using T = typename Format::Element;

  typename Format::Value repeated_{};
  const T* row_;
  const T* upcoming_;
};

template <class Format, Arithmetic kArithmetic, bool kXRepeats, bool kYRepeats>
BW_HOST_DEVICE void combine_rows(CombineTile tile, int side, int64_t out_stride, CombineTile upcoming) {
  using T = typename Format::Element;
  for (int64_t row = 0; row < side; ++row) {
    const RowReader<Format, kXRepeats> x(tile.x, upcoming.x.data, row);
    const RowReader<Format, kYRepeats> y(tile.y, upcoming.y.data, row);
    T* out = static_cast<T*>(tile.out) + row * out_stride;
    for (int col = 0; col < side; col += Format::kCount)
      Format::write(out + col, apply<kArithmetic>(x.read(col), y.read(col)));
  }
}

template <class Format, Arithmetic kArithmetic>
void combine_tile(const CombineTile& tile, int side, int64_t out_stride, const CombineTile& upcoming) {
  const bool x_repeats = tile.x.col_stride == 0;
  const bool y_repeats = tile.y.col_stride == 0;
  if (x_repeats && y_repeats) combine_rows<Format, kArithmetic, true, true>(tile, side, out_stride, upcoming);
  if (x_repeats && !y_repeats)
    combine_rows<Format, kArithmetic, true, false>(tile, side, out_stride, upcoming);
  if (!x_repeats && y_repeats)
    combine_rows<Format, kArithmetic, false, true>(tile, side, out_stride, upcoming);
  if (!x_repeats && !y_repeats)
    combine_rows<Format, kArithmetic, false, false>(tile, side, out_stride, upcoming);
}

template <class Format>
CombineKernel combine_kernel_of(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kAdd) return &combine_tile<Format, Arithmetic::kAdd>;
  if (arithmetic == Arithmetic::kSubtract) return &combine_tile<Format, Arithmetic::kSubtract>;
  if (arithmetic == Arithmetic::kMultiply) return &combine_tile<Format, Arithmetic::kMultiply>;
  return &combine_tile<Format, Arithmetic::kDivide>;
}

template <class T>
void sum_blocks(const std::byte* const* blocks, int64_t count, int64_t elements, T* out) {
  using Format = Widest<T>;
  constexpr int kVectors = 4;
  for (int64_t first = 0; first < elements; first += kVectors * Format::kCount) {
    const auto term = [&](int64_t block, int vector) __attribute__((always_inline)) {
      return Format::read(reinterpret_cast<const T*>(blocks[block]) + first + vector * Format::kCount);
    };
    typename Format::Value sums[kVectors];
    for (int i = 0; i < kVectors; ++i) sums[i] = term(0, i);
    for (int64_t block = 1; block < count; ++block) {
      for (int i = 0; i < kVectors; ++i) sums[i] = sums[i] + term(block, i);
    }
    for (int i = 0; i < kVectors; ++i) Format::write(out + first + i * Format::kCount, sums[i]);
  }
}

template <class From, class To>
void convert(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for (int64_t col = 0; col < cols; col += kLanesOf<float>) store(to + col, load(from + col));
  }
}

}  // namespace
}  // namespace brickwork::cpu::BRICKWORK_TIER

namespace brickwork::cpu {

template <>
CombineKernel combine_kernel<BRICKWORK_TIER::kTier>(DType dtype, Arithmetic arithmetic, int side) {
  using namespace BRICKWORK_TIER;
  CombineKernel kernel = nullptr;
  with_float_type(dtype, [&]<class T>() {
    kernel = side >= Widest<T>::kCount ? combine_kernel_of<Widest<T>>(arithmetic)
                                       : combine_kernel_of<Singles<T>>(arithmetic);
  });
  return kernel;
}

template <>
void sum_blocks_task<BRICKWORK_TIER::kTier>(DType dtype, const std::byte* const* blocks, int64_t count,
                                            int64_t bytes, std::byte* out) {
  BRICKWORK_TIER::with_float_type(dtype, [&]<class T>() {
    BRICKWORK_TIER::sum_blocks(blocks, count, bytes / sizeof(T), reinterpret_cast<T*>(out));
  });
}

template <>
void widen_task<BRICKWORK_TIER::kTier>(DType dtype, const void* from, int64_t from_stride, float* to,
                                       int64_t rows, int64_t cols) {
  using namespace BRICKWORK_TIER;
  if (dtype == DType::kFloat16) convert(static_cast<const Float16*>(from), from_stride, to, cols, rows, cols);
  if (dtype == DType::kBFloat16)
    convert(static_cast<const BFloat16*>(from), from_stride, to, cols, rows, cols);
}

template <>
void narrow_task<BRICKWORK_TIER::kTier>(DType dtype, const float* from, void* to, int64_t to_stride,
                                        int64_t rows, int64_t cols) {
  using namespace BRICKWORK_TIER;
  if (dtype == DType::kFloat16) convert(from, cols, static_cast<Float16*>(to), to_stride, rows, cols);
  if (dtype == DType::kBFloat16) convert(from, cols, static_cast<BFloat16*>(to), to_stride, rows, cols);
}

}  // namespace brickwork::cpu
