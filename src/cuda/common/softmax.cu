// Softmax and its gradient. A lane keeps the start of its share of a row in registers, so a row of usual
// length is read once; the rest of a longer row is read twice.
#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/common/line_slices.cuh"
#include "cuda/common/row_team.cuh"

namespace brickwork::cuda {
namespace {

/// Vectors that a lane keeps in registers. A mask's look-ups want more warps to hide behind, and a double's
/// exponential needs most of the registers itself.
template <class T, bool kMasked>
constexpr int kHeldForward = sizeof(T) == 8 ? 4 : (kMasked ? 8 : 12);
constexpr int kHeldBackward = 6;
constexpr int kBlocksPerMultiprocessor = 3;

struct Teams : RowTeams {
  /// A worker is the teams of a block row. Those of a long row's slices form larger teams together.
  LineSlicing slicing;

  Teams(const Queue& queue, const SoftmaxProblem& p, int vectors_per_lane)
      : RowTeams(queue.op, p.x, p.batches, element_size(p.dtype), vectors_per_lane),
        slicing(queue, p.x, p.batches, element_size(p.dtype), int64_t{1} << lane_shift(p.x)) {}

  /// A team of several warps must not share its thread block with another block row.
  BW_HOST_DEVICE int largest_size(const Operand& x) const {
    return 1 << lane_shift(x) < threads ? kWarpSize : threads;
  }

  template <bool kHasSlices>
  __device__ RowWalk own_walk(const Operand& x) const {
    const int64_t worker = global_thread() >> lane_shift(x);
    if constexpr (!kHasSlices) return {x, *this, own_lane(x, worker)};
    const LineSlice slice = slicing.at(x.index, worker);
    RowLane lane = own_lane(x, slice.count == 0 ? lines : slice.line);
    lane.number += slice.index << lane_shift(x);
    while (lane.team_size < largest_size(x) && 2 * lane.team_size <= slice.count * size) lane.team_size *= 2;
    RowWalk walk(x, *this, lane);
    if (slicing.leaves_line(worker, walk.blocks())) walk.has_row = false;
    return walk;
  }
};

/// One lane's share of a row, and which of its elements take part.
template <class T, bool kMasked>
struct Row : RowWalk {
  using A = Accumulator<T>;
  static constexpr int kSize = Vector<T>::kSize;
  using Numbers = A[kSize];

  const SoftmaxProblem& p;
  Matrix pattern_matrix;

  __device__ Row(const SoftmaxProblem& problem, const RowWalk& walk) : RowWalk(walk), p(problem) {
    if (kMasked && p.has_pattern) pattern_matrix = p.pattern.matrix(batch);
  }

  /// The elements of a vector that are not padding.
  __device__ uint32_t inside(uint32_t vector) const {
    return low_bits(kMasked ? count_inside<kSize>(vector) : kSize);
  }

  __device__ uint32_t dropped(uint32_t vector) const {
    if (!kMasked || !p.has_pattern) return ~inside(vector) & low_bits(kSize);
    const int col = vector_in_row(vector) * kSize;
    const BlockMask mask = p.pattern.block(pattern_matrix, block_row, block_col(vector));
    return ~(inside(vector) & (mask.bits(p.x.block_size(), row_in_block, col) >> (col % kMaskBits))) &
           low_bits(kSize);
  }

  /// A bit for each held vector whose block is not wholly kept. The 8 lanes of a line share their blocks, so
  /// they share the look-ups.
  template <int kHeld>
  __device__ uint32_t cut_slots() const {
    uint32_t slots = 0;
#pragma unroll
    for (int base = 0; base < (kMasked ? kHeld : 0); base += kLineVectors) {
      const uint32_t vector = first + (base + lane_id() % kLineVectors) * step;
      bool cut = false;
      if (vector < end) {
        const int32_t cell = block_col(vector);
        cut = block_row >= (p.x.rows >> p.x.block_shift) || cell >= (p.x.cols >> p.x.block_shift);
        if (p.has_pattern) {
          const int64_t line = pattern_matrix.first_row_line + block_row;
          const uint32_t whole = p.pattern.kept.index.rows.word(line, cell / kWordBits).bits &
                                 ~p.pattern.partial_rows.word(line, cell / kWordBits).bits;
          cut |= (whole >> cell % kWordBits & 1U) == 0;
        }
      }
      slots |= ((__ballot_sync(kAllLanes, cut) >> (lane_id() & -kLineVectors)) & low_bits(kLineVectors))
               << base;
    }
    return slots;
  }

  __device__ uint4 load(const void* values, uint32_t vector) const {
    return at(static_cast<const uint4*>(values), vector);
  }

  __device__ void store(uint32_t vector, const Numbers& numbers) const {
    at(static_cast<uint4*>(p.out), vector) = round_vector<T>(numbers);
  }

  /// Calls `body(slot, vector)` for the vectors that are held in registers.
  template <int kHeld, class Body>
  __device__ void for_held(const Body& body) const {
    const auto slots = static_cast<int>((end + step - 1 - first) >> lowest_bit(step));
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      if (slot >= slots) break;
      body(slot, first + slot * step);
    }
  }

  /// Calls `body(vector, load(vector))` for the vectors after the first `held`. A row far above the mean has
  /// few lanes for its length, so they load `kTogether` at a time.
  template <int kTogether, class Load, class Body>
  __device__ void for_rest(int held, const Load& load, const Body& body) const {
#pragma unroll 1
    for (uint32_t vector = first + held * step; vector < end; vector += kTogether * step) {
      decltype(load(vector)) loaded[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        loaded[i] = load(vector + i * step < end ? vector + i * step : vector);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (vector + i * step >= end) break;
        body(vector + i * step, loaded[i]);
      }
    }
  }
};

/// Weights exp(scale * (score - peak)) of scores. The scale's sign, 0 included, goes into the scores, so that
/// the peak is always a maximum.
template <class T>
struct Weigher {
  using A = Accumulator<T>;
  static constexpr int kSize = Vector<T>::kSize;
  A sign;
  A rate;

  explicit Weigher(double scale)
      : sign(scale == 0 ? 0 : std::copysign(A{1}, scale)),
        rate(static_cast<A>(
            scale == 0 ? 1 : std::max(std::abs(scale) * M_LOG2E, double{std::numeric_limits<A>::min()}))) {}

  /// Applies the sign, and turns what is `dropped` into -inf.
  __device__ void prepare(uint4& loaded, uint32_t dropped) const {
    if (sign == 1 && dropped == 0) return;
    auto scores = bits_as<Vector<T>>(loaded);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      scores.at[i] = ((dropped >> i) & 1U) != 0 ? T(-INFINITY) : scores.at[i] * T(sign);
    loaded = bits_as<uint4>(scores);
  }

  __device__ static A peak_of(const uint4& scores) {
    if constexpr (sizeof(T) == 2) {
      const auto pairs =
          bits_as<Vector<std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>>(scores);
      const auto pair = __hmax2(__hmax2(pairs.at[0], pairs.at[1]), __hmax2(pairs.at[2], pairs.at[3]));
      return __hmax(pair.x, pair.y);
    } else {
      A peak = element<T>(scores, 0);
#pragma unroll
      for (int i = 1; i < kSize; ++i) peak = fmax(peak, element<T>(scores, i));
      return peak;
    }
  }

  /// Subtracts first, which is exact for any scores. Those of -inf weigh 0 even while there is no finite one.
  __device__ auto exact(A peak) const {
    const A base = peak == -INFINITY ? A{0} : peak;
    return [base, rate = rate](A score) { return power_of_two((score - base) * rate); };
  }

  /// Takes one multiply-add. The error of its offset is common to the row, and cancels if `suits_fast`.
  __device__ auto fast(A peak) const {
    return [offset = -peak * rate, rate = rate](A score) { return power_of_two(fma(score, rate, offset)); };
  }
  __device__ bool suits_fast(A peak) const { return fabs(peak * rate) < A{0x1p20}; }
};

template <class T, class Weight>
__device__ Accumulator<T> sum_of(const uint4& scores, const Weight& weight) {
  Accumulator<T> sum = weight(element<T>(scores, 0));
#pragma unroll
  for (int i = 1; i < Vector<T>::kSize; ++i) sum += weight(element<T>(scores, i));
  return sum;
}

/// Loads the first kHeld vectors of a lane, and prepares them.
template <class T, bool kMasked, int kHeld>
__device__ void load_held(const Row<T, kMasked>& row, const Weigher<T>& weigher, uint4 (&held)[kHeld]) {
  row.template for_held<kHeld>(
      [&](int slot, uint32_t vector) { held[slot] = row.load(row.p.x.data, vector); });
  uint32_t cut = row.template cut_slots<kHeld>() & low_bits(kHeld);
  if (cut == 0 && weigher.sign == 1) return;
  // A byte for each slot.
  uint32_t dropped[kHeld / 4] = {};
  for (; cut != 0; cut &= cut - 1) {
    const int slot = lowest_bit(cut);
    const uint32_t bits = row.dropped(row.first + slot * row.step) << (slot % 4 * 8);
#pragma unroll
    for (int word = 0; word < kHeld / 4; ++word) dropped[word] |= word == slot / 4 ? bits : 0;
  }
  row.template for_held<kHeld>([&](int slot, uint32_t) {
    weigher.prepare(held[slot], (dropped[slot / 4] >> (slot % 4 * 8)) & 0xffU);
  });
}

/// Scores stay packed and are exponentiated twice, for the sake of bytes in flight. Rows whose peak or sum is
/// unusual leave the registers, and go the way of the rest.
template <class T, bool kMasked, bool kHasSlices, int kHeld = kHeldForward<T, kMasked>>
__global__ void __launch_bounds__(kRowThreads, kBlocksPerMultiprocessor + (kHeld == 8 ? 1 : 0))
    softmax_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Teams teams,
                   const Weigher<T> weigher) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[2][kRowThreads / kWarpSize][kLineVectors];
  const Row<T, kMasked> row(p, teams.own_walk<kHasSlices>(p.x));
  if (!row.has_row) return;
  const auto for_rest = [&](auto together, int held, const auto& body) {
    const auto load = [&](uint32_t vector) { return row.load(p.x.data, vector); };
    row.template for_rest<together()>(held, load, [&](uint32_t vector, uint4 scores) {
      const uint32_t dropped = row.dropped(vector);
      weigher.prepare(scores, dropped);
      body(vector, scores, dropped);
    });
  };

  // They use the registers of the held vectors, while those are free. A mask's look-ups leave none.
  constexpr std::integral_constant<int, kMasked ? 1 : kHeld * 2 / 3> kSeveral;
  constexpr std::integral_constant<int, 1> kOne;

  A rest_peak = -INFINITY;
  A rest_sum = 0;
  for_rest(kSeveral, kHeld, [&](uint32_t, const uint4& scores, uint32_t) {
    const A peak = fmax(rest_peak, weigher.peak_of(scores));
    rest_sum = rest_sum * weigher.exact(peak)(rest_peak) + sum_of<T>(scores, weigher.exact(peak));
    rest_peak = peak;
  });
  uint4 held[kHeld];
  load_held(row, weigher, held);
  A peak = rest_peak;
  row.template for_held<kHeld>([&](int slot, uint32_t) { peak = fmax(peak, weigher.peak_of(held[slot])); });
  peak = row.reduce(peak, exchange[0], [](A x, A y) { return fmax(x, y); });

  const bool is_fast = weigher.suits_fast(peak);
  const auto fast = weigher.fast(peak);
  const auto exact = weigher.exact(peak);
  A sum = 0;
  if (is_fast) {
    sum = rest_sum * fast(rest_peak);
    row.template for_held<kHeld>([&](int slot, uint32_t) { sum += sum_of<T>(held[slot], fast); });
  } else {
    for_rest(kOne, 0, [&](uint32_t, const uint4& scores, uint32_t) { sum += sum_of<T>(scores, exact); });
  }
  const A factor = 1 / row.reduce(sum, exchange[1], [](A x, A y) { return x + y; });

  // Dropped scores are -inf, and come out as 0 unless the factor is NaN.
  const bool stays_held = is_fast && factor == factor;
  A results[kSize];
  if (stays_held) {
    row.template for_held<kHeld>([&](int slot, uint32_t vector) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) results[i] = fast(element<T>(held[slot], i)) * factor;
      row.store(vector, results);
    });
  }
  for_rest(kSeveral, stays_held ? kHeld : 0, [&](uint32_t vector, const uint4& scores, uint32_t dropped) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A score = element<T>(scores, i);
      results[i] = ((dropped >> i) & 1U) != 0 ? A{0} : (is_fast ? fast(score) : exact(score)) * factor;
    }
    row.store(vector, results);
  });
}

template <class T, bool kMasked, bool kHasSlices>
__global__ void __launch_bounds__(kRowThreads, kBlocksPerMultiprocessor)
    softmax_backward_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Teams teams,
                            const Accumulator<T> scale) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors];
  const Row<T, kMasked> row(p, teams.own_walk<kHasSlices>(p.x));
  if (!row.has_row) return;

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
      if (const A result = element<T>(pair.result, i); result != 0) dot += result * element<T>(pair.grad, i);
    }
  };
  const auto store = [&](uint32_t vector, const Loaded& pair) {
    A numbers[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A result = element<T>(pair.result, i);
      numbers[i] = result != 0 ? scale * result * (element<T>(pair.grad, i) - dot) : A{0};
    }
    row.store(vector, numbers);
  };

  constexpr int kTogether = kHeldBackward * 2 / 3;
  Loaded held[kHeldBackward];
  row.template for_rest<kTogether>(kHeldBackward, load,
                                   [&](uint32_t, const Loaded& pair) { add_to_dot(pair); });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t vector) { held[slot] = load(vector); });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t) { add_to_dot(held[slot]); });
  dot = row.reduce(dot, exchange, [](A x, A y) { return x + y; });
  row.template for_held<kHeldBackward>([&](int slot, uint32_t vector) { store(vector, held[slot]); });
  row.template for_rest<kTogether>(kHeldBackward, load, store);
}

/// Calls `body.operator()<T, kMasked>()`.
template <class Body>
void with_variant(const SoftmaxProblem& p, const Body& body) {
  const bool masked = p.has_pattern || (p.x.rows | p.x.cols) % p.x.block_size() != 0;
  with_float_type(p.dtype, [&]<class T>() {
    masked ? body.template operator()<T, true>() : body.template operator()<T, false>();
  });
}

/// Larger teams have an instance of their own, so that only sparse layouts pay for being ready for them.
template <auto kWhole, auto kSliced, class Numbers>
void launch_teams(const Queue& queue, const SoftmaxProblem& p, int vectors_per_lane, const Numbers& numbers) {
  const Teams teams(queue, p, vectors_per_lane);
  const auto thread_blocks = [&](int64_t workers) {
    return ceil_div(workers << teams.lane_shift(p.x), teams.threads);
  };
  if (teams.slicing.slices() == 0 || teams.size >= teams.largest_size(p.x))
    return launch<kWhole>(queue, thread_blocks(teams.lines), teams.threads, 0, p, teams, numbers);
  launch<kSliced>(queue, thread_blocks(teams.slicing.workers()), teams.threads, 0, p, teams, numbers);
}

}  // namespace

void softmax(const Queue& queue, const SoftmaxProblem& problem) {
  with_variant(problem, [&]<class T, bool kMasked>() {
    launch_teams<softmax_kernel<T, kMasked, false>, softmax_kernel<T, kMasked, true>>(
        queue, problem, kHeldForward<T, kMasked>, Weigher<T>(problem.scale));
  });
}

void softmax_backward(const Queue& queue, const SoftmaxProblem& problem) {
  with_variant(problem, [&]<class T, bool kMasked>() {
    launch_teams<softmax_backward_kernel<T, kMasked, false>, softmax_backward_kernel<T, kMasked, true>>(
        queue, problem, kHeldBackward, static_cast<Accumulator<T>>(problem.scale));
  });
}

}  // namespace brickwork::cuda
