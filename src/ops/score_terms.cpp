#include "ops/score_terms.h"

#include "core/attention_steps.h"
#include "core/shapes.h"
#include "ops/checks.h"

namespace brickwork {
namespace {

constexpr int kRank = 4;
/// Keeps the rows of the relative scores aligned for the product kernels.
constexpr int kColumnMultiple = 4;

/// With four axes, and a stride of 0 along those of size 1.
TensorView broadcastable(TensorView view) {
  view.shape = padded_to(view.shape, kRank);
  view.strides = padded_to(view.strides, kRank);
  for (int axis = 0; axis < kRank; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;
  }
  return view;
}

/// From a flat index into `shape` to an offset in `view`, which broadcasts to it.
DigitMap<kRank> offsets_in(const TensorView& view, const Dims& shape) {
  const Dims strides = broadcastable(view).strides;
  const Dims sizes = padded_to(shape, kRank);
  DigitMap<kRank> map;
  for (int axis = kRank - 1; axis >= 0; --axis) map.add_axis(sizes[axis], strides[axis]);
  return map;
}

Floats floats_of(const TensorView& view, const Dims& shape) {
  return {view.data, view.dtype, offsets_in(view, shape)};
}

/// Four axes, with transposition applied.
TensorView dense_bias(const TensorView& values, bool transposed) {
  return transposed ? broadcastable(values).transposed() : broadcastable(values);
}

}  // namespace

void sum_floats(const Call& call, const TensorView& from, const TensorView& to, bool increases) {
  const Dims kept = padded_to(to.shape, kRank);
  Dims summed = padded_to(from.shape, kRank);
  for (int axis = 0; axis < kRank; ++axis) {
    if (kept[axis] != 1) summed[axis] = 1;
  }
  const SumFloats step{floats_of(from, kept),    floats_of(to, kept), kept.product(),
                       offsets_in(from, summed), summed.product(),    increases};
  call.for_each(step.items(), step);
}

ScoreTerms::ScoreTerms(const Call& call, const AttentionInputs& inputs, AttentionProblem& problem)
    : call_(call), inputs_(inputs), problem_(problem), wide_(wide_of(problem.dtype)) {
  if (inputs.bias) prepare_bias(*inputs.bias);
  if (!inputs.relative.empty()) prepare_relative();
}

TensorView ScoreTerms::scratch(const Dims& shape, DType dtype) {
  buffers_.push_back(call_.allocate(Dims{shape.product(), element_size(dtype)}.product()));
  return TensorView::contiguous(buffers_.back().get(), dtype, shape, call_.device);
}

TensorView ScoreTerms::zeros(const Dims& shape) {
  const TensorView view = scratch(shape, wide_);
  call_.clear(view.data, shape.product() * element_size(wide_));
  return view;
}

void ScoreTerms::prepare_bias(BlockView bias) {
  if (!bias.layout) bias = dense_bias(bias.values, bias.is_transposed);
  if (bias.values.dtype != problem_.dtype && bias.values.dtype != wide_) {
    Dims distinct = bias.values.shape;
    for (int axis = 0; axis < distinct.rank() && !bias.layout; ++axis) {
      if (bias.values.strides[axis] == 0) distinct[axis] = lesser<int64_t>(distinct[axis], 1);
    }
    TensorView original = bias.values;
    original.shape = distinct;
    bias.values = scratch(distinct, wide_);
    sum_floats(call_, original, bias.values);
    if (!bias.layout) bias.values = broadcastable(bias.values);
  }
  problem_.bias = {.present = true,
                   .values = make_operand(bias, {{problem_.batches, problem_.heads}}),
                   .is_wide = bias.values.dtype == wide_};
}

TensorView ScoreTerms::start_bias_sums(const Dims& shape, const TensorView& gradient) {
  constexpr int kVectorBytes = 16;
  // The gradient may be as large as all scores, so a second copy would cost more than the kernels.
  if (gradient.dtype == wide_ && padded_to(gradient.shape, shape.rank()) == shape &&
      gradient.is_contiguous() && reinterpret_cast<std::uintptr_t>(gradient.data) % kVectorBytes == 0) {
    call_.clear(gradient.data, shape.product() * element_size(wide_));
    return TensorView::contiguous(gradient.data, wide_, shape, call_.device);
  }
  return bias_sums_.emplace(zeros(shape));
}

/// A bias for whole rows moves only their log-sum-exp. Adding up its pairs would leave their rounding.
void ScoreTerms::find_row_bias_gradient(bool is_transposed) {
  const TensorView sums = zeros({problem_.batches, problem_.heads, problem_.queries, 1});
  bias_sums_ = is_transposed ? sums.transposed() : sums;
  if (problem_.grad_lse == nullptr) return;
  const auto given = [&](const void* data, DType dtype, const Dims& shape) {
    return TensorView::contiguous(const_cast<void*>(data), dtype, shape, call_.device);
  };
  sum_floats(call_, given(problem_.grad_lse, DType::kFloat32, sums.shape), sums);
  const TensorView statistics = given(problem_.statistics, wide_, {sums.shape.product(), 2});
  call_.for_each(sums.shape.product(),
                 ClearEmptyRows{floats_of(sums, sums.shape), floats_of(statistics, statistics.shape), 1});
}

void ScoreTerms::start_bias_gradient(const BlockView& bias, const TensorView& gradient) {
  if (!bias.layout && dense_bias(bias.values, bias.is_transposed).shape[-1] == 1) {
    find_row_bias_gradient(bias.is_transposed);
    return;
  }
  const Dims all_heads = {problem_.batches, problem_.heads};
  BlockView sums = bias;
  if (bias.layout) {
    sums.values = start_bias_sums(bias.values.shape, gradient);
  } else {
    Dims shape = dense_bias(bias.values, bias.is_transposed).shape;
    // Sums along one line are small, so every head gets its own, and they meet in a fixed order.
    if (shape[-2] != problem_.queries) shape = with_matrix(all_heads, 1, problem_.keys);
    sums = start_bias_sums(shape, bias.is_transposed ? gradient.transposed() : gradient);
    if (shape[-2] != problem_.queries) sums.values.strides[-2] = 0;
    if (bias_sums_ && bias.is_transposed) bias_sums_ = bias_sums_->transposed();
  }
  const Dims own_heads = padded_to(batch_of(sums.shape()), 2);
  problem_.bias.wants_gradient = true;
  problem_.bias.sums = make_operand(sums, {all_heads});
  problem_.bias.batches_share_sums = own_heads[0] != all_heads[0];
  problem_.bias.heads_share_sums = own_heads[1] != all_heads[1];
}

void ScoreTerms::multiply(const TensorView& a, const TensorView& b, const TensorView& out) const {
  Context context = call_.context;
  // TF32 holds every half-type number exactly.
  context.allow_tf32 = context.allow_tf32 || problem_.dtype != wide_;
  matmul(a, b, out, context);
}

TensorView ScoreTerms::rows_of_term(TensorView tables, std::size_t term) const {
  const int64_t first = problem_.relative.terms[term].first_column;
  tables.data = static_cast<char*>(tables.data) + first * tables.strides[2] * element_size(wide_);
  tables.shape[2] = inputs_.relative[term].table.shape[2];
  return tables;
}

const int64_t* ScoreTerms::gather_positions(bool of_queries) {
  const Dims shape = {problem_.batches, problem_.heads, of_queries ? problem_.queries : problem_.keys};
  auto* all = static_cast<int64_t*>(scratch({problem_.relative.count, shape.product()}, DType::kInt64).data);
  int64_t* out = all;
  for (const RelativeTerm& term : inputs_.relative) {
    const TensorView& positions = of_queries ? term.query_positions : term.key_positions;
    const std::optional<TensorView>& valid = of_queries ? term.query_valid : term.key_valid;
    call_.for_each(shape.product(), WritePositions{positions.data, positions.dtype == DType::kInt64,
                                                   offsets_in(positions, shape),
                                                   valid ? static_cast<const uint8_t*>(valid->data) : nullptr,
                                                   offsets_in(valid.value_or(positions), shape), out});
    out += shape.product();
  }
  return all;
}

void ScoreTerms::prepare_relative() {
  RelativeScores& relative = problem_.relative;
  Dims table_batch = {1, 1};
  for (const RelativeTerm& term : inputs_.relative) {
    relative.terms[relative.count++] = {term.lowest, term.highest, relative.columns};
    relative.columns += static_cast<int32_t>(term.table.shape[2]);
    for (const int axis : {0, 1}) table_batch[axis] = greater(table_batch[axis], term.table.shape[axis]);
  }
  relative.columns = static_cast<int32_t>(round_up(relative.columns, kColumnMultiple));
  relative.query_positions = gather_positions(true);
  relative.key_positions = gather_positions(false);

  tables_ = zeros(with_matrix(table_batch, relative.columns, problem_.dim));
  for (std::size_t i = 0; i < inputs_.relative.size(); ++i) {
    sum_floats(call_, inputs_.relative[i].table, rows_of_term(tables_, i));
  }
  q_ = scratch(inputs_.q.shape, wide_);
  sum_floats(call_, inputs_.q, q_);
  const TensorView scores =
      scratch({problem_.batches, problem_.heads, problem_.queries, relative.columns}, wide_);
  multiply(q_, tables_.transposed(), scores);
  relative.scores = scores.data;
}

void ScoreTerms::start_gradients(const AttentionGradients& gradients) {
  if (inputs_.bias && gradients.bias) start_bias_gradient(*inputs_.bias, *gradients.bias);
  if (inputs_.relative.empty()) return;
  relative_sums_ = zeros({problem_.batches, problem_.heads, problem_.queries, problem_.relative.columns});
  problem_.relative.sums = relative_sums_.data;
}

void ScoreTerms::finish_gradients(const AttentionGradients& gradients, const TensorView& statistics) {
  if (gradients.bias && bias_sums_) sum_floats(call_, *bias_sums_, *gradients.bias);
  if (inputs_.relative.empty()) return;
  if (!gradients.tables.empty()) {
    call_.for_each(q_.shape.product(), ClearEmptyRows{floats_of(q_, q_.shape),
                                                      floats_of(statistics, statistics.shape), problem_.dim});
    const TensorView grad_tables = scratch(tables_.shape, wide_);
    multiply(relative_sums_.transposed(), q_, grad_tables);
    for (std::size_t i = 0; i < gradients.tables.size(); ++i) {
      sum_floats(call_, rows_of_term(grad_tables, i), gradients.tables[i]);
    }
  }
  // The copy of q has served, and now takes its gradient through the tables.
  multiply(relative_sums_, tables_, q_);
  sum_floats(call_, q_, gradients.q, true);
}

}  // namespace brickwork
