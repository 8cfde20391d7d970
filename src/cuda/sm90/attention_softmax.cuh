// The running softmax of the forward pass.
#pragma once

#include <cfloat>

#include "cuda/sm90/attention_channels.cuh"

namespace brickwork::cuda::sm90 {

/// The cells of a step that a warp keeps. Dropping the others takes no branch and next to no time.
struct PresentCells {
  static constexpr uint32_t kAll = 0x01010101U;

  uint32_t bits;

  __device__ bool has(int cell) const { return (bits >> (8 * cell) & 1U) != 0; }
  /// What to add to the exponent of a score.
  __device__ float or_dropped(int score, float offset) const {
    return has(score / kSquareSums) ? offset : -INFINITY;
  }
};

struct FinishedRow {
  RowStatistics<float> statistics;
  /// For its sums of values.
  float factor;
};

/// Of a lane's two rows, with exponents to base 2.
///
/// Most steps keep the shifts, and so need no maximum. Only if a lane's weights come out too large is the
/// step done again. A weight that dwarfs all before it therefore still comes out as exactly 1.
class RunningSoftmax {
 public:
  /// Turns scores into rounded weights. It `kSkips` absent cells by branches, which pays where the
  /// exponentials take longer than the products.
  template <class T, bool kSkips, int kCount>
  __device__ __forceinline__ void add(const float (&scores)[kCount], PresentCells present, float scale,
                                      uint32_t (&weights)[kCount / 2]) {
    sums_[0] += added_[0];
    sums_[1] += added_[1];
    if (kSkips && (~present.bits & PresentCells::kAll) != 0) {
      weigh<T, true>(scores, present, scale, weights);
    } else {
      weigh<T, false>(scores, kSkips ? PresentCells{PresentCells::kAll} : present, scale, weights);
    }
  }

  /// If so in any lane, the whole warp must `add_again`.
  __device__ __forceinline__ bool has_large_weights() const {
    return fmaxf(added_[0], added_[1]) > kLargestSum;
  }

  /// Replaces the last step. Earlier results must be multiplied by `factors`.
  template <class T, int kCount>
  __device__ __forceinline__ void add_again(const float (&scores)[kCount], PresentCells present, float scale,
                                            uint32_t (&weights)[kCount / 2], float (&factors)[2]) {
    follow_maximum(scores, present, scale, factors);
    weigh<T, false>(scores, present, scale, weights);
  }

  /// For a whole warp.
  __device__ __forceinline__ FinishedRow finish(const AttentionParams& params, int slot, bool is_live) const {
    const float sum = row_sum(is_live ? sums_[slot] + added_[slot] : 0);
    const float shift = is_live && shifts_[slot] != kNoShift ? shifts_[slot] : 0;
    request_repair_if(fabsf(shift) > kLargestExponent || !(sum < INFINITY), params);
    return {{shift * std::numbers::ln2_v<float>, __logf(sum)},
            sum == 0 ? 0 : __fdividef(params.dropout_factor, sum)};
  }

 private:
  static constexpr float kNoShift = -FLT_MAX;
  /// A little more than a lane's weights in a row add up to if none is above 1.
  static constexpr float kLargestSum = 20;

  template <class T, bool kSkips, int kCount>
  __device__ __forceinline__ void weigh(const float (&scores)[kCount], PresentCells present, float scale,
                                        uint32_t (&weights)[kCount / 2]) {
    // Adding to -0 takes no instruction.
    added_[0] = added_[1] = -0.0F;
#pragma unroll
    for (int cell = 0; cell < kCount / kSquareSums; ++cell) {
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[4 * cell + i] = 0;
      if (kSkips && !present.has(cell)) continue;
      float square[kSquareSums];
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const int score = cell * kSquareSums + i;
        square[i] =
            power_of_two(fmaf(scores[score], scale, present.or_dropped(score, -shifts_[row_slot(i)])));
        added_[row_slot(i)] += square[i];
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
      // Rounded up, so that even a huge score gets a finite weight.
      const float top = fmaxf(shifts_[slot], __fmul_ru(row_max(tops[slot]), scale));
      factors[slot] = power_of_two(shifts_[slot] - top);
      shifts_[slot] = top;
      sums_[slot] *= factors[slot];
    }
  }

  float shifts_[2] = {kNoShift, kNoShift};
  /// Over this lane's columns, before the last step and in it.
  float sums_[2] = {};
  float added_[2] = {};
};

}  // namespace brickwork::cuda::sm90
