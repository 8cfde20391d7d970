// The forward consumer. A step's softmax runs while the tensor cores add up the step before, also across
// tiles.
#pragma once

#include <cfloat>

#include "cuda/sm90/attention_consumer.cuh"

namespace brickwork::cuda::sm90 {

/// The running softmax of a lane's two rows, with exponents to base 2.
///
/// Most steps keep the shifts, and so need no maximum. Only if a lane's weights come out too large is the
/// step done again. A weight that dwarfs all before it therefore still comes out as exactly 1.
struct RunningSoftmax {
  static constexpr float kNoShift = -FLT_MAX;
  /// A little more than a lane's weights in a row add up to if none is above 1.
  static constexpr float kLargestSum = 20;

  float shifts[2] = {kNoShift, kNoShift};
  /// Over this lane's columns.
  float sums[2] = {};

  /// Turns scores into rounded weights. Returns whether earlier results must be multiplied by `factors`.
  template <class T, int kCount>
  __device__ __forceinline__ bool add(const float (&scores)[kCount], PresentCells present, float scale,
                                      uint32_t (&weights)[kCount / 2], float (&factors)[2]) {
    float added[2];
    weigh<T>(scores, present, scale, weights, added);
    const bool rescales = __any_sync(kAllLanes, fmaxf(added[0], added[1]) > kLargestSum);
    if (rescales) [[unlikely]] {
      follow_maximum(scores, present, scale, factors);
      weigh<T>(scores, present, scale, weights, added);
    }
    sums[0] += added[0];
    sums[1] += added[1];
    return rescales;
  }

 private:
  template <class T, int kCount>
  __device__ __forceinline__ void weigh(const float (&scores)[kCount], PresentCells present, float scale,
                                        uint32_t (&weights)[kCount / 2], float (&added)[2]) const {
#pragma unroll
    for (int cell = 0; cell < kCount / kSquareSums; ++cell) {
      float square[kSquareSums];
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const int score = cell * kSquareSums + i;
        square[i] = power_of_two(fmaf(scores[score], scale, present.or_dropped(score, -shifts[row_slot(i)])));
        added[row_slot(i)] = cell == 0 && i % 2 + i / 4 == 0 ? square[i] : added[row_slot(i)] + square[i];
      }
      round_square<T>(square, weights + 4 * cell);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void follow_maximum(const float (&scores)[kCount], PresentCells present,
                                                 float scale, float (&factors)[2]) {
    float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float* first = scores + i / 2 * kSquareSums + i % 2 * 2;
      const float top = fmaxf(fmaxf(first[0], first[1]), fmaxf(first[4], first[5]));
      if (present.has(i / 2)) tops[i % 2] = fmaxf(tops[i % 2], top);
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float top = fmaxf(shifts[slot], row_max(tops[slot]) * scale);
      factors[slot] = power_of_two(shifts[slot] - top);
      shifts[slot] = top;
      sums[slot] *= factors[slot];
    }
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
    typename Consumer::Weights next_weights;
    const bool rescales = softmax.template add<typename Config::T>(scores, present, consumer.params.scale,
                                                                   next_weights, factors);

    cute::warpgroup_wait<0>();
    pin(out);
    channels.finish_step();
    // Not a plain copy, which ptxas would merge with the registers that the product was still reading.
    uint32_t unless_stopping = (special.bits & Message::kStop) / Message::kStop - 1;
    asm("" : "+r"(unless_stopping));
#pragma unroll
    for (int i = 0; i < Consumer::kScores / 2; ++i) weights[i] = next_weights[i] & unless_stopping;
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
