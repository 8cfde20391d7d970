// One query's entries in CellTerms.
#pragma once

#include "cuda/sm90/attention_channels.cuh"

namespace brickwork::cuda::sm90 {

struct RowOffsets {
  float score = -INFINITY;
  float gradient = 0;

  __device__ static RowOffsets read(const CellTerms& terms, int row) {
    return {terms.score_offsets[row], terms.gradient_offsets[row]};
  }

  __device__ void write(CellTerms& terms, int row) const {
    terms.score_offsets[row] = score;
    terms.gradient_offsets[row] = gradient;
  }

  /// Completes them with the row's sum of out * grad_out.
  __device__ RowOffsets less(float dot, const AttentionParams& params) const {
    return {score, score == -INFINITY ? 0 : __fdividef(gradient - dot, params.dropout_factor)};
  }
};

/// What the statistics and the gradient of the log-sum-exp give. A row whose exponents are too large gets
/// NaN, which calls for a repair.
__device__ __forceinline__ RowOffsets given_offsets(const AttentionParams& params, int32_t batch,
                                                    int32_t head, int32_t query, bool is_live) {
  const AttentionProblem& p = params.problem;
  RowOffsets offsets;
  if (!is_live) return offsets;
  const int64_t place = (int64_t{batch} * p.heads + head) * p.queries + query;
  const auto statistics = static_cast<const RowStatistics<float>*>(p.statistics)[place];
  if (p.grad_lse != nullptr) offsets.gradient = p.grad_lse[place];
  if (statistics.log_sum != -INFINITY) {
    const float log_sum = (statistics.shift + statistics.log_sum) * kLog2E;
    offsets.score = fabsf(log_sum) <= kLargestExponent ? __fdividef(-log_sum, params.scale) : NAN;
  }
  return offsets;
}

}  // namespace brickwork::cuda::sm90
