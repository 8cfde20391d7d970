// Far from the diagonal, all pairs of a warp's step clamp to one column of a relative term. That is found
// from a few positions, and saves working out each pair's column.
#pragma once

#include "cuda/sm90/attention_consumer.cuh"

namespace brickwork::cuda::sm90 {

/// For a whole warp, in the current step. A lane looks at its two rows, and at two streamed tokens, which it
/// shares with the other groups.
template <class Config>
class FarTerm {
  using Consumer = AttentionConsumer<Config>;
  using Scores = typename Consumer::Scores;
  static constexpr bool kByKeys = Config::kByKeys;

 public:
  /// `own` has the query's head.
  __device__ __forceinline__ FarTerm(const Consumer& consumer, const Tile& own, int term)
      : p_(consumer.params.problem),
        matrix_(own.batch * p_.heads + own.head),
        own_(own.first_token + row_at(0)),
        streamed_(consumer.channels.message().tokens[lane_group() / 2] + lane_group() % 2 * 8 + col_at(0)) {
    const RelativeScores& relative = p_.relative;
    const int64_t line = int64_t{term} * p_.batches * p_.heads + matrix_;
    const auto position = [&](bool of_key, int32_t token) {
      const int32_t tokens = of_key ? p_.keys : p_.queries;
      return (of_key ? relative.key_positions
                     : relative.query_positions)[line * tokens + min(token, tokens - 1)];
    };
    const int64_t rows[] = {position(kByKeys, own_), position(kByKeys, own_ + 8)};
    const int64_t columns[] = {position(!kByKeys, streamed_), position(!kByKeys, streamed_ + 1)};
    // If the other rows lie between these two, so do their columns.
    const int64_t ends[] = {uniform(rows[0]), __shfl_sync(kAllLanes, rows[1], kWarpSize - 1)};
    int32_t lowest = INT32_MAX;
    int32_t highest = INT32_MIN;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int32_t column = kByKeys ? relative.terms[term].column(columns[i / 2], ends[i % 2])
                                     : relative.terms[term].column(ends[i % 2], columns[i / 2]);
      lowest = min(lowest, column);
      highest = max(highest, column);
    }
    const bool counts = consumer.present().has(lane_group() / 2);
    const bool is_between = lesser(rows[0], rows[1]) >= ends[0] && greater(rows[0], rows[1]) <= ends[1];
    lowest = __reduce_min_sync(kAllLanes, !is_between ? -1 : counts ? lowest : INT32_MAX);
    column_ = lowest == __reduce_max_sync(kAllLanes, counts ? highest : INT32_MIN) ? lowest : -1;
  }

  /// Otherwise the other methods do not apply.
  __device__ bool is_far() const { return column_ >= 0; }

  /// To the scores whose bits are set in `kept`.
  __device__ __forceinline__ void add(Scores& scores, uint32_t kept) const {
    float terms[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int32_t query = min(kByKeys ? streamed_ + i : own_ + 8 * i, p_.queries - 1);
      terms[i] = static_cast<const float*>(p_.relative.scores)[offset_of(query)];
    }
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) {
      const float term =
          kByKeys ? __shfl_sync(kAllLanes, terms[i % 2], (i & -4) + lane_member()) : terms[row_slot(i)];
      scores[i] += (kept >> i & 1U) != 0 ? term : 0;
    }
  }

  /// For the pass that owns queries.
  __device__ __forceinline__ void add_gradients(const Scores& gradients, uint32_t kept, float factor) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) sums[row_slot(i)] += (kept >> i & 1U) != 0 ? gradients[i] : 0;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float sum = row_sum(sums[slot]) * factor;
      if (lane_member() == 0 && sum != 0)
        atomicAdd(static_cast<float*>(p_.relative.sums) + offset_of(own_ + 8 * slot), sum);
    }
    // Other lanes may add to the same addresses next.
    __syncwarp();
  }

 private:
  __device__ int64_t offset_of(int32_t query) const {
    return (int64_t{matrix_} * p_.queries + query) * p_.relative.columns + column_;
  }

  const AttentionProblem& p_;
  int32_t matrix_;
  /// This lane's first token of each side.
  int32_t own_;
  int32_t streamed_;
  int32_t column_;
};

}  // namespace brickwork::cuda::sm90
