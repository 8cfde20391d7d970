// The forward consumer. A step's softmax runs while the tensor cores add up the step before, also across
// tiles.
#pragma once

#include <cfloat>

#include "cuda/sm90/attention_consumer.cuh"

namespace brickwork::cuda::sm90 {

/// The running softmax of a lane's two rows, with exponents to base 2.
struct RunningSoftmax {
  static constexpr float kNoShift = -FLT_MAX;
  /// A shift may lag this far behind its row's maximum, which spares most rescaling. A weight that dominates
  /// its row still comes out as exactly 1.
  static constexpr float kSlack = 2;

  float shifts[2] = {kNoShift, kNoShift};
  /// Over this lane's columns.
  float sums[2] = {};

  /// Turns scores into weights. Returns whether earlier results must be multiplied by `factors`.
  template <int kCount>
  __device__ __forceinline__ bool add(float (&scores)[kCount], PresentCells present, float scale,
                                      float (&factors)[2]) {
    float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float* first = scores + i / 2 * kSquareSums + i % 2 * 2;
      const float top = fmaxf(fmaxf(first[0], first[1]), fmaxf(first[4], first[5]));
      if (present.has(i / 2)) tops[i % 2] = fmaxf(tops[i % 2], top);
    }
    const bool rescales = __any_sync(
        kAllLanes, fmaxf(fmaf(tops[0], scale, -shifts[0]), fmaf(tops[1], scale, -shifts[1])) > kSlack);
    if (rescales) [[unlikely]] {
#pragma unroll
      for (int slot = 0; slot < 2; ++slot) {
        const float top = fmaxf(shifts[slot], row_max(tops[slot]) * scale);
        factors[slot] = power_of_two(shifts[slot] - top);
        shifts[slot] = top;
        sums[slot] *= factors[slot];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[row_slot(i)] += scores[i] =
          power_of_two(fmaf(scores[i], scale, present.or_dropped(i, -shifts[row_slot(i)])));
    }
    return rescales;
  }
};

template <class Config, class Consumer = AttentionConsumer<Config>>
__device__ __forceinline__ void finish_tile(const AttentionConsumer<Config>& consumer, const OwnCell& own,
                                            const RunningSoftmax& softmax,
                                            const typename Consumer::Sums& out) {
  const AttentionParams& params = consumer.params;
  float factors[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t query = own.tile.first_token + row_at(slot);
    const float sum = row_sum(query < own.live_end ? softmax.sums[slot] : 0);
    const float shift = query < own.live_end ? softmax.shifts[slot] : RunningSoftmax::kNoShift;
    if (shift != RunningSoftmax::kNoShift && fabsf(shift) > kLargestExponent) request_repair(params);
    factors[slot] = sum == 0 ? 0 : __fdividef(params.dropout_factor, sum);
    write_statistics(params.problem, own.result(params.problem), query, shift * std::numbers::ln2_v<float>,
                     sum);
  }
  consumer.store(params.problem.out, params.problem.value_dim, own, out, factors);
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
    uint32_t survivors = 0;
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
      if (special.has(Message::kDropsOut)) survivors = consumer.survivors();
      if (special.has(Message::kHasCuts)) {
#pragma unroll
        for (int i = 0; i < Consumer::kScores; ++i) scores[i] = 0;
        consumer.drop_cuts(scores);
      }
    }
    consumer.start_scores(scores, q, 0, special.has(Message::kHasCuts));
    consumer.start_sums(out, weights, 1, !step.has(Message::kFirst));
    const bool finishes_tile = step.has(Message::kLast);
    step = consumer.flags();
    const PresentCells present = consumer.present();
    used |= present.bits;

    cute::warpgroup_wait<1>();
    pin(scores);
    float factors[2];
    const bool rescales = softmax.add(scores, present, consumer.params.scale, factors);
    consumer.complete(softmax.sums);

    cute::warpgroup_wait<0>();
    pin(out);
    channels.finish_step();
    Consumer::round(weights, scores);
    if (rescales || special.has(Message::kFirst | Message::kStop | Message::kDropsOut)) [[unlikely]] {
      if (special.has(Message::kDropsOut)) {
#pragma unroll
        for (int i = 0; i < Consumer::kScores / 2; ++i) {
          weights[i] &= ((survivors >> 2 * i & 1U) != 0 ? 0xffffU : 0) |
                        ((survivors >> 2 * i & 2U) != 0 ? 0xffff0000U : 0);
        }
      }
      if (finishes_tile) finish_tile(consumer, finished_cell, finished_softmax, out);
      if (special.has(Message::kStop)) return;
      if (rescales && !special.has(Message::kFirst)) {
#pragma unroll
        for (int i = 0; i < Consumer::kSlices * kSquareSums; ++i) out[i] *= factors[row_slot(i)];
      }
    }
  }
}

}  // namespace brickwork::cuda::sm90
