// Turns the plans of the Hopper attention passes into parameters, and launches them.
#include "cuda/sm90/attention.h"

#include <numbers>
#include <utility>
#include <vector>

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

/// The passes of one direction, and their scratch.
class Launcher {
 public:
  Launcher(const Queue& queue, const AttentionProblem& problem, bool backward)
      : queue_(queue),
        p_(problem),
        by_queries_(plan(backward ? Pass::kQueryGradient : Pass::kForward)),
        by_keys_(backward ? plan(Pass::kKeyGradients) : TileSchedule{}) {
    // One allocation, as each costs microseconds: a cache line for the flag and the counters, the terms, the
    // orders.
    constexpr int64_t kHeadWords = 32;
    const int64_t term_words =
        backward ? int64_t{p_.batches} * p_.heads * query_cells() * (sizeof(CellTerms) / sizeof(uint32_t))
                 : 0;
    scratch_ = queue.allocate((kHeadWords + term_words + 2 * (by_queries_.grid.tiles + by_keys_.grid.tiles)) *
                              sizeof(uint32_t));
    by_queries_.counter = words() + 1;
    by_keys_.counter = words() + 2;
    terms_ = reinterpret_cast<CellTerms*>(words() + kHeadWords);
    uint32_t* free = words() + kHeadWords + term_words;
    for (TileSchedule* schedule : {&by_queries_, &by_keys_}) {
      schedule->order = free;
      schedule->weights = reinterpret_cast<float*>(free + schedule->grid.tiles);
      free += 2 * schedule->grid.tiles;
    }
    order_tiles(queue, p_, by_queries_, backward ? &by_keys_ : nullptr, words());
  }

  /// Starts with the flag that asks for a repair.
  const Buffer& scratch() const { return scratch_; }

  void run(Pass pass) const {
    AttentionParams params{.problem = p_,
                           .schedule = pass == Pass::kKeyGradients ? by_keys_ : by_queries_,
                           .needs_repair = words(),
                           .scale = static_cast<float>(p_.scale * std::numbers::log2e),
                           .dropout_factor = static_cast<float>(p_.dropout.factor),
                           .terms = terms_,
                           .query_cells = query_cells()};
    describe_tensors(pass, params);
    std::vector<PartMerge> merges;
    const Buffer part_results =
        params.schedule.grid.parts == 1 ? nullptr : divert_results(pass, params, merges);
    p_.dtype == DType::kFloat16 ? launch<DType::kFloat16>(pass, params)
                                : launch<DType::kBFloat16>(pass, params);
    for (const PartMerge& merge : merges) merge_parts(queue_, p_.dtype, merge);
  }

 private:
  uint32_t* words() const { return static_cast<uint32_t*>(scratch_.get()); }
  int block_size() const { return p_.kept.pattern.kept.block_size(); }
  int32_t query_cells() const { return static_cast<int32_t>(ceil_div(p_.queries, kCellTokens)); }

  TileSchedule plan(Pass pass) const {
    return plan_attention(p_, pass, device_facts(queue_.device.index).multiprocessors);
  }

  TokenMap map_of(const HeadTensor& tensor, bool by_keys, int32_t width, int box_tokens,
                  int box_heads = 1) const {
    const int32_t token_rows = tensor.in_panels ? width / kUnit : 1;
    const Dims shape = {p_.batches, by_keys ? p_.key_heads : p_.heads,
                        (by_keys ? p_.keys : p_.queries) * int64_t{token_rows}, width / token_rows};
    return {.map = make_tensor_map(queue_.op, tensor, shape, box_tokens, box_heads),
            .head_mask = tensor.head_stride == 0 ? 0 : -1,
            .batch_mask = tensor.batch_stride == 0 ? 0 : -1,
            .panel_columns = token_rows == 1 ? kUnit : 0,
            .token_rows = token_rows,
            .panel_rows = token_rows == 1 ? 0 : kUnit};
  }

  void describe_tensors(Pass pass, AttentionParams& params) const {
    const bool by_keys = pass == Pass::kKeyGradients;
    const HeadTensor* of_queries[] = {&p_.q, &p_.grad_out, &p_.out};
    const HeadTensor* of_keys[] = {&p_.k, &p_.v};
    const auto width = [&](int side) { return side == 0 ? p_.dim : p_.value_dim; };
    const int heads = params.schedule.grid.tile_heads;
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

  /// Points the pass's results to scratch, and lists how to get the real ones from there.
  Buffer divert_results(Pass pass, AttentionParams& params, std::vector<PartMerge>& merges) const {
    constexpr int kVectorElements = 8;
    AttentionProblem& p = params.problem;
    const bool by_keys = pass == Pass::kKeyGradients;
    PartMerge merge{params.schedule.grid.parts, p.batches, by_keys ? p.key_heads : p.heads,
                    by_keys ? p.keys : p.queries};
    const int64_t rows = merge.parts * merge.rows();
    const int64_t result_bytes =
        rows * round_up(greater(p.dim, p.value_dim), kVectorElements) * kElementBytes;
    Buffer scratch =
        queue_.allocate(result_bytes + (by_keys ? result_bytes : rows * sizeof(RowStatistics<float>)));
    char* second = static_cast<char*>(scratch.get()) + result_bytes;
    const auto divert = [&](HeadTensor& result, int32_t width, void* memory) {
      merge.result = result;
      merge.width = width;
      merge.part_results = memory;
      merges.push_back(merge);
      const int64_t pitch = round_up(width, kVectorElements);
      result = {memory, pitch * merge.tokens * merge.heads, pitch * merge.tokens, pitch};
    };
    if (pass == Pass::kForward) {
      merge.part_statistics = reinterpret_cast<RowStatistics<float>*>(second);
      merge.statistics = static_cast<RowStatistics<float>*>(std::exchange(p.statistics, second));
      merge.lse = std::exchange(p.lse, nullptr);
      divert(p.out, p.value_dim, scratch.get());
    } else {
      divert(by_keys ? p.grad_k : p.grad_q, p.dim, scratch.get());
      if (by_keys) divert(p.grad_v, p.value_dim, second);
    }
    return scratch;
  }

  template <DType kDType>
  void launch(Pass pass, const AttentionParams& params) const {
    if (greater(p_.dim, p_.value_dim) <= kUnit) {
      launch_attention<kDType, kUnit>(queue_, pass, params);
    } else {
      launch_attention<kDType, kMaxDim>(queue_, pass, params);
    }
  }

  const Queue& queue_;
  const AttentionProblem& p_;
  TileSchedule by_queries_;
  TileSchedule by_keys_;
  Buffer scratch_;
  CellTerms* terms_ = nullptr;
};

}  // namespace

Buffer attention(const Queue& queue, const AttentionProblem& problem) {
  const Launcher launcher(queue, problem, false);
  launcher.run(Pass::kForward);
  return launcher.scratch();
}

Buffer attention_backward(const Queue& queue, const AttentionProblem& problem) {
  const Launcher launcher(queue, problem, true);
  launcher.run(Pass::kQueryGradient);
  launcher.run(Pass::kKeyGradients);
  return launcher.scratch();
}

}  // namespace brickwork::cuda::sm90
