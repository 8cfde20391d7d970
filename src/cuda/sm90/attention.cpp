// Turns the plans of the Hopper attention passes into parameters, and launches them.
#include "cuda/sm90/attention.h"

#include <numbers>

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

ScoreMatrix score_matrix(const AttentionProblem& p, const Operand& operand, int element_bytes) {
  // The batch map is linear in both.
  const auto batch_stride = static_cast<uint32_t>(p.batches > 1 ? operand.batch(p.heads) : 0);
  const auto head_stride = static_cast<uint32_t>(p.heads > 1 ? operand.batch(1) : 0);
  const auto first = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(operand.data) / element_bytes);
  const int64_t starts = operand.sparse ? operand.block_stride : batch_stride | head_stride | p.keys;
  return {.data = operand.data,
          .batch_stride = batch_stride,
          .head_stride = head_stride,
          .row_stride = static_cast<uint32_t>(operand.row_stride),
          .col_stride = static_cast<uint32_t>(operand.col_stride),
          .has_pairs = operand.col_stride == 1 && (first | starts | operand.row_stride) % 2 == 0};
}

/// The passes of one direction, and their scratch.
class Launcher {
 public:
  Launcher(const Queue& queue, const AttentionProblem& problem, bool backward)
      : queue_(queue),
        p_(problem),
        backward_(backward),
        has_one_pass_(backward && suits_one_pass(queue, problem)),
        by_queries_(has_one_pass_ ? TileSchedule{} : plan(first_pass())),
        by_keys_(backward ? plan(Pass::kKeyGradients) : TileSchedule{}),
        banded_(backward ? TileSchedule{} : plan_for_bands(problem, by_queries_)) {
    scratch_ = queue.allocate(carve(nullptr));
    carve(scratch_.get());
  }

  Sequels run() const {
    if (is_ordered()) order_tiles(queue_, p_, by_queries_, backward_ ? by_keys_ : banded_, backward_);
    if (has_one_pass_) {
      const AttentionParams params = params_of(Pass::kKeyGradients);
      prepare_query_sums(queue_, params);
      with_instance(p_, [&]<DType kDType, int kDim>() { launch_only_pass<kDType, kDim>(queue_, params); });
      round_query_sums(queue_, params);
    } else {
      const AttentionParams first = params_of(first_pass());
      launch(first_pass(), first);
      if (by_queries_.scattered.is_possible()) attend_if_scattered(queue_, first);
      if (backward_) launch(Pass::kKeyGradients, params_of(Pass::kKeyGradients));
    }
    return {{{repair_flags_, flag_count(), {by_queries_.parts, banded_.parts}},
             {repair_flags_, flag_count(), {by_keys_.parts}}},
            scratch_};
  }

 private:
  Pass first_pass() const { return backward_ ? Pass::kQueryGradient : Pass::kForward; }
  bool is_ordered() const { return by_queries_.is_ordered || by_keys_.is_ordered; }
  int flag_count() const { return by_queries_.thread_blocks + by_keys_.thread_blocks; }
  int block_size() const { return p_.kept.pattern.kept.block_size(); }
  int32_t query_cells() const { return static_cast<int32_t>(ceil_div(p_.queries, kCellTokens)); }

  TileSchedule plan(Pass pass) const {
    return plan_attention(p_, pass, device_facts(queue_.device.index).multiprocessors);
  }

  /// Returns the bytes that it has used.
  int64_t carve(void* memory) {
    Carver carver(memory);
    repair_flags_ = carver.take<uint32_t>(flag_count());
    // Only one of the two forward schedules runs, and their parts have equally many rows.
    Carver same_room = carver;
    carve_parts(carver, first_pass(), by_queries_);
    carve_parts(same_room, first_pass(), banded_);
    carve_tasks(carver, by_queries_);
    carve_tasks(carver, banded_);
    if (backward_) {
      const int64_t cells = int64_t{p_.batches} * p_.heads * query_cells();
      terms_ = carver.take<CellTerms>(cells);
      if (has_one_pass_)
        query_sums_ = carver.take<float>(cells * kCellTokens * (is_narrow(p_) ? kUnit : kSummedDim));
      carve_parts(carver, Pass::kKeyGradients, by_keys_);
      carve_tasks(carver, by_keys_);
    }
    return carver.bytes();
  }

  static void carve_tasks(Carver& carver, TileSchedule& schedule) {
    const int64_t tiles = schedule.parts.grid.tiles;
    if (!schedule.is_ordered) return;
    schedule.counts = carver.take<TaskCounts>(1);
    schedule.tasks = carver.take<TileTask>(tiles + schedule.workers());
    schedule.scattered.is_chosen = carver.take<uint32_t>(1);
    schedule.lengths = carver.take<float>(tiles);
    if (!schedule.cuts) return;
    schedule.parts.cut_count = schedule.counts == nullptr ? nullptr : &schedule.counts->cut_tiles;
    schedule.parts.cut_tiles = carver.take<TileTask>(schedule.workers());
  }

  void carve_parts(Carver& carver, Pass pass, TileSchedule& schedule) const {
    TileParts& parts = schedule.parts;
    if (!schedule.cuts && parts.even_parts == 1) return;
    parts.carve_slots(carver, p_, pass,
                      schedule.cuts ? schedule.workers() : parts.grid.tiles * parts.even_parts);
  }

  AttentionParams params_of(Pass pass) const {
    const bool by_keys = pass == Pass::kKeyGradients;
    const TileSchedule& schedule = by_keys ? by_keys_ : by_queries_;
    const bool reads_once = pass == Pass::kForward && schedule.parts.grid.tiles_per_head == 1;
    AttentionParams params{.problem = p_,
                           .schedules = {schedule, banded_},
                           .results = {{result_of(p_, pass, 0), result_of(p_, pass, 1)},
                                       {schedule.parts.results[0], schedule.parts.results[1]},
                                       {banded_.parts.results[0]}},
                           .repair_flags = repair_flags_ + (by_keys ? by_queries_.thread_blocks : 0),
                           .follows_ordering = !by_keys && is_ordered(),
                           .streamed_hint = reads_once ? kReadOnceHint : kUsualHint,
                           .scale = static_cast<float>(p_.scale * std::numbers::log2e),
                           .dropout_factor = static_cast<float>(p_.dropout.factor),
                           .terms = terms_,
                           .query_cells = query_cells(),
                           .query_sums = query_sums_};
    describe_tensors(pass, params);
    if (p_.bias.present) describe_bias(params);
    return params;
  }

  void launch(Pass pass, const AttentionParams& params) const {
    with_instance<kMaxDim>(
        p_, [&]<DType kDType, int kDim>() { launch_attention<kDType, kDim>(queue_, pass, params); });
  }

  TokenMap map_of(const HeadTensor& tensor, bool by_keys, int32_t width, int box_tokens,
                  int box_heads = 1) const {
    const int32_t token_rows = tensor.in_panels ? width / kUnit : 1;
    const Dims shape = {p_.batches, by_keys ? p_.key_heads : p_.heads,
                        (by_keys ? p_.keys : p_.queries) * int64_t{token_rows}, width / token_rows};
    TokenMap map{.map = make_tensor_map(queue_.op, tensor, shape, box_tokens, box_heads),
                 .head_mask = tensor.head_stride == 0 ? 0 : -1,
                 .batch_mask = tensor.batch_stride == 0 ? 0 : -1,
                 .token_rows = token_rows,
                 .panel_rows = token_rows == 1 ? 0 : kUnit};
    // Those past the width must lie outside the map.
    for (int panel = token_rows; panel < kMaxDim / kUnit; ++panel) map.panel_columns[panel] = panel * kUnit;
    return map;
  }

  void describe_tensors(Pass pass, AttentionParams& params) const {
    const bool by_keys = pass == Pass::kKeyGradients;
    const HeadTensor* of_queries[] = {&p_.q, &p_.grad_out, &p_.out};
    const HeadTensor* of_keys[] = {&p_.k, &p_.v};
    const auto width = [&](int side) { return side == 0 ? p_.dim : p_.value_dim; };
    const int heads = kUnit / lesser(params.schedules[kUsualCourse].parts.grid.tile_tokens, kUnit);
    for (int side = 0; side < own_tensors(pass); ++side) {
      params.own[side] =
          map_of(by_keys ? *of_keys[side] : *of_queries[side], by_keys, width(side), kUnit / heads, heads);
    }
    for (int side = 0; side < 2; ++side) {
      const HeadTensor& streamed = by_keys ? *of_queries[side] : *of_keys[side];
      params.steps[side] = map_of(streamed, !by_keys, width(side), kUnit);
      if (block_size() < kUnit) params.blocks[side] = map_of(streamed, !by_keys, width(side), block_size());
    }
  }

  void describe_bias(AttentionParams& params) const {
    const AttentionBias& bias = p_.bias;
    params.bias = score_matrix(p_, bias.values, bias.is_wide ? sizeof(float) : kElementBytes);
    if (bias.wants_gradient) params.bias_sums = score_matrix(p_, bias.sums, sizeof(float));
  }

  const Queue& queue_;
  const AttentionProblem& p_;
  bool backward_;
  bool has_one_pass_;
  TileSchedule by_queries_;
  TileSchedule by_keys_;
  TileSchedule banded_;
  Buffer scratch_;
  uint32_t* repair_flags_ = nullptr;
  CellTerms* terms_ = nullptr;
  float* query_sums_ = nullptr;
};

}  // namespace

Sequels attention(const Queue& queue, const AttentionProblem& problem) {
  return Launcher(queue, problem, false).run();
}

Sequels attention_backward(const Queue& queue, const AttentionProblem& problem) {
  Sequels sequels = Launcher(queue, problem, true).run();
  clear_sums_for_repair(queue, problem, sequels.passes[0]);
  return sequels;
}

}  // namespace brickwork::cuda::sm90
