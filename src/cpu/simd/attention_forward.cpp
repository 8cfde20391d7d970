// The forward pass of one tile of queries, transposed. For each chunk of keys:
//   s^T = scale k q^T;  raise the shifts to the new maxima;  out^T = e^(old - new shift) out^T + v^T e^(s -
//   shift)^T
#include "cpu/simd/attention_scores.h"

namespace brickwork::cpu {
namespace BRICKWORK_TIER::attending {
namespace {

template <class Format>
class Forward {
  using Real = typename Format::Real;
  using Word = typename Format::Word;
  static constexpr int64_t kWords = kCellWords<Format>;

 public:
  Forward(const AttentionProblem& problem, const AttentionPlan& plan, const QueryTile& tile,
          std::byte* scratch)
      : problem_(problem), plan_(plan), rows_(problem, tile) {
    CellArena arena(scratch);
    queries_ = arena.take<Word>(plan.dim_cells * rows_.panels, kWords);
    out_ = arena.take<Real>(plan.value_cells * rows_.panels);
    scores_ = arena.take<Real>(kChunk * rows_.panels);
    if constexpr (Format::kPairs) {
      weights_ = arena.take<Word>(kChunk * rows_.panels, kWords);
    } else {
      weights_ = scores_;
    }
    keys_ = arena.take<Word>(greater(plan.dim_cells, kChunk * plan.value_cells), kWords);
  }

  void run() {
    __builtin_memset(out_, 0, plan_.value_cells * rows_.panels * kCell * sizeof(Real));
    for (int64_t row = 0; row < rows_.panels * kSide; ++row) {
      highest_[row] = -kInfinity<Real>;
      sums_[row] = 0;
    }
    KeyWalk walk(problem_, rows_, 0, problem_.keys);
    if (walk.upcoming().count > 0) pack_queries();
    while (walk.upcoming().count > 0) attend(walk);
    write_results();
  }

 private:
  void pack_queries() {
    void* list[kMaxRows];
    rows_.list_rows(problem_, problem_.q, list, [&](int64_t row) { return rows_.is_live(row); });
    for (int64_t panel = 0; panel < rows_.panels; ++panel) {
      pack_rows<Format, Packing::kTransposed>({problem_.dtype, problem_.dim, list + panel * kSide},
                                              queries_ + panel * kWords, rows_.panels);
    }
  }

  void attend(KeyWalk& walk) {
    const Chunk& chunk = walk.advance();
    const int64_t panels = rows_.panels;
    upcoming_.clear();
    walk.announce(problem_.k, problem_.dim, upcoming_);
    walk.announce(problem_.v, problem_.value_dim, upcoming_);

    for (int64_t group = 0; group < chunk.count; ++group) {
      Real* scores = scores_ + group * panels * kCell;
      pack_rows<Format, Packing::kLines>(walk.keys_of(problem_.k, problem_.dim, chunk.first_key[group]),
                                         keys_);
      multiply<Format, Product::kScores>(
          {keys_, 1, queries_, scores, plan_.dim_cells, panels, static_cast<Real>(problem_.scale)},
          upcoming_);
      GroupScores<Real>(problem_, rows_, chunk, group, scores).complete();
    }
    for (int64_t row = 0; row < panels * kSide; row += kLanesOf<Real>) {
      if (problem_.dropout.active) {
        weigh<DropoutLanes<Real>>(chunk, row);
      } else {
        weigh<NoDropout>(chunk, row);
      }
    }
    for (int64_t group = 0; group < chunk.count; ++group) {
      pack_rows<Format, Packing::kSteps>(walk.keys_of(problem_.v, problem_.value_dim, chunk.first_key[group]),
                                         keys_ + group * kWords, kChunk);
    }
    for (int64_t cell = 0; cell < plan_.value_cells; ++cell) {
      multiply<Format, Product::kOverKeys>({keys_ + cell * kChunk * kWords, 1, weights_,
                                            out_ + cell * panels * kCell, chunk.count, panels, 1, factors_},
                                           upcoming_);
    }
  }

  /// Passes over NaN, which reaches the sum by way of its weight.
  static Simd<Real> higher(Simd<Real> highest, Simd<Real> score) { return score > highest ? score : highest; }

  /// Turns the scores of one vector of rows into weights.
  template <class Drop>
  void weigh(const Chunk& chunk, int64_t row) {
    const int64_t first = row / kSide * kCell + row % kSide;
    const int64_t pitch = rows_.panels * kCell;
    const Real* const scores = scores_;
    Word* const weights = weights_;
    const Simd<Real> before = load(highest_ + row);
    Simd<Real> even = before;
    Simd<Real> odd = before;
    for (int64_t group = 0; group < chunk.count; ++group) {
#pragma GCC unroll 8
      for (int64_t key = 0; key < kSide; key += 2) {
        even = higher(even, load(scores + first + group * pitch + key * kSide));
        odd = higher(odd, load(scores + first + group * pitch + (key + 1) * kSide));
      }
    }
    const Simd<Real> highest = higher(even, odd);
    const Simd<Real> shift = highest == -kInfinity<Real> ? Simd<Real>{} : highest;
    const Simd<Real> factor = weight_of<Real>(before - shift);
    [[maybe_unused]] const Drop drop(problem_, rows_, row);
    Simd<Real> sum{};
    for (int64_t group = 0; group < chunk.count; ++group) {
#pragma GCC unroll 2
      for (int64_t key = 0; key < kSide; key += 2) {
        const int64_t at = first + group * pitch + key * kSide;
        even = weight_of<Real>(load(scores + at) - shift);
        odd = weight_of<Real>(load(scores + at + kSide) - shift);
        sum += even + odd;
        if constexpr (!std::is_same_v<Drop, NoDropout>) {
          even *= drop.factors(chunk.first_key[group] + key);
          odd *= drop.factors(chunk.first_key[group] + key + 1);
        }
        Format::put_steps(weights, at, even, odd);
      }
    }
    store(highest_ + row, highest);
    store(factors_ + row, factor);
    store(sums_ + row, load(sums_ + row) * factor + sum);
  }

  void write_results() {
    auto* statistics = static_cast<RowStatistics<Real>*>(problem_.statistics);
    for (int64_t row = 0; row < rows_.count; ++row) {
      const Real sum = rows_.is_live(row) ? sums_[row] : 0;
      factors_[row] = sum == 0 ? 0 : 1 / sum;
      if (statistics == nullptr && problem_.lse == nullptr) continue;
      const Real shift = sum == 0 ? 0 : highest_[row];
      const Real log_sum = sum == 0 ? -kInfinity<Real> : static_cast<Real>(__builtin_log(sum));
      if (statistics != nullptr) statistics[rows_.flat(problem_, row)] = {shift, log_sum};
      if (problem_.lse != nullptr)
        problem_.lse[rows_.flat(problem_, row)] = static_cast<float>(shift + log_sum);
    }
    void* list[kMaxRows];
    rows_.list_rows(problem_, problem_.out, list, [](int64_t) { return true; });
    for (int64_t panel = 0; panel < rows_.panels; ++panel) {
      unpack_rows<Format>(out_ + panel * kCell, rows_.panels, true, factors_ + panel * kSide,
                          {problem_.dtype, problem_.value_dim, list + panel * kSide});
    }
  }

  const AttentionProblem& problem_;
  const AttentionPlan& plan_;
  const TileRows rows_;
  Upcoming upcoming_;
  Word* queries_;
  Real* out_;
  Real* scores_;
  Word* weights_;
  /// One group of k, and then a chunk of v.
  Word* keys_;
  alignas(64) Real highest_[kMaxRows];
  alignas(64) Real sums_[kMaxRows];
  alignas(64) Real factors_[kMaxRows];
};

}  // namespace
}  // namespace BRICKWORK_TIER::attending

template <>
void attention_task<BRICKWORK_TIER::kTier>(const AttentionProblem& problem, const AttentionPlan& plan,
                                           const QueryTile& tile, std::byte* scratch) {
  using namespace BRICKWORK_TIER::attending;
  with_format(problem.dtype, [&]<class Format>() { Forward<Format>(problem, plan, tile, scratch).run(); });
}

}  // namespace brickwork::cpu
