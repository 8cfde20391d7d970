// Softmax and its gradient. A lane keeps the start of its share of a row in registers, so a row of usual
// length is read once; the rest of a longer row is read twice.
#include <cmath>

#include "cuda/backend.h"
#include "cuda/common/row_team.cuh"

namespace brickwork::cuda {
namespace {

/// Registers that a lane spends on its row; three thread blocks then fit a multiprocessor.
constexpr int kHeldRegisters = 48;
constexpr int kBlocksPerMultiprocessor = 3;

/// Vectors held. A double's exponential needs most of the registers itself.
template <class T>
constexpr int kHeldForward = sizeof(T) == 8 ? 4 : kHeldRegisters / Vector<T>::kSize;
constexpr int kHeldBackward = kHeldRegisters * 4 / (2 * kVectorBytes);

__device__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}
__device__ double power_of_two(double exponent) { return exp2(exponent); }

/// One lane's view of a row: vectors as sums' type, and a bit for each element that takes part.
template <class T, bool kMasked>
struct Row : RowWalk {
  using A = Accumulator<T>;
  static constexpr int kSize = Vector<T>::kSize;
  using Numbers = A[kSize];

  const SoftmaxProblem& p;
  Matrix pattern_matrix;

  __device__ Row(const SoftmaxProblem& problem, const RowTeams& teams)
      : RowWalk(problem.x, teams), p(problem) {
    if (kMasked && p.has_pattern) pattern_matrix = p.pattern.matrix(batch);
  }

  /// The elements of a vector that are not padding.
  __device__ uint32_t inside(uint32_t vector) const {
    if (!kMasked) return low_bits(kSize);
    const int shift = p.x.block_shift;
    if ((int64_t{block_row} << shift) + row_in_block >= p.x.rows) return 0;
    const int64_t col = (int64_t{block_col(vector)} << shift) + vector_in_row(vector) * kSize;
    return low_bits(lesser<int64_t>(kSize, p.x.cols - col));
  }

  __device__ uint32_t kept(uint32_t vector) const {
    if (!kMasked || !p.has_pattern) return inside(vector);
    const int col = vector_in_row(vector) * kSize;
    const BlockMask mask = p.pattern.block(pattern_matrix, block_row, block_col(vector));
    return inside(vector) & (mask.bits(p.x.block_size(), row_in_block, col) >> (col % kMaskBits));
  }

  __device__ static bool has(uint32_t bits, int i) { return !kMasked || ((bits >> i) & 1U) != 0; }

  __device__ uint4 load(const void* values, uint32_t vector) const {
    return at(static_cast<const uint4*>(values), vector);
  }

  __device__ static A element(const uint4& loaded, int i) {
    return static_cast<A>(bits_as<Vector<T>>(loaded).at[i]);
  }

  __device__ void store(uint32_t vector, const Numbers& numbers) const {
    Vector<Vector<T, 2>> pairs;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) pairs.at[i / 2] = round_pair<T>(numbers[i], numbers[i + 1]);
    at(static_cast<uint4*>(p.out), vector) = bits_as<uint4>(pairs);
  }

  /// Calls `body(slot, vector)` for the vectors that are held in registers.
  template <int kHeld, class Body>
  __device__ void for_held(const Body& body) const {
    const auto slots = static_cast<int>((end + step - 1 - first) >> lowest_bit(step));
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      if (slot < slots) body(slot, first + slot * step);
    }
  }

  template <int kHeld, class Body>
  __device__ void for_rest(const Body& body) const {
    for (uint32_t vector = first + kHeld * step; vector < end; vector += step) body(vector);
  }
};

/// exp(scale * (score - peak)). The peak is subtracted first, which is exact for large scores. A negative
/// scale negates the scores instead, so the peak is always a maximum.
template <class A>
struct Weigher {
  A sign;
  A rate;

  __device__ A operator()(A score, A peak) const { return power_of_two((score - peak) * rate); }
  /// Scores of -inf must weigh 0 even before a finite one is seen.
  __device__ static A finite(A peak) { return peak == -A{INFINITY} ? A{0} : peak; }
  /// A sum of weights under `old_peak`, under `peak`.
  __device__ A rebase(A sum, A old_peak, A peak) const {
    return old_peak == -A{INFINITY} ? sum : sum * (*this)(old_peak, peak);
  }
};

template <class T, bool kMasked>
__global__ void __launch_bounds__(kRowThreads, kBlocksPerMultiprocessor)
    softmax_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ RowTeams teams,
                   const Weigher<Accumulator<T>> weigh) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  constexpr int kHeld = kHeldForward<T>;
  __shared__ A exchange[2][kRowThreads / kWarpSize][kLineVectors];
  const Row<T, kMasked> row(p, teams);

  // Unpacks a vector's scores and raises the peak to them.
  const auto unpack = [&](const uint4& loaded, uint32_t kept, A(&scores)[kSize], A& peak) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      scores[i] = weigh.sign * row.element(loaded, i);
      if (row.has(kept, i)) peak = fmax(peak, scores[i]);
    }
  };
  // Turns scores into weights and returns their sum.
  const auto exponentiate = [&](A(&scores)[kSize], uint32_t kept, A peak) {
    A sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      sum += scores[i] = row.has(kept, i) ? weigh(scores[i], weigh.finite(peak)) : A{0};
    return sum;
  };

  A rest_peak = -A{INFINITY};
  A rest_sum = 0;
  row.template for_rest<kHeld>([&](uint32_t vector) {
    A scores[kSize];
    const A old_peak = rest_peak;
    const uint32_t kept = row.kept(vector);
    unpack(row.load(p.x.data, vector), kept, scores, rest_peak);
    rest_sum = weigh.rebase(rest_sum, old_peak, rest_peak) + exponentiate(scores, kept, rest_peak);
  });

  uint4 loaded[kHeld];
  A held[kHeld][kSize];
  uint64_t held_kept = 0;
  const auto kept_in = [&](int slot) { return static_cast<uint32_t>(held_kept >> (slot * kSize)); };
  A peak = rest_peak;
  row.template for_held<kHeld>([&](int slot, uint32_t vector) { loaded[slot] = row.load(p.x.data, vector); });
  row.template for_held<kHeld>(
      [&](int slot, uint32_t vector) { held_kept |= uint64_t{row.kept(vector)} << (slot * kSize); });
  row.template for_held<kHeld>(
      [&](int slot, uint32_t) { unpack(loaded[slot], kept_in(slot), held[slot], peak); });
  peak = row.reduce(peak, exchange[0], [](A x, A y) { return fmax(x, y); });
  A sum = weigh.rebase(rest_sum, rest_peak, peak);
  row.template for_held<kHeld>(
      [&](int slot, uint32_t) { sum += exponentiate(held[slot], kept_in(slot), peak); });
  const A factor = 1 / row.reduce(sum, exchange[1], [](A x, A y) { return x + y; });

  const auto normalise = [&](uint32_t vector, A(&weights)[kSize], uint32_t kept) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) weights[i] = row.has(kept, i) ? weights[i] * factor : A{0};
    row.store(vector, weights);
  };
  row.template for_held<kHeld>(
      [&](int slot, uint32_t vector) { normalise(vector, held[slot], kept_in(slot)); });
  row.template for_rest<kHeld>([&](uint32_t vector) {
    A scores[kSize];
    const uint32_t kept = row.kept(vector);
    unpack(row.load(p.x.data, vector), kept, scores, peak);
    exponentiate(scores, kept, peak);
    normalise(vector, scores, kept);
  });
}

template <class T, bool kMasked>
__global__ void __launch_bounds__(kRowThreads, kBlocksPerMultiprocessor)
    softmax_backward_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ RowTeams teams,
                            const Accumulator<T> scale) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors];
  const Row<T, kMasked> row(p, teams);

  struct Loaded {
    uint4 result;
    uint4 grad;
  };
  // Clearing the padding of the result is enough, as a result of 0 hides its gradient.
  const auto load = [&](uint32_t vector) {
    uint4 result = row.load(p.x.data, vector);
    const int kept_bits = count_bits(row.inside(vector)) * 8 * int{sizeof(T)};
    result = {result.x & low_bits(kept_bits), result.y & low_bits(kept_bits - 32),
              result.z & low_bits(kept_bits - 64), result.w & low_bits(kept_bits - 96)};
    return Loaded{result, row.load(p.grad, vector)};
  };
  A dot = 0;
  const auto add_to_dot = [&](const Loaded& pair) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (const A result = row.element(pair.result, i); result != 0)
        dot += result * row.element(pair.grad, i);
    }
  };
  const auto store = [&](uint32_t vector, const Loaded& pair) {
    A numbers[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A result = row.element(pair.result, i);
      numbers[i] = result != 0 ? scale * result * (row.element(pair.grad, i) - dot) : A{0};
    }
    row.store(vector, numbers);
  };

  Loaded held[kHeldBackward];
  row.template for_rest<kHeldBackward>([&](uint32_t vector) { add_to_dot(load(vector)); });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t vector) { held[slot] = load(vector); });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t) { add_to_dot(held[slot]); });
  dot = row.reduce(dot, exchange, [](A x, A y) { return x + y; });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t vector) { store(vector, held[slot]); });
  row.template for_rest<kHeldBackward>([&](uint32_t vector) { store(vector, load(vector)); });
}

/// Calls `body.operator()<T, kMasked>()`.
template <class Body>
void with_variant(const SoftmaxProblem& p, const Body& body) {
  const bool masked = p.has_pattern || (p.x.rows | p.x.cols) % p.x.block_size() != 0;
  with_float_type(p.dtype, [&]<class T>() {
    masked ? body.template operator()<T, true>() : body.template operator()<T, false>();
  });
}

}  // namespace

void softmax(const Queue& queue, const SoftmaxProblem& problem) {
  with_variant(problem, [&]<class T, bool kMasked>() {
    using A = Accumulator<T>;
    const RowTeams teams(queue.op, problem.x, problem.batches, sizeof(T), kHeldForward<T>);
    const Weigher<A> weigh{problem.scale < 0 ? A{-1} : A{1},
                           static_cast<A>(std::abs(problem.scale) * M_LOG2E)};
    launch<softmax_kernel<T, kMasked>>(queue, teams.thread_blocks(), kRowThreads, 0, problem, teams, weigh);
  });
}

void softmax_backward(const Queue& queue, const SoftmaxProblem& problem) {
  with_variant(problem, [&]<class T, bool kMasked>() {
    const RowTeams teams(queue.op, problem.x, problem.batches, sizeof(T), kHeldBackward);
    launch<softmax_backward_kernel<T, kMasked>>(queue, teams.thread_blocks(), kRowThreads, 0, problem, teams,
                                                static_cast<Accumulator<T>>(problem.scale));
  });
}

}  // namespace brickwork::cuda
