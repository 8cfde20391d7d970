// What attention hands to a back end.
//
// With s = scale q k^T + bias + relative, and -inf for dropped pairs: p = softmax(s), w = dropout(p) and
// out = w v. Backward, with delta = rowsum(grad_out * out) - grad_lse:
//   grad_v = w^T grad_out;  ds = p * (dropout(grad_out v^T) - delta);
//   grad_q = scale ds k;  grad_k = scale ds^T q.
// "Wide" is the type that sums are kept in: double for float64, else float.
#pragma once

#include <limits>

#include "brickwork/attention.h"
#include "core/dropout.h"
#include "core/pattern_index.h"

namespace brickwork {

/// [batch, heads, tokens, width], with a stride of 1 along the last axis and none negative. On a GPU the
/// address and the other strides are multiples of 16 bytes, and a kernel may write up to the next such
/// multiple after each row of an output.
struct HeadTensor {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  /// On a GPU only: each run of kPanel tokens, though it starts where the strides say, holds squares of that
  /// size.
  bool in_panels = false;

  static constexpr int kPanel = 64;

  /// Inside a panel, and from one to the next along a row.
  BW_HOST_DEVICE int64_t row_pitch() const { return in_panels ? kPanel : token_stride; }
  BW_HOST_DEVICE int32_t column_offset(int32_t column) const {
    return in_panels ? column + (column & -kPanel) * (kPanel - 1) : column;
  }

  template <class T>
  BW_HOST_DEVICE T* at(int64_t batch, int64_t head, int32_t token, int32_t column) const {
    return row<T>(batch, head, token & -kPanel) + (token & (kPanel - 1)) * row_pitch() +
           column_offset(column);
  }

  template <class T>
  BW_HOST_DEVICE T* row(int64_t batch, int64_t head, int64_t token) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

/// p = exp((s - shift) - log_sum). One sum of the two would lose log_sum beside huge scores. `shift` is
/// finite and near the row's largest score, unless that is NaN or +inf; an empty row has a log_sum of -inf.
template <class Wide>
struct alignas(2 * sizeof(Wide)) RowStatistics {
  Wide shift;
  Wide log_sum;
};

/// Which pairs attend.
struct KeptPairs {
  /// Its `partial_rows` and `bits` exist only if `has_partial`.
  PatternIndex pattern;
  bool has_partial = false;
  /// Head h of batch b has matrix b * batch_step + h / heads_per_matrix.
  int32_t batch_step = 0;
  int32_t heads_per_matrix = 1;
  /// Pairs with key - query above this are dropped. It is `keys` without `causal`.
  int32_t diagonal = 0;

  const void* lengths = nullptr;
  bool lengths_are_int64 = false;
  int64_t lengths_stride = 0;

  BW_HOST_DEVICE Matrix matrix(int32_t batch, int32_t head) const {
    return pattern.matrix(int64_t{batch} * batch_step + head / heads_per_matrix);
  }

  /// How many of `tokens` queries or keys take part.
  BW_HOST_DEVICE int32_t live(int32_t batch, int32_t tokens) const {
    if (lengths == nullptr) return tokens;
    const int64_t at = batch * lengths_stride;
    const int64_t length = lengths_are_int64 ? static_cast<const int64_t*>(lengths)[at]
                                             : static_cast<const int32_t*>(lengths)[at];
    return static_cast<int32_t>(clamped<int64_t>(length, 0, tokens));
  }
};

/// The problem's batch of both operands is batch * heads + head.
struct AttentionBias {
  bool present = false;
  /// Queries by keys, with any strides, 0 where they broadcast, and element alignment.
  Operand values;
  /// Otherwise the values have the problem's dtype.
  bool is_wide = false;

  /// Backward: add ds of the kept pairs to `sums`, which is Wide and starts at 0.
  bool wants_gradient = false;
  /// If dense, one of its two strides may be 0, and each head of each batch then has its own matrix.
  Operand sums;
  /// Whether batches, or heads, add to the same matrix.
  bool batches_share_sums = false;
  bool heads_share_sums = false;
};

/// The relative terms, with q already multiplied by their tables.
struct RelativeScores {
  static constexpr int64_t kInvalid = std::numeric_limits<int64_t>::min();

  struct Term {
    int64_t lowest;
    int64_t highest;
    int32_t first_column;

    /// Of `scores`, for one pair of positions; negative if the term adds nothing.
    BW_HOST_DEVICE int32_t column(int64_t query_position, int64_t key_position) const {
      // Unsigned, so that an invalid position may wrap around and needs no branch.
      const auto distance =
          static_cast<int64_t>(static_cast<uint64_t>(query_position) - static_cast<uint64_t>(key_position));
      const int32_t found = first_column + static_cast<int32_t>(clamped(distance, lowest, highest) - lowest);
      return ((query_position == kInvalid) | (key_position == kInvalid)) ? -1 : found;
    }
  };

  int count = 0;
  Term terms[RelativeTerm::kMaxCount] = {};
  /// [count, batch * heads, queries] and [count, batch * heads, keys].
  const int64_t* query_positions = nullptr;
  const int64_t* key_positions = nullptr;
  /// Wide [batch * heads, queries, columns]. Backward: add ds of the kept pairs to `sums`, which starts at 0.
  const void* scores = nullptr;
  void* sums = nullptr;
  int32_t columns = 0;
};

/// There is at least one query. `keys`, `dim` and `value_dim` may be 0. batches * heads is below 2^31, and
/// the token counts are at most kMaxTokens.
struct AttentionProblem {
  static constexpr int32_t kMaxTokens = 1 << 29;

  DType dtype = DType::kFloat32;
  int32_t batches = 0;
  int32_t heads = 0;
  int32_t key_heads = 0;
  int32_t queries = 0;
  int32_t keys = 0;
  int32_t dim = 0;
  int32_t value_dim = 0;
  double scale = 1.0;

  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  HeadTensor out;
  /// RowStatistics [batch * heads, queries]. Both may be null in the forward pass.
  void* statistics = nullptr;
  float* lse = nullptr;

  KeptPairs kept;
  AttentionBias bias;
  RelativeScores relative;
  Dropout dropout;

  /// Backward only. Kernels write all of the three gradients.
  HeadTensor grad_out;
  /// Contiguous [batch * heads, queries], or null.
  const float* grad_lse = nullptr;
  HeadTensor grad_q;
  HeadTensor grad_k;
  HeadTensor grad_v;

  /// Heads for each key head.
  BW_HOST_DEVICE int32_t group() const { return heads / key_heads; }
};

}  // namespace brickwork
