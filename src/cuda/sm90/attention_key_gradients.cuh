// The consumer for the gradients of k and v. It overlaps its steps like that for the gradient of q.
#pragma once

#include "cuda/sm90/attention_terms.cuh"
#include "cuda/sm90/attention_turns.cuh"

namespace brickwork::cuda::sm90 {

/// Rounds a pair, with 0 for a negative number.
template <class T>
__device__ __forceinline__ uint32_t round_positive(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <class Config>
class KeyGradients {
 public:
  using Consumer = AttentionConsumer<Config>;
  using Scores = typename Consumer::Scores;

  __device__ explicit KeyGradients(Consumer& consumer)
      : consumer_(consumer),
        channels_(consumer.channels),
        own_barriers_(channels_.own_barriers(consumer.owner)),
        turns_(consumer.group,
               Config::kIsOnlyPass || (!Config::kHasExtras && consumer.schedule().teams == 1)) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      Scores scores;
      Factors factors;
      if (!start_run(scores, factors)) return turns_.finish();
      while (consumer_.overlaps_next(step_)) {
        const HeldStep previous =
            Config::kDim > kUnit ? sum_then_wait(scores, factors) : wait_then_sum(scores, factors);
        differentiate(scores, factors, previous, [] {});
      }
      start_sums(factors, channels_);
      finish_run([] {});
    }
  }

 protected:
  using Offsets = float (CellTerms::*)[kCellTokens];
  /// The only pass is bound by shared memory, and narrow heads leave it the registers to spare that.
  static constexpr bool kHoldsOwn = Config::kIsOnlyPass && Config::kDim == kUnit;

  /// The left factors of a step's two sums.
  struct Factors {
    typename Consumer::Weights weights;
    typename Consumer::Weights gradients;
  };

  /// Finds the factors of a step that overlaps no other. False if the work is done instead.
  __device__ __forceinline__ bool start_run(Scores& scores, Factors& factors) {
    channels_.wait_for_stage();
    start_from(&CellTerms::score_offsets, scores);
    if (step_.has(Message::kNextIsSpecial)) [[unlikely]] {
      const StepFlags special = consumer_.flags();
      if (special.has(Message::kStop)) return false;
      if (special.has(Message::kHasCuts) && !consumer_.adds_terms()) consumer_.drop_cuts(scores);
      if (special.has(Message::kFirst)) start_tile();
    }
    turns_.take();
    differentiate(scores, factors, channels_.no_step(), [] {});
    return true;
  }

  /// Takes the turn and starts the sums of the current step.
  __device__ __forceinline__ HeldStep leave_step(Factors& factors) {
    const Channels<Config> left = channels_;
    const HeldStep held = channels_.leave_step();
    turns_.take();
    start_sums(factors, left);
    return held;
  }

  /// These two go on to the next step. With wide heads a team may have only two stages, so it must not hold
  /// one while it waits for the other.
  __device__ __forceinline__ HeldStep sum_then_wait(Scores& scores, Factors& factors) {
    HeldStep previous = leave_step(factors);
    if (!__all_sync(kAllLanes, channels_.has_stage())) {
      cute::warpgroup_wait<0>();
      previous.release();
      previous.is_held = false;
    }
    channels_.wait_for_stage();
    start_from(&CellTerms::score_offsets, scores);
    return previous;
  }

  __device__ __forceinline__ HeldStep wait_then_sum(Scores& scores, Factors& factors) {
    const Channels<Config> left = channels_;
    const HeldStep previous = channels_.leave_step();
    channels_.wait_for_stage();
    start_from(&CellTerms::score_offsets, scores);
    turns_.take();
    start_sums(factors, left);
    return previous;
  }

  /// Waits for all products. At the end of a tile it calls `before_storing()`.
  template <class Call>
  __device__ __forceinline__ void finish_run(const Call& before_storing) {
    cute::warpgroup_wait<0>();
    pin(grad_k_);
    pin(grad_v_);
    if (!step_.has(Message::kLast)) [[likely]]
      return channels_.leave_step().release();
    const AttentionParams& params = consumer_.params;
    const OwnCell own = consumer_.own_cell().unless_unused(used_);
    channels_.leave_step().release();
    before_storing();
    const auto scale = static_cast<float>(params.problem.scale) * params.dropout_factor;
    consumer_.store(1, own, grad_v_, {params.dropout_factor, params.dropout_factor});
    consumer_.store(0, own, grad_k_, {scale, scale});
  }

  __device__ __forceinline__ void start_tile() {
    Barrier::wait(&own_barriers_.full, tiles_++ & 1U);
#pragma unroll
    for (int side = 0; side < 2 && kHoldsOwn; ++side)
      consumer_.load_tokens(own_[side], channels_.own_slot(consumer_.owner, side));
  }

  /// Of a score's query, in the current step.
  __device__ __forceinline__ float term(Offsets offsets, int score) const {
    const CellTerms* terms = channels_.attachment(consumer_.owner - consumer_.member).terms;
    return (terms[score / kSquareSums].*offsets)[col_of_sum(score % kSquareSums)];
  }

  __device__ __forceinline__ void start_from(Offsets offsets, Scores& sums) const {
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) sums[i] = term(offsets, i);
  }

  /// Adds the products of the own keys, or values, with the streamed tensor of the same side.
  __device__ __forceinline__ void start_products(Scores& sums, int side) {
    if constexpr (kHoldsOwn) {
      consumer_.start_scores(sums, own_[side], side, true);
    } else {
      consumer_.start_scores_from_pair(sums, side, side, true);
    }
  }

  /// Finds the factors of the current step, and passes the turn. It calls `meanwhile()` once all earlier
  /// products are done.
  template <class Call>
  __device__ __forceinline__ void differentiate(Scores& scores, Factors& factors, const HeldStep& previous,
                                                const Call& meanwhile) {
    uint32_t kept = 0;
    if (consumer_.adds_terms()) {
      kept = StepTerms(consumer_).start(scores);
#pragma unroll
      for (int i = 0; i < Consumer::kScores; ++i) scores[i] += term(&CellTerms::score_offsets, i);
    }
    start_products(scores, 0);
    // The gradients need the registers of the previous step's factors.
    cute::warpgroup_wait<1>();
    previous.release();
    if (Config::kDim > kUnit) turns_.pass();
    meanwhile();
    Scores gradients;
    start_from(&CellTerms::gradient_offsets, gradients);
    pin(gradients);
    start_products(gradients, 1);
    if (Config::kDim == kUnit) turns_.pass();
    const Survivors survivors = consumer_.survivors();
    weigh(scores);

    wait_for<0>(gradients);
    if (!Config::kIsOnlyPass) arrive_if(step_.has(Message::kLast) && lane_id() == 0, own_barriers_.empty);
    if (consumer_.drops_out()) drop_out(scores, gradients, survivors);
    make_factors(scores, gradients, factors, kept);
  }

  /// Turns the scores into weights, while their gradients are under way.
  __device__ __forceinline__ void weigh(Scores& scores) {
    step_ = consumer_.flags();
    const PresentCells present = consumer_.present();
    used_ = (step_.has(Message::kFirst) ? 0 : used_) | present.bits;
    cute::warpgroup_wait<1>();
    pin(scores);
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i)
      scores[i] = power_of_two(fmaf(scores[i], consumer_.params.scale, present.or_dropped(i, 0)));
    consumer_.complete(scores);
  }

  template <int kPending>
  __device__ __forceinline__ void wait_for(Scores& gradients) {
    cute::warpgroup_wait<kPending>();
    pin(gradients);
    pin(grad_k_);
    pin(grad_v_);
  }

  /// `kept` is from StepTerms::start.
  __device__ __forceinline__ void make_factors(const Scores& weights, Scores& gradients, Factors& factors,
                                               uint32_t kept = 0) const {
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) gradients[i] *= weights[i];
#pragma unroll
    for (int i = 0; i < Consumer::kScores / 2; ++i)
      factors.weights[i] = round_positive<typename Config::T>(weights[2 * i], weights[2 * i + 1]);
    if (consumer_.adds_terms()) StepTerms(consumer_).add_gradients(gradients, kept);
    Consumer::round(factors.gradients, gradients);
  }

  /// A dropped weight turns negative, which rounding clears. So does its other factor, which keeps only the
  /// offset.
  __device__ __forceinline__ void drop_out(Scores& weights, Scores& gradients, Survivors survivors) const {
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) {
      const bool survives = survivors.has(i);
      gradients[i] = survives ? gradients[i] : -term(&CellTerms::gradient_offsets, i);
      weights[i] = survives ? weights[i] : -weights[i];
    }
  }

  __device__ __forceinline__ void start_sums(Factors& factors, const Channels<Config>& at) {
    pin(factors.gradients);
    consumer_.start_sums(grad_v_, factors.weights, at.slot_steps(1), !step_.has(Message::kFirst));
    consumer_.start_sums(grad_k_, factors.gradients, at.slot_steps(0), !step_.has(Message::kFirst));
  }

  Consumer& consumer_;
  Channels<Config>& channels_;
  BarrierPair& own_barriers_;
  const Turns turns_;
  typename Consumer::Sums grad_k_ = {};
  typename Consumer::Sums grad_v_ = {};
  typename Consumer::OwnTokens own_[2] = {};
  uint32_t tiles_ = 0;
  StepFlags step_{Message::kNextIsSpecial};
  /// The present cells of all the tile's steps so far.
  uint32_t used_ = 0;
};

}  // namespace brickwork::cuda::sm90
