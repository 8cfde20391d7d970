// Bias and relative terms in the Hopper kernels. Consumers read them from global memory, as shared memory is
// full, and start the product of a step from them.
#pragma once

#include "cuda/common/attention_extras.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/sm90/attention_far_terms.cuh"

namespace brickwork::cuda::sm90 {

/// For the planner: the offset of a cell. The arithmetic is that of Operand::locate, in 32 bits, as a longer
/// division is a call.
__device__ __forceinline__ uint32_t find_bias(const AttentionParams& params, int32_t batch, int32_t head,
                                              int32_t query, int32_t key) {
  const Operand& bias = params.problem.bias.values;
  const uint32_t own = params.bias.matrix(batch, head);
  if (!bias.sparse) return own + params.bias.offset(query, key);
  const LayoutIndex& index = bias.index;
  const auto inner_repeats = static_cast<uint32_t>(index.inner_repeats);
  const uint32_t outer = own / inner_repeats / static_cast<uint32_t>(index.source_batches);
  const uint32_t source = own / inner_repeats % static_cast<uint32_t>(index.source_batches);
  const int32_t first = index.rows.offsets[source * index.rows.lines];
  const int32_t count = index.rows.offsets[(source + 1) * index.rows.lines] - first;
  const Matrix matrix{
      0, source * index.rows.lines, source * index.cols.lines,
      (outer * index.source_nnz + first) * inner_repeats + own % inner_repeats * count - first};
  const int64_t position = bias.find(matrix, query >> bias.block_shift, key >> bias.block_shift);
  return position == kAbsent ? ScoreMatrix::kNowhere
                             : static_cast<uint32_t>(bias.offset_in_block(position, query, key));
}

/// For the planner: brings the first `rows` of a cell into L2.
__device__ __forceinline__ void prefetch_bias(const AttentionParams& params, uint32_t corner, int rows) {
  if (params.bias.col_stride != 1 || params.bias.row_stride == 0) return;
  const uint64_t bytes = params.problem.bias.is_wide ? sizeof(float) : kElementBytes;
  const char* row = static_cast<const char*>(params.bias.data) + corner * bytes;
#pragma unroll 4
  for (int i = 0; i < rows; ++i, row += params.bias.row_stride * bytes) prefetch_line(row);
}

/// For one warp, in the current step.
template <class Config>
class StepTerms {
  using Consumer = AttentionConsumer<Config>;
  using Scores = typename Consumer::Scores;
  using Extras = CellExtras<typename Config::T, Config::kByKeys>;
  static constexpr bool kByKeys = Config::kByKeys;

 public:
  __device__ explicit StepTerms(const Consumer& consumer)
      : consumer_(consumer), params_(consumer.params), p_(params_.problem), own_(consumer.own_cell().tile) {
    if (kByKeys) own_.head = consumer.channels.message().streamed_head;
  }

  /// Sets the scores to the terms divided by the scale, or to -inf. Returns a bit for each kept pair.
  __device__ __forceinline__ uint32_t start(Scores& scores) const {
#pragma unroll
    for (float& score : scores) score = 0;
    uint32_t kept = consumer_.flags().has(Message::kHasCuts) ? consumer_.drop_cuts(scores) : ~0U;
    kept &= (consumer_.present().bits & PresentCells::kAll) * 0xffU;
    if (p_.bias.present) {
      p_.bias.is_wide ? add_bias<float>(scores, kept) : add_bias<typename Config::T>(scores, kept);
    }
#pragma unroll 1
    for (int term = 0; term < p_.relative.count; ++term) {
      if (const FarTerm far(consumer_, own_, term); far.is_far()) {
        far.add(scores, kept);
        continue;
      }
      for_each_cell(scores, [&](int cell, float* square) {
        extras(cell).add_relative(term, square, kept >> (cell * kSquareSums));
      });
    }
    // Rounding towards 0 stops a huge term at the largest float, so it stays finite and is noticed.
    constexpr float kMagnifier = 0x1p68F;
    const float factor = __fdividef(kLog2E / kMagnifier, params_.scale);
#pragma unroll
    for (float& score : scores) score = __fmul_rz(score, kMagnifier) * factor;
    return kept;
  }

  /// `gradients` are those of the scores, divided by dropout's factor.
  __device__ __forceinline__ void add_gradients(const Scores& gradients, uint32_t kept) const {
    // Both halves of the columns have found the same gradients.
    if (consumer_.first_column() != 0) return;
    const bool adds_bias = Extras::adds_bias_gradient(p_);
    uint32_t near_terms = 0;
    if constexpr (!kByKeys) {
#pragma unroll 1
      for (int term = 0; term < p_.relative.count; ++term) {
        const FarTerm far(consumer_, own_, term);
        if (far.is_far()) far.add_gradients(gradients, kept, params_.dropout_factor);
        near_terms |= far.is_far() ? 0 : 1U << term;
      }
    }
    if (!adds_bias && near_terms == 0) return;
    Scores own;
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) own[i] = gradients[i];
    for_each_cell(own, [&](int cell, float* square) {
      if (!consumer_.present().has(cell)) return;
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i)
        square[i] = (kept >> (cell * kSquareSums + i) & 1U) != 0 ? square[i] * params_.dropout_factor : 0;
      if (adds_bias && bias_corner(cell) != ScoreMatrix::kNowhere) add_bias_gradient(cell, square);
      if constexpr (!kByKeys) extras(cell).add_relative_gradients(square, near_terms);
    });
  }

 private:
  /// Calls `visit(cell, its scores)` in a loop that stays one, which saves code and registers. The cells take
  /// turns at the front.
  template <class Visit>
  __device__ __forceinline__ static void for_each_cell(Scores& scores, const Visit& visit) {
    constexpr int kOthers = Consumer::kScores - kSquareSums;
#pragma unroll 1
    for (int cell = 0; cell < kStepCells; ++cell) {
      float square[kSquareSums];
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) square[i] = scores[i];
      visit(cell, square);
#pragma unroll
      for (int i = 0; i < kOthers; ++i) scores[i] = scores[i + kSquareSums];
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) scores[kOthers + i] = square[i];
    }
  }

  __device__ int32_t query(int cell) const {
    return kByKeys ? consumer_.channels.message().tokens[cell] : own_.first_token;
  }
  __device__ int32_t key(int cell) const {
    return kByKeys ? own_.first_token : consumer_.channels.message().tokens[cell];
  }
  __device__ Extras extras(int cell) const {
    return {p_, own_.batch * p_.heads + own_.head, query(cell), key(cell)};
  }

  __device__ static bool in_pairs(const ScoreMatrix& matrix) { return !kByKeys && matrix.has_pairs; }

  __device__ uint32_t bias_corner(int cell) const {
    return consumer_.channels.attachment(consumer_.owner).bias_corners[consumer_.cell * kStepCells + cell];
  }

  /// From the corner of a cell.
  __device__ static uint32_t offset_of(const ScoreMatrix& matrix, int sum) {
    return kByKeys ? matrix.offset(col_of_sum(sum), row_of_sum(sum))
                   : matrix.offset(row_of_sum(sum), col_of_sum(sum));
  }

  /// Loads `kRun` elements at a time, and all of them before it uses any. The scores must be 0 or -inf.
  template <class Element, int kRun>
  __device__ __forceinline__ void add_bias(Scores& scores, uint32_t kept) const {
    using Run = Vector<Element, kRun>;
    using Word = std::conditional_t<sizeof(Run) == 2, uint16_t,
                                    std::conditional_t<sizeof(Run) == 4, uint32_t, uint64_t>>;
    const auto* data = static_cast<const Element*>(params_.bias.data);
    Word runs[Consumer::kScores / kRun] = {};
#pragma unroll
    for (int cell = 0; cell < kStepCells; ++cell) {
      const uint32_t corner = bias_corner(cell);
      if (corner == ScoreMatrix::kNowhere) kept &= ~(0xffU << cell * kSquareSums);
#pragma unroll
      for (int sum = 0; sum < kSquareSums; sum += kRun) {
        const int i = cell * kSquareSums + sum;
        const Element* from = kRun == 1 ? data + (corner + offset_of(params_.bias, sum))
                                        : data + (corner + offset_of(params_.bias, sum & 2)) + sum / 4 * 8;
        if ((kept >> i & low_bits(kRun)) != 0) runs[i / kRun] = __ldg(reinterpret_cast<const Word*>(from));
      }
    }
#pragma unroll
    for (int i = 0; i < Consumer::kScores; ++i) {
      if ((kept >> i & 1U) != 0) scores[i] = static_cast<float>(bits_as<Run>(runs[i / kRun]).at[i % kRun]);
    }
  }

  template <class Element>
  __device__ __forceinline__ void add_bias(Scores& scores, uint32_t kept) const {
    in_pairs(params_.bias) ? add_bias<Element, 2>(scores, kept) : add_bias<Element, 1>(scores, kept);
  }

  __device__ __forceinline__ void add_bias_gradient(int cell, const float* square) const {
    const ScoreMatrix& sums = params_.bias_sums;
    float* to =
        static_cast<float*>(sums.data) +
        (p_.bias.sums.sparse ? bias_corner(cell)
                             : sums.matrix(own_.batch, own_.head) + sums.offset(query(cell), key(cell)));
    if (!in_pairs(sums)) {
      extras(cell).add_bias_gradient(to, square);
      return;
    }
#pragma unroll
    for (int i = 0; i < kSquareSums; i += 2) {
      if (square[i] == 0 && square[i + 1] == 0) continue;
      atomicAdd(reinterpret_cast<float2*>(to + offset_of(sums, i)), {square[i], square[i + 1]});
    }
  }

  const Consumer& consumer_;
  const AttentionParams& params_;
  const AttentionProblem& p_;
  /// With the query's head.
  Tile own_;
};

}  // namespace brickwork::cuda::sm90
