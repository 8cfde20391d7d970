// The consumer for the gradient of q. In a run of plain steps, it starts the sums of one together with the
// scores of the next. While it turns those into gradients, the other consumer has the tensor cores.
#pragma once

#include "cuda/sm90/attention_row_terms.cuh"
#include "cuda/sm90/attention_terms.cuh"

namespace brickwork::cuda::sm90 {

/// Adds to the parts of a lane's two rows, which take turns.
template <class T, int kCount>
__device__ __forceinline__ void add_dots(float (&dots)[4], const uint32_t (&left)[kCount],
                                         const uint32_t (&right)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto x = bits_as<Vector<T, 2>>(left[i]);
    const auto y = bits_as<Vector<T, 2>>(right[i]);
    dots[i % 4] = fmaf(x.at[0], y.at[0], fmaf(x.at[1], y.at[1], dots[i % 4]));
  }
}

/// What a lane holds of its tile's queries.
template <class Config>
struct OwnQueries {
  using Consumer = AttentionConsumer<Config>;

  typename Consumer::OwnTokens q;
  /// Unless the columns are halved. Then it stays in the pair of slots, which has served so many `tiles`.
  typename Consumer::OwnTokens grad_out;
  uint32_t tiles;
  /// As in CellTerms, but the first to base 2.
  float exponent_offsets[2];
  float gradient_offsets[2];

  /// Also completes their terms, and leaves those for the keys' pass.
  __device__ __forceinline__ void load(Consumer& consumer, const OwnCell& own) {
    const AttentionParams& params = consumer.params;
    float dots[4] = {};
    if constexpr (Config::kIsHalved) {
      consumer.load_own_queries(q);
      Barrier::wait(&consumer.channels.own_barriers(0).full, tiles++ & 1U);
#pragma unroll 1
      for (int offset = 0; offset < Config::kSlotBytes; offset += kPanelBytes) {
        uint32_t pair[2][kUnit / kSlice * 4];
        for (int side = 0; side < 2; ++side)
          consumer.load_tokens(pair[side], consumer.channels.own_slot(0, side) + offset);
        add_dots<typename Config::T>(dots, pair[1], pair[0]);
      }
    } else {
      typename Consumer::OwnTokens out;
      consumer.load_own_queries(q, grad_out, out);
      add_dots<typename Config::T>(dots, out, grad_out);
    }
    const CellTerms& given = consumer.channels.attachment(consumer.owner).terms[consumer.cell];
    CellTerms& terms =
        params.terms[(int64_t{own.tile.batch} * params.problem.heads + own.tile.head) * params.query_cells +
                     own.tile.first_token / kCellTokens];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const RowOffsets offsets =
          RowOffsets::read(given, row_at(slot)).less(row_sum(dots[slot] + dots[slot + 2]), params);
      exponent_offsets[slot] = offsets.score * params.scale;
      gradient_offsets[slot] = offsets.gradient;
      if (lane_member() == 0 && own.tile.first_token < params.problem.queries)
        offsets.write(terms, row_at(slot));
    }
  }
};

template <class Config>
class QueryGradient {
  using Consumer = AttentionConsumer<Config>;
  using Scores = typename Consumer::Scores;
  using Weights = typename Consumer::Weights;

 public:
  __device__ explicit QueryGradient(Consumer& consumer) : consumer_(consumer), channels_(consumer.channels) {}

  __device__ __forceinline__ void run() {
    const AttentionParams& params = consumer_.params;
    for (OwnCell own{};;) {
      channels_.wait_for_stage();
      Scores scores = {};
      if (step_.has(Message::kNextIsSpecial)) [[unlikely]] {
        const StepFlags special = consumer_.flags();
        if (special.has(Message::kStop)) return;
        if (special.has(Message::kFirst)) {
          own = consumer_.own_cell();
          queries_.load(consumer_, own);
        }
        if (special.has(Message::kHasCuts) && !consumer_.adds_terms()) consumer_.drop_cuts(scores);
      }
      Weights rounded;
      differentiate(scores, rounded, channels_.no_step());
      while (consumer_.overlaps_next(step_)) {
        start_sums(rounded);
        const HeldStep previous = channels_.leave_step();
        channels_.wait_for_stage();
        differentiate(scores, rounded, previous);
      }
      start_sums(rounded);

      cute::warpgroup_wait<0>();
      pin(grad_q_);
      channels_.leave_step().release();
      if (step_.has(Message::kLast)) [[unlikely]] {
        const auto scale = static_cast<float>(params.problem.scale) * params.dropout_factor;
        consumer_.store(0, own.unless_unused(used_), grad_q_, {scale, scale});
      }
    }
  }

 private:
  /// Finds the gradients of the current step's scores. Only the first step of a run adds to `scores`.
  __device__ __forceinline__ void differentiate(Scores& scores, Weights& rounded, const HeldStep& previous) {
    const uint32_t kept = consumer_.adds_terms() ? StepTerms(consumer_).start(scores) : 0;
    consumer_.start_scores(scores, queries_.q, 0, !previous.is_held);
    // The gradients need the registers of the previous step's.
    cute::warpgroup_wait<1>();
    Scores gradients;
    if constexpr (Config::kIsHalved) {
      // There are only two stages.
      previous.release();
      consumer_.start_scores_from_pair(gradients, 0, 1, false);
    } else {
      consumer_.start_scores(gradients, queries_.grad_out, 1, false);
    }
    const Survivors survivors = consumer_.survivors();
    step_ = consumer_.flags();
    const PresentCells present = consumer_.present();
    used_ = (step_.has(Message::kFirst) ? 0 : used_) | present.bits;

    cute::warpgroup_wait<1>();
    pin(scores);
    if (!Config::kIsHalved) previous.release();
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) {
      const float offset = present.or_dropped(i, queries_.exponent_offsets[row_slot(i)]);
      scores[i] = power_of_two(fmaf(scores[i], consumer_.params.scale, offset));
    }
    consumer_.complete(scores);

    cute::warpgroup_wait<0>();
    pin(gradients);
    pin(grad_q_);
    if (Config::kIsHalved)
      arrive_if(step_.has(Message::kLast) && lane_id() == 0, channels_.own_barriers(0).empty);
    if (consumer_.drops_out()) {
#pragma unroll
      for (int i = 0; i < Consumer::kScores; ++i) gradients[i] = survivors.has(i) ? gradients[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i)
      gradients[i] = scores[i] * (gradients[i] + queries_.gradient_offsets[row_slot(i)]);
    if (consumer_.adds_terms()) StepTerms(consumer_).add_gradients(gradients, kept);
    Consumer::round(rounded, gradients);
  }

  __device__ __forceinline__ void start_sums(Weights& rounded) {
    consumer_.start_sums(grad_q_, rounded, channels_.slot_steps(0), !step_.has(Message::kFirst));
  }

  Consumer& consumer_;
  Channels<Config>& channels_;
  typename Consumer::Sums grad_q_ = {};
  OwnQueries<Config> queries_{};
  StepFlags step_{Message::kNextIsSpecial};
  /// The present cells of all the tile's steps so far.
  uint32_t used_ = 0;
};

}  // namespace brickwork::cuda::sm90
