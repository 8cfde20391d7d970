// What the forward pass has summed up for a tile so far.
#pragma once

#include "cpu/simd/attention_scores.h"

namespace brickwork::cpu::BRICKWORK_TIER::attending {

/// Passes over NaN, which reaches the sum by way of its weight.
template <class Value>
BW_HOST_DEVICE Value higher(Value highest, Value score) {
  return score > highest ? score : highest;
}

/// What to subtract from scores. Where all are -inf, their weights must come out as 0.
template <class Real>
BW_HOST_DEVICE Simd<Real> shift_for(Simd<Real> highest) {
  return highest == -kInfinity<Real> ? Simd<Real>{} : highest;
}

/// A view of `AttentionPlan::state_bytes`. The weights in `sums` and `out` are e^(s - highest).
template <class Real>
struct RunningResults {
  static_assert(2 * kMaxRows <= kCell);

  int64_t panels;
  int64_t value_cells;
  Real* highest;
  Real* sums;
  /// Transposed, as [value cells, panels] cells.
  Real* out;

  RunningResults(const AttentionPlan& plan, const TileRows& rows, std::byte* state)
      : panels(rows.panels),
        value_cells(plan.value_cells),
        highest(reinterpret_cast<Real*>(state)),
        sums(highest + kMaxRows),
        out(highest + kCell) {}

  void clear() const {
    __builtin_memset(out, 0, value_cells * panels * kCell * sizeof(Real));
    for (int64_t row = 0; row < panels * kSide; row += kLanesOf<Real>) {
      store(highest + row, splat(-kInfinity<Real>));
      store(sums + row, Simd<Real>{});
    }
  }

  void merge(const RunningResults& other) const {
    for (int64_t row = 0; row < panels * kSide; row += kLanesOf<Real>) {
      const Simd<Real> both = higher(load(highest + row), load(other.highest + row));
      const Simd<Real> own_factor = weight_of<Real>(load(highest + row) - shift_for<Real>(both));
      const Simd<Real> other_factor = weight_of<Real>(load(other.highest + row) - shift_for<Real>(both));
      store(highest + row, both);
      store(sums + row, load(sums + row) * own_factor + load(other.sums + row) * other_factor);
      for (int64_t col = 0; col < value_cells * kSide; ++col) {
        const int64_t at = (col / kSide * panels + row / kSide) * kCell + col % kSide * kSide + row % kSide;
        store(out + at, load(out + at) * own_factor + load(other.out + at) * other_factor);
      }
    }
  }

  void write(const AttentionProblem& problem, const TileRows& rows) const {
    auto* statistics = static_cast<RowStatistics<Real>*>(problem.statistics);
    Real factors[kMaxRows];
    for (int64_t row = 0; row < rows.count; ++row) {
      const Real sum = rows.is_live(row) ? sums[row] : 0;
      factors[row] = sum == 0 ? 0 : 1 / sum;
      if (statistics == nullptr && problem.lse == nullptr) continue;
      const Real shift = sum == 0 ? 0 : highest[row];
      const Real log_sum = sum == 0 ? -kInfinity<Real> : static_cast<Real>(__builtin_log(sum));
      if (statistics != nullptr) statistics[rows.flat(problem, row)] = {shift, log_sum};
      if (problem.lse != nullptr) problem.lse[rows.flat(problem, row)] = static_cast<float>(shift + log_sum);
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      void* list[kSide];
      unpack_rows(out + panel * kCell, panels, true, factors + panel * kSide,
                  rows.panel_of(problem, problem.out, problem.value_dim, panel, kWholePanel, list));
    }
  }
};

}  // namespace brickwork::cpu::BRICKWORK_TIER::attending
