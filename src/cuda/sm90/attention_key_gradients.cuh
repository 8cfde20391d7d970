// The consumer for the gradients of k and v. It overlaps its steps like that for the gradient of q.
#pragma once

#include "cuda/sm90/attention_terms.cuh"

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

/// Two consumers that share their stages fall into step, and the tensor cores then idle while both work on
/// their scores. So they take turns to start a step's products. Each method is for a whole warpgroup.
class Turns {
 public:
  __device__ Turns(int group, bool is_shared) : group_(group), is_shared_(is_shared) {
    if (group == 1) pass();
  }

  /// These are never a branch.
  __device__ __forceinline__ void take() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync %1, %2; }" ::"r"(int{is_shared_}),
                 "r"(1 + group_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }
  __device__ __forceinline__ void pass() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }" ::"r"(int{is_shared_}),
                 "r"(2 - group_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }

  /// Leaves no barrier waiting.
  __device__ void finish() const {
    if (group_ == 0) take();
  }

 private:
  int group_;
  bool is_shared_;
};

template <class Config>
class KeyGradients {
  using Consumer = AttentionConsumer<Config>;
  using Scores = typename Consumer::Scores;
  using Offsets = float (CellTerms::*)[kCellTokens];

  /// The left factors of a step's two sums.
  struct Factors {
    typename Consumer::Weights weights;
    typename Consumer::Weights gradients;
  };

 public:
  __device__ explicit KeyGradients(Consumer& consumer)
      : consumer_(consumer),
        channels_(consumer.channels),
        own_barriers_(channels_.own_barriers(consumer.group)),
        turns_(consumer.group, !Config::kHasExtras && consumer.params.schedule.teams == 1) {}

  __device__ __forceinline__ void run() {
    for (uint32_t own_phase = 0;;) {
      channels_.wait_for_stage();
      Scores scores;
      start_from(&CellTerms::score_offsets, scores);
      if (step_.has(Message::kNextIsSpecial)) [[unlikely]] {
        const StepFlags special = consumer_.flags();
        if (special.has(Message::kStop)) return turns_.finish();
        if (special.has(Message::kHasCuts) && !consumer_.adds_terms()) consumer_.drop_cuts(scores);
        if (special.has(Message::kFirst)) Barrier::wait(&own_barriers_.full, own_phase++ & 1U);
      }
      Factors factors;
      turns_.take();
      differentiate(scores, factors, channels_.no_step());
      while (consumer_.overlaps_next(step_)) {
        const Channels<Config> left = channels_;
        const HeldStep previous = channels_.leave_step();
        channels_.wait_for_stage();
        start_from(&CellTerms::score_offsets, scores);
        turns_.take();
        start_sums(factors, left);
        differentiate(scores, factors, previous);
      }
      start_sums(factors, channels_);

      cute::warpgroup_wait<0>();
      pin(grad_k_);
      pin(grad_v_);
      if (step_.has(Message::kLast)) [[unlikely]] {
        finish_tile();
      } else {
        channels_.leave_step().release();
      }
    }
  }

 private:
  /// Of a score's query, in the current step.
  __device__ __forceinline__ float term(Offsets offsets, int score) const {
    const CellTerms* terms = channels_.attachment(consumer_.group - consumer_.member).terms;
    return (terms[score / kSquareSums].*offsets)[col_of_sum(score % kSquareSums)];
  }

  __device__ __forceinline__ void start_from(Offsets offsets, Scores& sums) const {
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) sums[i] = term(offsets, i);
  }

  /// Adds the products of the own keys, or values, with the streamed tensor of the same side.
  __device__ __forceinline__ void start_products(Scores& sums, int side) const {
    const uint32_t own = cute::cast_smem_ptr_to_uint(channels_.own_slot(consumer_.group, side)) >> 4;
    consumer_.start_scores(sums, own, side, true);
  }

  /// Finds the factors of the current step, and passes the turn once its products have started.
  __device__ __forceinline__ void differentiate(Scores& scores, Factors& factors, const HeldStep& previous) {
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
    Scores gradients;
    start_from(&CellTerms::gradient_offsets, gradients);
    pin(gradients);
    start_products(gradients, 1);
    turns_.pass();
    const Survivors survivors = consumer_.survivors();
    step_ = consumer_.flags();
    const PresentCells present = consumer_.present();
    used_ = (step_.has(Message::kFirst) ? 0 : used_) | present.bits;

    cute::warpgroup_wait<1>();
    pin(scores);
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i)
      scores[i] = power_of_two(fmaf(scores[i], consumer_.params.scale, present.or_dropped(i, 0)));
    consumer_.complete(scores);

    cute::warpgroup_wait<0>();
    pin(gradients);
    pin(grad_k_);
    pin(grad_v_);
    arrive_if(step_.has(Message::kLast) && lane_id() == 0, own_barriers_.empty);
    if (consumer_.drops_out()) drop_out(scores, gradients, survivors);
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) gradients[i] *= scores[i];
#pragma unroll
    for (int i = 0; i < Consumer::kScores / 2; ++i)
      factors.weights[i] = round_positive<typename Config::T>(scores[2 * i], scores[2 * i + 1]);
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
    Consumer::start_sums(grad_v_, factors.weights, at.slot_steps(1), !step_.has(Message::kFirst));
    Consumer::start_sums(grad_k_, factors.gradients, at.slot_steps(0), !step_.has(Message::kFirst));
  }

  __device__ __forceinline__ void finish_tile() {
    const AttentionParams& params = consumer_.params;
    const OwnCell own = consumer_.own_cell().unless_unused(used_);
    channels_.leave_step().release();
    const auto scale = static_cast<float>(params.problem.scale) * params.dropout_factor;
    consumer_.store(1, own, grad_v_, {params.dropout_factor, params.dropout_factor});
    consumer_.store(0, own, grad_k_, {scale, scale});
  }

  Consumer& consumer_;
  Channels<Config>& channels_;
  BarrierPair& own_barriers_;
  const Turns turns_;
  typename Consumer::Sums grad_k_ = {};
  typename Consumer::Sums grad_v_ = {};
  StepFlags step_{Message::kNextIsSpecial};
  /// The present cells of all the tile's steps so far.
  uint32_t used_ = 0;
};

}  // namespace brickwork::cuda::sm90
