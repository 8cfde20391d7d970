// What happens to scores between the products: bias, relative terms, masks, the exponential and dropout.
//
// The scores of a chunk are [groups of keys, panels of queries] cells, each with a row per key. A lane is
// therefore a query, and no maximum or sum crosses lanes.
#pragma once

#include "cpu/simd/attention_walk.h"
#include "cpu/simd/exponential.h"

namespace brickwork::cpu::BRICKWORK_TIER::attending {

template <class Real>
constexpr Real kInfinity = static_cast<Real>(__builtin_inf());

/// Integers as wide as Real, for masks.
template <class Real>
using Flags = Simd<std::conditional_t<std::is_same_v<Real, float>, int32_t, int64_t>>;

/// e^x for x up to about 0. NaN stays NaN, and results that would be subnormal are 0.
template <class Real>
BW_HOST_DEVICE Simd<Real> weight_of(Simd<Real> x) {
  return exp_of_nonpositive<Real>(x);
}

/// Shorter, since rounding the exponent to base 2 costs no more than rounding the score did.
template <>
BW_HOST_DEVICE Floats weight_of<float>(Floats x) {
  constexpr float kLog2E = 1.44269504F;
#ifdef __AVX512F__
  const Floats exponent = x * kLog2E;
  const Floats whole =
      _mm512_maskz_roundscale_ps(0xFFFF, exponent, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Floats f = exponent - whole;
#else
  const Floats shifted = x * kLog2E + kRounder<float>;
  const Floats f = x * kLog2E - (shifted - kRounder<float>);
#endif
  // The minimax polynomial of 2^f on [-1/2, 1/2] that is exact at 0, within 1e-7.
  const Floats series =
      ((((1.3264727e-3F * f + 9.671513e-3F) * f + 5.5507336e-2F) * f + 2.4022242e-1F) * f + 6.93147e-1F) * f +
      1.0F;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, splat(-126.0F), _CMP_NLT_UQ), series, whole);
#else
  return x < ExpConstants<float>::kLowest ? Floats{} : series * power_of_two<float>(shifted);
#endif
}

/// Which weights of one vector of queries dropout keeps. The tile has one head.
template <class Real>
class DropoutLanes {
 public:
  DropoutLanes(const AttentionProblem& problem, const TileRows& rows, int64_t first_row)
      : dropout_(problem.dropout), matrix_key_(dropout_.matrix_key(rows.matrix(problem, 0))) {
    for (int lane = 0; lane < kLanesOf<Real>; ++lane) {
      query_keys_[lane] =
          Dropout::query_key(matrix_key_, rows.tile.first_query + static_cast<int32_t>(first_row) + lane);
    }
  }

  /// What the weights of a key are multiplied by.
  BW_HOST_DEVICE Simd<Real> factors(int64_t key) const {
    const auto kept =
        Dropout::scramble(query_keys_ + Dropout::key_key(matrix_key_, static_cast<int32_t>(key))) >=
        dropout_.threshold;
    return __builtin_convertvector(kept, Flags<Real>) ? splat(static_cast<Real>(dropout_.factor))
                                                      : Simd<Real>{};
  }

 private:
  const Dropout& dropout_;
  uint64_t matrix_key_;
  Vector<uint32_t, kLanesOf<Real>> query_keys_{};
};

struct NoDropout {
  NoDropout(const AttentionProblem& /*problem*/, const TileRows& /*rows*/, int64_t /*first_row*/) {}
};

/// The scores of one group of keys, or their gradients.
template <class Real>
class GroupScores {
 public:
  GroupScores(const AttentionProblem& problem, const TileRows& rows, const Chunk& chunk, int64_t group,
              Real* cells)
      : problem_(problem), rows_(rows), chunk_(chunk), group_(group), cells_(cells) {}

  /// Adds the bias and the relative terms to the scaled products, and sets dropped pairs to -inf.
  BW_HOST_DEVICE void complete() const {
    if (problem_.bias.present) add_bias();
    if (problem_.relative.count > 0) {
      const auto* scores = static_cast<const Real*>(problem_.relative.scores);
      for_each_relative([=](Real& score, int64_t at) { score += scores[at]; });
    }
    if (chunk_.is_masked[group_]) mask();
  }

  [[gnu::noinline]] void add_to_relative_sums() const {
    auto* sums = static_cast<Real*>(problem_.relative.sums);
    for_each_relative([=](const Real& gradient, int64_t at) { sums[at] += gradient; });
  }

  [[gnu::noinline]] void add_to_bias_sums() const {
    const Operand& sums = problem_.bias.sums;
    for (int64_t panel = 0; panel < rows_.panels; ++panel) {
      alignas(64) Real by_query[kCell];
      transpose_cell(cell(panel), by_query);
      for_each_run<Real>(sums, panel, [&](int64_t i, Real* to, uint32_t kept) {
        const Real* from = by_query + i * kSide;
        if (kept == low_bits(kSide) && sums.col_stride == 1) {
          for (int64_t j = 0; j < kSide; j += kLanesOf<Real>) store(to + j, load(to + j) + load(from + j));
          return;
        }
        for (; kept != 0; kept &= kept - 1) to[lowest_bit(kept) * sums.col_stride] += from[lowest_bit(kept)];
      });
    }
  }

 private:
  Real* cell(int64_t panel) const { return cells_ + panel * kCell; }

  /// Calls `visit(row in the panel, address of its first key, kept keys)` where the operand has such a run.
  template <class T, class Visit>
  BW_HOST_DEVICE void for_each_run(const Operand& operand, int64_t panel, const Visit& visit) const {
    int32_t head = -1;
    Matrix matrix;
    for (int64_t i = 0; i < kSide; ++i) {
      const int64_t row = panel * kSide + i;
      const uint32_t kept = chunk_.kept(rows_, group_, row);
      if (kept == 0) continue;
      if (rows_.head[row] != head) matrix = operand.matrix(rows_.matrix(problem_, row));
      head = rows_.head[row];
      if (T* run = operand.locate<T>(matrix, rows_.query[row], chunk_.first_key[group_])) visit(i, run, kept);
    }
  }

  [[gnu::noinline]] void add_bias() const {
    const Operand& bias = problem_.bias.values;
    for (int64_t panel = 0; panel < rows_.panels; ++panel) {
      alignas(64) Real by_query[kCell] = {};
      Singles<Real>::with_element(problem_.bias.is_wide ? DType::kFloat32 : problem_.dtype, [&]<class T>() {
        for_each_run<T>(bias, panel, [&](int64_t i, const T* from, uint32_t kept) {
          T gathered[kSide] = {};
          const bool is_whole = kept == low_bits(kSide) && bias.col_stride == 1;
          for (; !is_whole && kept != 0; kept &= kept - 1) {
            gathered[lowest_bit(kept)] = from[lowest_bit(kept) * bias.col_stride];
          }
          for (int64_t j = 0; j < kSide; j += kLanesOf<Real>) {
            store(by_query + i * kSide + j, load((is_whole ? from : gathered) + j));
          }
        });
      });
      Real* scores = cell(panel);
      transpose_cell<Real>([&](int64_t i, int64_t j) { return load(by_query + i * kSide + j); },
                           [=](int64_t i, int64_t j, Simd<Real> added) {
                             store(scores + i * kSide + j, load(scores + i * kSide + j) + added);
                           });
    }
  }

  /// Calls `visit(score, index into the relative scores)` for each term of each kept pair.
  template <class Visit>
  [[gnu::noinline]] void for_each_relative(const Visit& visit) const {
    const RelativeScores& relative = problem_.relative;
    const int64_t matrices = int64_t{problem_.batches} * problem_.heads;
    for (int64_t row = 0; row < rows_.count; ++row) {
      Real* scores = cell(row / kSide) + row % kSide;
      const int64_t flat = rows_.flat(problem_, row);
      for (int index = 0; index < relative.count; ++index) {
        const RelativeScores::Term term = relative.terms[index];
        const int64_t position = relative.query_positions[index * matrices * problem_.queries + flat];
        const int64_t* key_positions = relative.key_positions + chunk_.first_key[group_] +
                                       (index * matrices + rows_.matrix(problem_, row)) * problem_.keys;
        for (uint32_t kept = chunk_.kept(rows_, group_, row); kept != 0; kept &= kept - 1) {
          const int32_t column = term.column(position, key_positions[lowest_bit(kept)]);
          if (column >= 0) visit(scores[lowest_bit(kept) * kSide], flat * relative.columns + column);
        }
      }
    }
  }

  [[gnu::noinline]] void mask() const {
    using Bits = Vector<uint16_t, kLanesOf<Real>>;
    for (int64_t row = 0; row < rows_.panels * kSide; row += kLanesOf<Real>) {
      auto bits = __builtin_convertvector(load_bytes<Bits>(chunk_.bits[group_] + row), Flags<Real>);
      Real* scores = cell(row / kSide) + row % kSide;
      for (int64_t key = 0; key < kSide; ++key, bits >>= 1) {
        store(scores + key * kSide, (bits & 1) != 0 ? load(scores + key * kSide) : splat(-kInfinity<Real>));
      }
    }
  }

  const AttentionProblem& problem_;
  const TileRows& rows_;
  const Chunk& chunk_;
  int64_t group_;
  Real* cells_;
};

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
