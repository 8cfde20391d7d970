// Softmax and its gradient on one strip of rows. Each pass walks the strip in the order of memory, with one
// vector of partial results per row.
#include "cpu/simd/exponential.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

/// Selects every lane, at no cost.
struct KeepAll {
  template <class V>
  BW_HOST_DEVICE V operator()(V kept, V /*dropped*/) const {
    return kept;
  }
};

/// Selects the lanes whose bits are set.
template <class Real>
struct KeepSome {
  using Bits = typename ExpConstants<Real>::Bits;
  Bits bits;

  BW_HOST_DEVICE Simd<Real> operator()(Simd<Real> kept, Simd<Real> dropped) const {
    return (bits & lane_bits(std::make_integer_sequence<int, kLanesOf<Real>>{})) != 0 ? kept : dropped;
  }

  template <int... kLane>
  BW_HOST_DEVICE static Simd<Bits> lane_bits(std::integer_sequence<int, kLane...> /*lanes*/) {
    return Simd<Bits>{(Bits{1} << kLane)...};
  }
};

/// Calls `visit(state, offset, keep)` for every vector of a strip, with the state of its row and its offset
/// in the values. `keep(a, b)` takes `a` where an element is inside the matrix and the pattern, else `b`.
template <class Real, class Visit>
BW_HOST_DEVICE void visit_strip(const SoftmaxProblem& problem, const RowStrip& strip, Simd<Real>* states,
                                Visit visit) {
  constexpr int kLanes = kLanesOf<Real>;
  const Operand& x = problem.x;
  const int size = x.block_size();
  const int rows = strip.rows;
  const Matrix matrix = x.matrix(strip.batch);
  const Matrix pattern = problem.has_pattern ? problem.pattern.matrix(strip.batch) : Matrix{};
  const int32_t* entries = x.index.rows.offsets + matrix.first_row_line + strip.block_row;
  const int64_t rows_inside = x.rows - int64_t{strip.block_row} * size - strip.first_row;

  for (int32_t entry = entries[0]; entry < entries[1]; ++entry) {
    const int32_t block_col = x.index.rows.cell_of[entry];
    const int64_t cols_inside = x.cols - int64_t{block_col} * size;
    const BlockMask mask = problem.has_pattern ? problem.pattern.block(pattern, strip.block_row, block_col)
                                               : BlockMask{true, nullptr};
    int64_t offset = ((matrix.shift + entry) * size + strip.first_row) * size;
    const bool keeps_all = mask.any && mask.words == nullptr && rows_inside >= rows && cols_inside >= size;
    for (int row = 0; row < rows; ++row, offset += size) {
      Simd<Real> state = states[row];
      if (keeps_all) {
        for (int run = 0; run < size; run += kMaskBits) {
#pragma GCC unroll 8
          for (int col = 0; col < kMaskBits; col += kLanes) visit(state, offset + run + col, KeepAll{});
        }
      } else {
        for (int col = 0; col < size; col += kLanes) {
          const uint32_t inside = row < rows_inside ? low_bits(cols_inside - col) : 0;
          const uint32_t kept = mask.bits(size, strip.first_row + row, col) >> (col % kMaskBits);
          visit(state, offset + col, KeepSome<Real>{kept & inside});
        }
      }
      states[row] = state;
    }
  }
}

template <class V>
BW_HOST_DEVICE V larger(V a, V b) {
  return a > b ? a : b;
}

template <int kDistance, class V, int... kLane>
BW_HOST_DEVICE V swap_lanes(V value, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
}

/// Leaves the sum, or the maximum, of all lanes in every lane.
template <class Real, bool kMaximum, int kDistance = kLanesOf<Real> / 2>
BW_HOST_DEVICE Simd<Real> reduce_lanes(Simd<Real> value) {
  if constexpr (kDistance == 0) {
    return value;
  } else {
    const auto other = swap_lanes<kDistance>(value, std::make_integer_sequence<int, kLanesOf<Real>>{});
    return reduce_lanes<Real, kMaximum, kDistance / 2>(kMaximum ? larger(value, other) : value + other);
  }
}

/// Turns the scaled scores of a strip into their exponentials, less the row's maximum, and adds those to
/// `sums`.
template <class Real>
void exponentiate(Real* first, const Real* last, int rows, int block_size, const Simd<Real>* maxima,
                  Simd<Real>* sums) {
  for (Real* at = first; at != last;) {
    for (int row = 0; row < rows; ++row) {
      const Simd<Real> maximum = maxima[row];
      Simd<Real> sum{};
      for (int run = 0; run < block_size; run += kMaskBits) {
#pragma GCC unroll 8
        for (int col = 0; col < kMaskBits; col += kLanesOf<Real>, at += kLanesOf<Real>) {
          const Simd<Real> weight = exp_of_nonpositive<Real>(load(at) - maximum);
          store(at, weight);
          sum += weight;
        }
      }
      sums[row] += sum;
    }
  }
}

/// Dropped elements count as -inf. A row that holds NaN or +inf, or only -inf, sums to NaN by itself; the
/// last pass keeps that from its dropped elements, which may be all of them.
template <class T>
void forward(const SoftmaxProblem& problem, const RowStrip& strip, RealOf<T>* scratch) {
  using Real = RealOf<T>;
  using V = Simd<Real>;
  const T* scores = static_cast<const T*>(problem.x.data);
  T* out = static_cast<T*>(problem.out);
  const V scale = splat(static_cast<Real>(problem.scale));
  const V lowest = splat(static_cast<Real>(-__builtin_inf()));

  V maxima[kMaxStripRows];
  for (int row = 0; row < strip.rows; ++row) maxima[row] = lowest;
  Real* end = scratch;
  visit_strip<Real>(problem, strip, maxima, [=, &end](V& maximum, int64_t offset, auto keep) {
    const V score = keep(load(scores + offset) * scale, lowest);
    maximum = larger(maximum, score);
    store(end, score);
    end += kLanesOf<Real>;
  });
  if (end == scratch) return;

  V sums[kMaxStripRows];
  for (int row = 0; row < strip.rows; ++row) {
    maxima[row] = reduce_lanes<Real, true>(maxima[row]);
    sums[row] = V{};
  }
  exponentiate(scratch, end, strip.rows, problem.x.block_size(), maxima, sums);

  V factors[kMaxStripRows];
  for (int row = 0; row < strip.rows; ++row) factors[row] = Real{1} / reduce_lanes<Real, false>(sums[row]);
  visit_strip<Real>(problem, strip, factors, [out, scratch](V& factor, int64_t offset, auto keep) mutable {
    store(out + offset, keep(load(scratch) * factor, V{}));
    scratch += kLanesOf<Real>;
  });
}

template <class T>
void backward(const SoftmaxProblem& problem, const RowStrip& strip) {
  using Real = RealOf<T>;
  using V = Simd<Real>;
  const T* result = static_cast<const T*>(problem.x.data);
  const T* grad = static_cast<const T*>(problem.grad);
  T* out = static_cast<T*>(problem.out);
  const V scale = splat(static_cast<Real>(problem.scale));

  V dots[kMaxStripRows];
  for (int row = 0; row < strip.rows; ++row) dots[row] = V{};
  visit_strip<Real>(problem, strip, dots, [=](V& dot, int64_t offset, auto keep) {
    const V y = keep(load(result + offset), V{});
    dot += y != 0 ? y * load(grad + offset) : V{};
  });
  for (int row = 0; row < strip.rows; ++row) dots[row] = reduce_lanes<Real, false>(dots[row]);
  visit_strip<Real>(problem, strip, dots, [=](V& dot, int64_t offset, auto keep) {
    const V y = keep(load(result + offset), V{});
    store(out + offset, y != 0 ? scale * y * (load(grad + offset) - dot) : V{});
  });
}

}  // namespace
}  // namespace brickwork::cpu::BRICKWORK_TIER

namespace brickwork::cpu {

template <>
void softmax_task<BRICKWORK_TIER::kTier>(const SoftmaxProblem& problem, const RowStrip& strip,
                                         std::byte* scratch) {
  BRICKWORK_TIER::with_float_type(problem.dtype, [&]<class T>() {
    BRICKWORK_TIER::forward<T>(problem, strip, reinterpret_cast<BRICKWORK_TIER::RealOf<T>*>(scratch));
  });
}

template <>
void softmax_backward_task<BRICKWORK_TIER::kTier>(const SoftmaxProblem& problem, const RowStrip& strip) {
  BRICKWORK_TIER::with_float_type(problem.dtype,
                                  [&]<class T>() { BRICKWORK_TIER::backward<T>(problem, strip); });
}

}  // namespace brickwork::cpu
