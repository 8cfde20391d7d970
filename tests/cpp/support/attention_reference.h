// Attention in float64, pair by pair, with a tolerance for every element.
#pragma once

#include "support/attention_case.h"

namespace brickwork::test {

struct RelativeValues {
  Values table;
  std::vector<int64_t> query_positions;
  std::vector<int64_t> key_positions;
  std::vector<int64_t> query_valid;
  std::vector<int64_t> key_valid;
};

/// The numbers that a case drew.
struct AttentionValues {
  Values q;
  Values k;
  Values v;
  Values grad_out;
  Values grad_lse;
  Values bias;
  std::vector<RelativeValues> relative;
  /// With the case's `mask_batch`.
  std::optional<Grid> blocks;
  std::optional<Grid> pairs;
  std::optional<Grid> dropout_mask;
};

/// out, lse, and the gradients of q, k, v, the bias if it wants one, and each table. The gradients are those
/// that follow from `rounded_out`, as the backward pass is handed that.
std::vector<Expected> reference_attention(const AttentionCase& test, const AttentionValues& values,
                                          const Values& rounded_out);

}  // namespace brickwork::test
