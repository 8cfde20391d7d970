// The forward consumer. It starts a step's scores together with the values of the step before, also across
// tiles, and leaves the tensor cores to the others during its softmax.
#pragma once

#include "cuda/sm90/attention_terms.cuh"

namespace brickwork::cuda::sm90 {

template <class Config, class Consumer = AttentionConsumer<Config>>
__device__ __forceinline__ void finish_tile(const AttentionConsumer<Config>& consumer, const OwnCell& own,
                                            const RunningSoftmax& softmax,
                                            const typename Consumer::Sums& out) {
  const AttentionParams& params = consumer.params;
  float factors[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t query = own.tile.first_token + row_at(slot);
    const auto [statistics, factor] = softmax.finish(params, slot, query < own.live_end);
    factors[slot] = factor;
    if (lane_member() != 0 || query >= params.problem.queries) continue;
    if (own.slot == TileTask::kWhole) {
      write_statistics(params.problem, own.tile.batch, own.tile.head, query, statistics);
    } else {
      const TileParts& parts = consumer.schedule().parts;
      parts.statistics[own.slot * parts.grid.rows() + consumer.first_row() + row_at(slot)] = statistics;
    }
  }
  consumer.store(0, own, out, factors);
}

template <class Config>
__device__ __forceinline__ void attend(AttentionConsumer<Config>& consumer) {
  using Consumer = AttentionConsumer<Config>;
  Channels<Config>& channels = consumer.channels;
  typename Consumer::OwnTokens q = {};
  typename Consumer::Scores scores = {};
  typename Consumer::Weights weights = {};
  typename Consumer::Sums out = {};
  RunningSoftmax softmax;
  RunningSoftmax finished_softmax;
  OwnCell own{};
  OwnCell finished_cell{};
  uint32_t used = 0;
  // The first step has no values to add up, and the message to stop has no keys. They multiply whatever their
  // slots hold, and nothing reads the results.
  for (StepFlags step{Message::kNextIsSpecial};;) {
    channels.wait_for_stage();
    StepFlags special{};
    if (step.has(Message::kNextIsSpecial)) [[unlikely]] {
      special = consumer.flags();
      if (special.has(Message::kFirst | Message::kStop)) {
        finished_softmax = softmax;
        finished_cell = own.unless_unused(used);
        used = 0;
        softmax = {};
        own = consumer.own_cell();
      }
      if (special.has(Message::kFirst)) consumer.load_own_queries(q);
      if (special.has(Message::kHasCuts) && !consumer.adds_terms()) {
#pragma unroll
        for (int i = 0; i < Consumer::kScores; ++i) scores[i] = 0;
        consumer.drop_cuts(scores);
      }
    }
    const bool finishes_tile = step.has(Message::kLast);
    constexpr bool kSkips = Config::kDim == kUnit;
    PresentCells present;
    Survivors survivors;
    const auto drop_out = [&] {
      // Without dropout too: if weights may be copies of one zero, ptxas waits for each product in turn.
      if constexpr (Config::kHasExtras) {
#pragma unroll
        for (int i = 0; i < Consumer::kScores / 2; ++i) weights[i] &= survivors.mask_of(i);
      }
    };
    // Plain steps have one branch, and look for the next stage during their softmax.
    bool is_plain = true;
    for (bool adds = special.has(Message::kHasCuts); is_plain; adds = false) {
      if (consumer.adds_terms() && !special.has(Message::kStop)) StepTerms(consumer).start(scores);
      consumer.start_scores(scores, q, 0, adds || consumer.adds_terms());
      consumer.start_sums(out, weights, channels.slot_steps(1), !step.has(Message::kFirst));
      survivors = consumer.survivors();
      step = consumer.flags();
      present = {kSkips ? uniform(consumer.present().bits) : consumer.present().bits};
      used |= present.bits;

      cute::warpgroup_wait<0>();
      pin(scores);
      pin(out);
      channels.leave_step().release();
      is_plain = channels.has_stage() & !step.has(Message::kFirst | Message::kStop | Message::kNextIsSpecial);
      softmax.template add<typename Config::T, kSkips>(scores, present, consumer.params.scale, weights);
      drop_out();
      is_plain = __all_sync(kAllLanes, is_plain & !softmax.has_large_weights());
    }
    if (__any_sync(kAllLanes, softmax.has_large_weights())) {
      float factors[2];
      softmax.template add_again<typename Config::T>(scores, present, consumer.params.scale, weights,
                                                     factors);
      drop_out();
      if (!special.has(Message::kFirst | Message::kStop)) {
#pragma unroll
        for (int i = 0; i < Consumer::kSums; ++i) out[i] *= factors[row_slot(i)];
      }
    }
    if (finishes_tile) finish_tile(consumer, finished_cell, finished_softmax, out);
    if (special.has(Message::kStop)) return;
  }
}

}  // namespace brickwork::cuda::sm90
