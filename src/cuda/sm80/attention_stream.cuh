// The loop that all attention passes share: brings a tile's steps through shared memory and multiplies them.
//
// Each warp owns one cell of the tile, and skips the cells of a step that it does not keep. So what those
// hold has no effect, not even NaN.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/common/attention_extras.cuh"
#include "cuda/common/attention_lengths.cuh"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/warp_math.cuh"

namespace brickwork::cuda::sm80 {

/// Tokens in shared memory, as a factor that is summed over its columns or, if not `kOverColumns`, its
/// tokens.
template <class T, bool kOverColumns>
struct TokenRows {
  static constexpr bool kDepthContiguous = kOverColumns;
  T* data;
  int pitch;

  __device__ T& at(int row, int k) const {
    return kOverColumns ? data[row * pitch + k] : data[k * pitch + row];
  }
};

/// Side 0 is q and k, whose product is the scores. Side 1 is grad_out and v.
template <Precision kPrecision, Pass kPass>
class AttentionStream {
 public:
  using Math = WarpMath<kPrecision>;
  using T = typename Math::Element;
  using A = Accumulator<T>;
  static constexpr bool kByKeys = kPass == Pass::kKeyGradients;
  static constexpr int kCells = step_cells(kPass, sizeof(T));
  static constexpr int kSquares = summed_columns(sizeof(T)) / kSquare;
  static constexpr int kProducts = kPass == Pass::kForward ? 1 : 2;
  using Products = A[kProducts][kCells][kSquareSums];
  using Sums = A[kSquares][kSquareSums];
  using Extras = CellExtras<T, kByKeys>;
  /// In exact float32 one chain of thousands of like terms would drift. So a tile runs in legs, whose sums
  /// meet in the result's memory.
  static constexpr bool kHasLegs = kPrecision == Precision::kFloat32;
  static constexpr bool kMayBeCut = kPrecision != Precision::kFloat64;

  __device__ AttentionStream(const AttentionParams& params, char* shared, const Tile& tile,
                             const TileTask& task, int first_column)
      : p_(params.problem),
        params_(params),
        memory_(params.memory),
        shared_(shared),
        tile_(tile),
        first_column_(first_column),
        slot_(task.slot),
        walker_(p_, tile, range_of(p_, tile, task)) {}

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  __device__ int32_t own_token() const { return tile_.first_token + warp() * kCellTokens; }
  __device__ const TileRange<kByKeys>& range() const { return walker_.range(); }

  __device__ bool has_ended() const { return !kHasLegs || !more_; }
  __device__ bool is_first_leg() const { return !kHasLegs || legs_ == 1; }

  /// Calls `finish(products)` for each step of the next leg in which this warp keeps a pair. The scores come
  /// complete, with -inf for dropped pairs.
  template <class Finish>
  __device__ __forceinline__ void run_leg(const Finish& finish) {
    ++legs_;
    // The tile's first round only loads. Each warp ends its legs by itself, between two barriers.
    for (int cells = 0; more_ && (!kHasLegs || cells < kLegCells); started_ = true) {
      cells += count_bits(step_.present);
      more_ = walker_.next([] {});
      const Step next = latest_step();
      Products products = {};
      const bool multiplies = step_.present != 0;
      for (int32_t column = 0;; column += memory_.depth) {
        const bool is_last = column >= max(p_.dim, kProducts == 1 ? 0 : p_.value_dim);
        if (memory_.resident ? column > 0 : !started_) break;
        wait();
        if (memory_.resident ? !started_ : !is_last) load_own(column);
        if (!memory_.resident || more_) {
          load_other(memory_.resident ? Step{next} : Step{step_}, memory_.resident ? stage_ ^ 1 : 0,
                     is_last && !memory_.resident ? first_column_ : column);
        }
        if (!memory_.resident) wait();
        if (is_last) break;
        if (multiplies) multiply(products, column);
      }
      if (multiplies) {
        complete_scores(products[0]);
        finish(products);
      }
      step_ = next;
      stage_ ^= int{memory_.resident};
    }
    if (has_ended()) wait();
  }

  /// The following serve `finish`.
  __device__ bool has(int cell) const { return ((step_.present >> cell) & 1U) != 0; }
  /// Bit i is set if the mask keeps sum i.
  __device__ uint32_t kept(int cell) const { return kept_ >> (cell * kSquareSums); }
  __device__ int32_t matrix() const { return tile_.batch * p_.heads + step_.head; }

  __device__ Extras extras(int cell) const {
    const int32_t token = token_of(step_, cell);
    return {p_, matrix(), kByKeys ? token : own_token(), kByKeys ? own_token() : token};
  }

  __device__ const RowTerms<A>& row_terms(int cell, int query) const {
    return row_terms_of(stage_)[cell * kCellTokens + query];
  }

  /// Adds `weights` times one cell of the streamed tokens of a side.
  __device__ __forceinline__ void accumulate(Sums& sums, const A* weights, int side, int cell) const {
    const TokenRows<T, false> tokens{other(stage_, side) + cell * kCellTokens * memory_.other_pitch +
                                         (memory_.resident ? first_column_ : 0),
                                     memory_.other_pitch};
    const TokenRows<T, true> factor{
        reinterpret_cast<T*>(shared_ + memory_.factors_offset) + warp() * kSquare * kFactorPitch,
        kFactorPitch};
    if constexpr (!kIsHalf<T>) {
      // Only in half types do sums lie as a left factor does.
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) factor.at(row_of_sum(i), col_of_sum(i)) = weights[i];
      __syncwarp();
    }
    const int32_t columns = width(side) - first_column_;
#pragma unroll 1
    for (int k = 0; k < kCellTokens; k += Math::kSlice) {
      typename Math::Left left;
      if constexpr (kIsHalf<T>) {
        round_square<T>(weights, left.at);
      } else {
        Math::load(left, factor, 0, k);
      }
      constexpr int kTogether = 2;
#pragma unroll
      for (int first = 0; first < kSquares; first += kTogether) {
        if (first * kSquare >= columns) break;
#pragma unroll
        for (int square = first; square < first + kTogether; ++square) {
          typename Math::Right right;
          Math::load(right, tokens, square * kSquare, k);
          Math::multiply(sums[square], left, right);
        }
      }
    }
  }

  __device__ __forceinline__ void store_statistics(int32_t query, const RowStatistics<A>& statistics) const {
    if constexpr (kMayBeCut) {
      if (is_part()) {
        params_.list.parts.statistics[slot_ * kOwnTokens + query - tile_.first_token] = statistics;
        return;
      }
    }
    write_statistics(p_, tile_.batch, tile_.head, query, statistics);
  }

  /// Adds a leg's sums to what earlier legs have left of this warp's rows, which counts `fading` times. The
  /// last leg multiplies each row by its factor.
  __device__ __forceinline__ void store(int result, Sums& sums, const A (&factors)[2],
                                        const A (&fading)[2] = {1, 1}) const {
    const HeadTensor& to = is_part() ? params_.list.parts.results[result] : result_of(p_, kPass, result);
    // Parts are joined in whole vectors.
    const int32_t columns = ((result_width(p_, kPass, result) + kWidth - 1) & -kWidth) - first_column_;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int32_t token = own_token() + row_at(slot);
      if (token >= (kByKeys ? p_.keys : p_.queries)) continue;
      T* row = to.at<T>(is_part() ? slot_ : tile_.batch, tile_.head,
                        is_part() ? token - tile_.first_token : token, first_column_ + col_at(0));
      const A factor = has_ended() ? factors[slot] : 1;
      // Padding may have met NaN in the cell that it shares with live tokens.
      const bool is_zero = token >= range().own_end || (kPass == Pass::kForward && factor == 0);
      const auto for_each_pair = [&](const auto& visit) {
#pragma unroll
        for (int half = 0; half < 2 * kSquares; ++half) {
          if (col_at(0) + half * 8 < columns) {
            visit(sums[half / 2] + half % 2 * 4 + slot * 2,
                  reinterpret_cast<Vector<T, 2>&>(row[to.column_offset(half * 8)]));
          }
        }
      };
      // With no store between them, the loads overlap.
      if (!is_first_leg()) {
        for_each_pair([&](A* pair, Vector<T, 2> earlier) {
          for (int i = 0; i < 2; ++i) pair[i] += fading[slot] * static_cast<A>(earlier.at[i]);
        });
      }
      for_each_pair([&](const A* pair, Vector<T, 2>& target) {
        target = round_pair<T>(is_zero ? 0 : pair[0] * factor, is_zero ? 0 : pair[1] * factor);
      });
    }
  }

 private:
  static constexpr int kWidth = Vector<T>::kSize;
  static constexpr int kFactorPitch = kCellTokens + kWidth;
  static constexpr int kLegCells = 24;

  struct Step {
    /// Of cell `lane % kCells`.
    int32_t token;
    /// A bit for each cell: whether any warp keeps some of it, whether this one does, and whether it also
    /// drops some.
    uint32_t loaded;
    uint32_t present;
    uint32_t cut;
    int32_t head;
    int32_t source;
  };

  __device__ __forceinline__ static TileRange<kByKeys> range_of(const AttentionProblem& p, const Tile& tile,
                                                                const TileTask& task) {
    TileRange<kByKeys> range(p, tile, kOwnTokens);
    if (task.parts > 1) range.narrow(p, longest_line(p, tile, range), task.part, task.parts);
    return range;
  }

  __device__ bool is_part() const { return slot_ != TileTask::kWhole; }

  __device__ __forceinline__ Step latest_step() const {
    const StreamedCell& cell = walker_.cell();
    const auto cells_with = [&](uint32_t bits) {
      return __ballot_sync(kAllLanes, bits != 0) >> walker_.first_lane() & low_bits(kCells);
    };
    return {__shfl_sync(kAllLanes, cell.token, walker_.first_lane() + lane_id() % kCells),
            cells_with(cell.present),
            cells_with(cell.present & 1U << warp()),
            cells_with(cell.cut & 1U << warp()),
            walker_.head(),
            walker_.source()};
  }

  __device__ static int32_t token_of(const Step& step, int cell) {
    return __shfl_sync(kAllLanes, step.token, cell);
  }
  __device__ int32_t width(int side) const { return side == 0 ? p_.dim : p_.value_dim; }
  __device__ const HeadTensor& by_query(int side) const { return side == 0 ? p_.q : p_.grad_out; }
  __device__ const HeadTensor& by_key(int side) const { return side == 0 ? p_.k : p_.v; }
  __device__ T* own(int side) const { return reinterpret_cast<T*>(shared_ + side * memory_.own_bytes); }

  __device__ T* other(int stage, int side) const {
    return reinterpret_cast<T*>(shared_ + memory_.other_offset + (2 * stage + side) * memory_.other_bytes);
  }

  __device__ RowTerms<A>* row_terms_of(int stage) const {
    return reinterpret_cast<RowTerms<A>*>(shared_ + memory_.row_terms_offset) + stage * kCells * kCellTokens;
  }

  __device__ static void wait() {
    wait_for_all_copies();
    __syncthreads();
  }

  __device__ static void copy_vector(void* to, const void* from, int bytes) {
    start_cut_copy(cute::cast_smem_ptr_to_uint(to), from, bytes);
  }

  /// Eight lanes share a row. Dead tokens, and columns past the tensor's, arrive as zeros.
  __device__ __forceinline__ void load_cell(T* to, int pitch, const HeadTensor& from, int32_t head,
                                            int32_t token, int32_t live, int32_t column,
                                            int32_t width) const {
    const int row = static_cast<int>(threadIdx.x / 8);
    const bool is_live = token + row < live;
    const T* source = from.at<const T>(tile_.batch, head, is_live ? token + row : token, 0);
    const int32_t inside = is_live ? width - column : 0;
#pragma unroll 2
    for (int at = threadIdx.x % 8 * kWidth; at < pitch - kWidth; at += 8 * kWidth) {
      copy_vector(to + row * pitch + at, source + from.column_offset(column + at),
                  clamped(inside - at, 0, kWidth) * int{sizeof(T)});
    }
  }

  __device__ __forceinline__ void load_own(int32_t column) const {
#pragma unroll 1
    for (int i = 0; i < kProducts * kAttentionWarps; ++i) {
      const int side = i / kAttentionWarps;
      const int first = i % kAttentionWarps * kCellTokens;
      if (tile_.first_token + first >= range().own_end) continue;
      load_cell(own(side) + first * memory_.own_pitch, memory_.own_pitch,
                kByKeys ? by_key(side) : by_query(side), tile_.head, tile_.first_token + first,
                range().own_end, column, width(side));
    }
  }

  __device__ __forceinline__ void load_other(const Step& step, int stage, int32_t column) const {
    const int32_t head = kByKeys ? step.head : step.head / p_.group();
#pragma unroll 1
    for (int cell = 0; cell < kCells; ++cell) {
      if (((step.loaded >> cell) & 1U) == 0) continue;
      const int32_t token = token_of(step, cell);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        load_cell(other(stage, side) + cell * kCellTokens * memory_.other_pitch, memory_.other_pitch,
                  kByKeys ? by_query(side) : by_key(side), head, token,
                  kByKeys ? range().live_queries : range().live_keys, column, width(side));
      }
      if (kByKeys && threadIdx.x < kCellTokens * sizeof(RowTerms<A>) / kVectorBytes) {
        const auto* from = static_cast<const RowTerms<A>*>(params_.row_terms) +
                           (int64_t{tile_.batch} * p_.heads + head) * round_up(p_.queries, kCellTokens) +
                           token;
        copy_vector(reinterpret_cast<uint4*>(row_terms_of(stage) + cell * kCellTokens) + threadIdx.x,
                    reinterpret_cast<const uint4*>(from) + threadIdx.x, kVectorBytes);
      }
    }
  }

  __device__ __forceinline__ void multiply(Products& products, int32_t column) const {
#pragma unroll
    for (int side = 0; side < kProducts; ++side) {
      const TokenRows<T, true> left_rows{own(side), memory_.own_pitch};
      const TokenRows<T, true> right_rows{other(stage_, side), memory_.other_pitch};
      const int depth = min(memory_.depth, width(side) - column);
#pragma unroll 2
      for (int k = 0; k < depth; k += Math::kSlice) {
        typename Math::Left left;
        Math::load(left, left_rows, warp() * kCellTokens, k);
#pragma unroll
        for (int cell = 0; cell < kCells; ++cell) {
          typename Math::Right right;
          Math::load(right, right_rows, cell * kCellTokens, k);
          Math::multiply(products[side][cell], left, right);
        }
      }
    }
  }

  /// Never fused with a later subtraction, so that equal scores stay equal to their maximum.
  __device__ static float scaled(float score, float scale) { return __fmul_rn(score, scale); }
  __device__ static double scaled(double score, double scale) { return __dmul_rn(score, scale); }

  __device__ __forceinline__ void complete_scores(A (&scores)[kCells][kSquareSums]) {
    kept_ = 0;
    const auto scale = static_cast<A>(p_.scale);
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const bool is_present = has(cell);
      uint32_t kept = is_present ? low_bits(kSquareSums) : 0;
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i)
        scores[cell][i] = is_present ? scaled(scores[cell][i], scale) : -INFINITY;
      if (((step_.cut >> cell) & 1U) != 0) {
        const int32_t token = token_of(step_, cell);
        kept = drop_scores<kByKeys>(scores[cell],
                                    CellMask(p_, range(), step_.source, kByKeys ? token : own_token(),
                                             kByKeys ? own_token() : token));
      }
      kept_ |= kept << (cell * kSquareSums);
      if ((p_.bias.present || p_.relative.count > 0) && is_present)
        extras(cell).add_terms(scores[cell], kept);
    }
  }

  const AttentionProblem& p_;
  const AttentionParams& params_;
  const AttentionMemory& memory_;
  char* shared_;
  Tile tile_;
  int32_t first_column_;
  int32_t slot_;
  StepWalker<kByKeys, kCells> walker_;
  Step step_{};
  uint32_t kept_ = 0;
  int stage_ = 0;
  int legs_ = 0;
  bool started_ = false;
  bool more_ = true;
};

}  // namespace brickwork::cuda::sm80
