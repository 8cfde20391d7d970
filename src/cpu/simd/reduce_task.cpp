// Sums and maxima of one strip of rows, whose blocks are read in the order of memory.
#include "cpu/memory_tasks.h"
#include "cpu/simd/elements.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

/// Block sizes are multiples of it.
constexpr int kRun = 16;

template <class T, bool kMax>
class StripReducer {
 public:
  StripReducer(const Operand& x, int rows) : size_(x.block_size()), rows_(rows), by_col_(x.stored_by_col) {
    for (int i = 0; i < (by_col_ ? rows_ / kLanes : rows_); ++i) totals_[i] = neutral();
  }

  /// `strip` is the strip's first element in a block. The part of `upcoming` like it is prefetched.
  BW_HOST_DEVICE void add(const T* strip, int cols, const T* upcoming) {
    if (by_col_) {
      add_across_vectors(strip, cols, upcoming);
    } else if (cols == kRun) {
      add_along_vectors(strip, kRun, upcoming);
    } else {
      add_along_vectors(strip, cols, upcoming);
    }
  }

  template <class Out>
  void write(Out* out, int64_t rows) const {
    for (int first = 0; first < rows; first += kLanes) {
      Out results[kLanes];
      store(results, by_col_ ? totals_[first / kLanes] : fold_lanes(totals_ + first));
      __builtin_memcpy(out + first, results, lesser<int64_t>(kLanes, rows - first) * sizeof(Out));
    }
  }

 private:
  using Real = RealOf<T>;
  using V = Simd<Real>;
  static constexpr int kLanes = kLanesOf<Real>;

  BW_HOST_DEVICE static V neutral() { return splat<Real>(kMax ? -__builtin_inff() : 0.0F); }

  BW_HOST_DEVICE static V join(V a, V b) {
    if constexpr (kMax) {
      // The comparison keeps a NaN in `a`, and a lane of all ones is a NaN too.
      const auto is_nan = b != b;  // NOLINT(misc-redundant-expression)
      return bits_as<V>(bits_as<decltype(is_nan)>(b > a ? b : a) | is_nan);
    } else {
      return a + b;
    }
  }

  /// Lane i is the reduction of `vectors[i]`.
  BW_HOST_DEVICE static V fold_lanes(const V* vectors) {
    V square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = vectors[i];
    transpose(square);
    for (int i = 1; i < kLanes; ++i) square[0] = join(square[0], square[i]);
    return square[0];
  }

  /// One vector of totals per row.
  BW_HOST_DEVICE void add_along_vectors(const T* strip, int cols, const T* upcoming) {
    const int64_t size = size_;
    const int rows = rows_;
    const int whole = cols / kRun * kRun;
    for (int row = 0; row < rows; ++row, strip += size, upcoming += size) {
      V part = neutral();
      for (int run = 0; run < whole; run += kRun) {
        __builtin_prefetch(upcoming + run, 0, 2);
        V values = load(strip + run);
        for (int col = kLanes; col < kRun; col += kLanes) values = join(values, load(strip + run + col));
        part = join(part, values);
      }
      for (int col = whole; col < cols; col += kLanes) {
        const V inside = lane_numbers(std::make_integer_sequence<int, kLanes>{});
        part = join(part, inside < static_cast<Real>(cols - col) ? load(strip + col) : neutral());
      }
      totals_[row] = join(totals_[row], part);
    }
  }

  /// One lane of totals per row.
  BW_HOST_DEVICE void add_across_vectors(const T* strip, int cols, const T* upcoming) {
    const int64_t size = size_;
    const int rows = rows_;
    for (int first = 0; first < cols; first += kRun) {
      for (int row = 0; row < rows; row += kLanes) {
        const T* run = strip + first * size + row;
        for (int at = 0; at < kRun * kLanes; at += 64 / sizeof(T))
          __builtin_prefetch(upcoming + first * size + row * kRun + at, 0, 2);
        V part = neutral();
        if (cols - first >= kRun) {
          V other = neutral();
          for (int col = 0; col < kRun; col += 2, run += 2 * size) {
            part = join(part, load(run));
            other = join(other, load(run + size));
          }
          part = join(part, other);
        } else {
          for (int col = first; col < cols; ++col, run += size) part = join(part, load(run));
        }
        totals_[row / kLanes] = join(totals_[row / kLanes], part);
      }
    }
  }

  template <int... kLane>
  BW_HOST_DEVICE static V lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
    return V{static_cast<Real>(kLane)...};
  }

  V totals_[kMaxReducedRows];
  int size_;
  int rows_;
  bool by_col_;
};

template <class T, bool kMax>
void reduce_strip(const ReduceProblem& problem, const RowStrip& strip) {
  constexpr int64_t kAheadBytes = 2048;
  const Operand& x = problem.x;
  const int64_t size = x.block_size();
  const int64_t row = strip.block_row * size + strip.first_row;
  const Matrix matrix = x.matrix(strip.batch);
  const int32_t* entries = x.index.rows.offsets + matrix.first_row_line + strip.block_row;
  const int64_t ahead = ceil_div(kAheadBytes, x.block_stride * sizeof(T));
  const auto start = [&](int64_t entry) {
    return static_cast<const T*>(x.data) + x.offset_in_block(x.position_of(matrix, entry), row, 0);
  };

  StripReducer<T, kMax> reducer(x, strip.rows);
  for (int32_t entry = entries[0]; entry < entries[1]; ++entry) {
    const int64_t cols = lesser(size, x.cols - x.index.rows.cell_of[entry] * size);
    reducer.add(start(entry), cols, start(lesser(entry + ahead, x.index.source_nnz - 1)));
  }
  const int64_t line = strip.batch * x.rows + row;
  const int64_t rows = lesser<int64_t>(strip.rows, x.rows - row);
  if (problem.widens) return reducer.write(static_cast<RealOf<T>*>(problem.out) + line, rows);
  reducer.write(static_cast<T*>(problem.out) + line, rows);
}

}  // namespace
}  // namespace brickwork::cpu::BRICKWORK_TIER

namespace brickwork::cpu {

template <>
void reduce_task<BRICKWORK_TIER::kTier>(const ReduceProblem& problem, const RowStrip& strip) {
  BRICKWORK_TIER::with_float_type(problem.dtype, [&]<class T>() {
    if (problem.reduction == Reduction::kMax) {
      BRICKWORK_TIER::reduce_strip<T, true>(problem, strip);
    } else {
      BRICKWORK_TIER::reduce_strip<T, false>(problem, strip);
    }
  });
}

}  // namespace brickwork::cpu
