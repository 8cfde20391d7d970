// Arithmetic and conversions that treat each float element on its own.
#include "cpu/memory_tasks.h"
#include "cpu/simd/elements.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

template <class T>
BW_HOST_DEVICE Simd<RealOf<T>> load_repeated(const T* from) {
  if constexpr (sizeof(T) == 2) {
    const HalfWords halves = HalfWords{} + static_cast<uint16_t>(*from);
    return load(reinterpret_cast<const T*>(&halves));
  } else {
    return splat(*from);
  }
}

template <Arithmetic kArithmetic, class V>
BW_HOST_DEVICE V apply(V x, V y) {
  if constexpr (kArithmetic == Arithmetic::kAdd) return x + y;
  if constexpr (kArithmetic == Arithmetic::kSubtract) return x - y;
  if constexpr (kArithmetic == Arithmetic::kMultiply) return x * y;
  return x / y;
}

/// Walks down the rows of a tile, and prefetches those of another.
template <class T>
struct RowReader {
  const T* row;
  const T* upcoming;
  int64_t stride;
  bool repeats;

  BW_HOST_DEVICE RowReader(const TileSource& source, const TileSource& next)
      : row(static_cast<const T*>(source.data)),
        upcoming(static_cast<const T*>(next.data)),
        stride(source.row_stride),
        repeats(source.col_stride == 0) {}

  BW_HOST_DEVICE Simd<RealOf<T>> read(int col) const {
    if (repeats) return load_repeated(row);
    __builtin_prefetch(upcoming + col, 0, 2);
    return load(row + col);
  }

  BW_HOST_DEVICE void next_row() {
    row += stride;
    upcoming += stride;
  }
};

template <class T, Arithmetic kArithmetic>
void combine_tile(const CombineTile& tile, int side, int64_t out_stride, const CombineTile& upcoming) {
  RowReader<T> x(tile.x, upcoming.x);
  RowReader<T> y(tile.y, upcoming.y);
  T* out = static_cast<T*>(tile.out);
  for (int row = 0; row < side; ++row, out += out_stride, x.next_row(), y.next_row()) {
    for (int col = 0; col < side; col += kLanesOf<RealOf<T>>)
      store(out + col, apply<kArithmetic>(x.read(col), y.read(col)));
  }
}

template <class T>
void sum_blocks(const std::byte* const* blocks, int64_t count, int64_t elements, T* out) {
  constexpr int kLanes = kLanesOf<RealOf<T>>;
  constexpr int kVectors = 8;
  for (int64_t first = 0; first < elements; first += kVectors * kLanes) {
    const auto term = [&](int64_t block, int vector) __attribute__((always_inline)) {
      return load(reinterpret_cast<const T*>(blocks[block]) + first + vector * kLanes);
    };
    Simd<RealOf<T>> sums[kVectors];
    for (int i = 0; i < kVectors; ++i) sums[i] = term(0, i);
    for (int64_t block = 1; block < count; ++block) {
      for (int i = 0; i < kVectors; ++i) sums[i] += term(block, i);
    }
    for (int i = 0; i < kVectors; ++i) store(out + first + i * kLanes, sums[i]);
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
CombineKernel combine_kernel<BRICKWORK_TIER::kTier>(DType dtype, Arithmetic arithmetic) {
  using BRICKWORK_TIER::combine_tile;
  CombineKernel kernel = nullptr;
  BRICKWORK_TIER::with_float_type(dtype, [&]<class T>() {
    if (arithmetic == Arithmetic::kAdd) kernel = &combine_tile<T, Arithmetic::kAdd>;
    if (arithmetic == Arithmetic::kSubtract) kernel = &combine_tile<T, Arithmetic::kSubtract>;
    if (arithmetic == Arithmetic::kMultiply) kernel = &combine_tile<T, Arithmetic::kMultiply>;
    if (arithmetic == Arithmetic::kDivide) kernel = &combine_tile<T, Arithmetic::kDivide>;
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
