// The consumer of a keys' pass that is the only backward pass. The product for the gradient of q lags one
// step, so that the other consumer has had time to publish its part.
#pragma once

#include "cuda/sm90/attention_key_gradients.cuh"
#include "cuda/sm90/attention_query_sums.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
class AllGradients : KeyGradients<Config> {
  using Base = KeyGradients<Config>;
  using Base::channels_;
  using typename Base::Factors;
  using typename Base::Scores;
  using Share = typename QuerySums<Config>::Share;

 public:
  __device__ explicit AllGradients(AttentionConsumer<Config>& consumer)
      : Base(consumer), query_sums_(consumer) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      Scores scores;
      Factors factors;
      if (!this->start_run(scores, factors)) break;
      query_sums_.write(factors.gradients);
      query_sums_.publish();
      while (Base::Consumer::overlaps_next(this->step_)) {
        if constexpr (Config::kDim == kUnit) {
          take_narrow_step(scores, factors);
        } else {
          take_wide_step(scores, factors);
        }
        query_sums_.publish();
      }
      this->start_sums(factors, channels_);
      Share share;
      query_sums_.start(share);
      this->finish_run([&] {
        // Each consumer has read the keys of both.
        arrive_if(lane_id() < Config::kConsumers,
                  channels_.own_barriers(lane_id() % Config::kConsumers).empty);
        query_sums_.wait_for_transit();
      });
      query_sums_.stage(share);
      query_sums_.flush();
    }
    this->turns_.finish();
    query_sums_.wait_for_transit();
  }

 private:
  /// Registers hold two of the share, the factors, the scores and their gradients, so each product waits for
  /// the one before the last.
  __device__ __forceinline__ void take_wide_step(Scores& scores, Factors& factors) {
    const HeldStep previous = this->leave_step(factors);
    Share share;
    query_sums_.start(share);
    channels_.wait_for_stage();
    cute::warpgroup_wait<1>();
    this->start_from(&CellTerms::score_offsets, scores);
    this->differentiate(scores, factors, previous, [&] { query_sums_.stage(share); });
    query_sums_.write(factors.gradients);
  }

  /// No product waits for another, and the share comes last.
  __device__ __forceinline__ void take_narrow_step(Scores& scores, Factors& factors) {
    const HeldStep previous = this->leave_step(factors);
    channels_.wait_for_stage();
    Scores gradients;
    this->start_from(&CellTerms::score_offsets, scores);
    this->start_from(&CellTerms::gradient_offsets, gradients);
    pin(gradients);
    this->start_products(scores, 0);
    this->start_products(gradients, 1);
    this->turns_.pass();
    this->weigh(scores);
    previous.release();
    Share share;
    query_sums_.start(share);
    this->template wait_for<1>(gradients);
    this->make_factors(scores, gradients, factors);
    query_sums_.write(factors.gradients);
    cute::warpgroup_wait<0>();
    query_sums_.stage(share);
  }

  QuerySums<Config> query_sums_;
};

}  // namespace brickwork::cuda::sm90
