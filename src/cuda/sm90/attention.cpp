// Plans the Hopper attention passes, and launches them.
#include "cuda/sm90/attention.h"

#include <numbers>

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int kMaxDim = 128;

/// The passes of one direction, and their scratch.
class Launcher {
 public:
  Launcher(const Queue& queue, const AttentionProblem& problem, bool backward)
      : queue_(queue),
        p_(problem),
        by_queries_(plan(Pass::kForward)),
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
                           .terms = terms_,
                           .query_cells = query_cells()};
    describe_tensors(pass, params);
    p_.dtype == DType::kFloat16 ? launch<DType::kFloat16>(pass, params)
                                : launch<DType::kBFloat16>(pass, params);
  }

 private:
  uint32_t* words() const { return static_cast<uint32_t*>(scratch_.get()); }
  int block_size() const { return p_.kept.pattern.kept.block_size(); }
  int32_t query_cells() const { return static_cast<int32_t>(ceil_div(p_.queries, kCellTokens)); }

  TileSchedule plan(Pass pass) const {
    const int32_t own_tokens = pass == Pass::kKeyGradients ? p_.keys : p_.queries;
    const int teams = block_size() > kUnit && own_tokens > kUnit ? 1 : kConsumers;
    const TileGrid grid(p_, pass, kConsumers / teams * kUnit);
    return {teams, grid,
            static_cast<int>(lesser<int64_t>(grid.tiles, device_facts(queue_.device.index).multiprocessors))};
  }

  TokenMap map_of(const HeadTensor& tensor, bool by_keys, int32_t width, int box_tokens) const {
    const Dims shape = {p_.batches, by_keys ? p_.key_heads : p_.heads, by_keys ? p_.keys : p_.queries, width};
    return {make_tensor_map(queue_.op, tensor, shape, box_tokens), tensor.head_stride == 0 ? 0 : -1,
            tensor.batch_stride == 0 ? 0 : -1};
  }

  void describe_tensors(Pass pass, AttentionParams& params) const {
    const bool by_keys = pass == Pass::kKeyGradients;
    const HeadTensor* of_queries[] = {&p_.q, &p_.grad_out, &p_.out};
    const HeadTensor* of_keys[] = {&p_.k, &p_.v};
    const auto width = [&](int side) { return side == 0 ? p_.dim : p_.value_dim; };
    for (int side = 0; side < own_tensors(pass); ++side) {
      params.own[side] = map_of(by_keys ? *of_keys[side] : *of_queries[side], by_keys, width(side), kUnit);
    }
    for (int side = 0; side < 2; ++side) {
      const HeadTensor& streamed = by_keys ? *of_queries[side] : *of_keys[side];
      params.steps[side] = map_of(streamed, !by_keys, width(side), kUnit);
      if (block_size() < kUnit) params.blocks[side] = map_of(streamed, !by_keys, width(side), block_size());
    }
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

bool can_attend(const AttentionProblem& p) {
  constexpr double kScaleBound = 0x1p40;
  constexpr int64_t kMaxTiles = int64_t{1} << 30;
  const int64_t tiles = int64_t{p.batches} * p.heads * ceil_div(greater(p.queries, p.keys), kUnit);
  return element_size(p.dtype) == kElementBytes && lesser(p.dim, p.value_dim) > 0 &&
         greater(p.dim, p.value_dim) <= kMaxDim && p.keys > 0 && tiles < kMaxTiles &&
         p.scale > 1 / kScaleBound && p.scale < kScaleBound && !p.bias.present && p.relative.count == 0 &&
         !p.dropout.active;
}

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
