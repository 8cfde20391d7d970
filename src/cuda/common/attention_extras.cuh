// Bias, relative terms and dropout, on one cell of scores in the layout of square.cuh.
#pragma once

#include "cuda/common/attention_walk.cuh"

namespace brickwork::cuda {

/// `survivors` is as in CellExtras.
template <class A>
__device__ __forceinline__ void drop_out(A* values, uint32_t survivors) {
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) {
    values[i] *= (survivors & (1U << i)) != 0 ? 1 : 0;
  }
}

template <class T, bool kByKeys>
class CellExtras {
  using A = Accumulator<T>;

 public:
  /// `matrix` is batch * heads + head.
  __device__ CellExtras(const AttentionProblem& p, int32_t matrix, int32_t query, int32_t key)
      : p_(p), matrix_(matrix), query_(query), key_(key) {}

  /// To the sums whose bits are set in `kept`, none of which lies outside the matrix.
  __device__ __forceinline__ void add_terms(A* scores, uint32_t kept) const {
    if (p_.bias.present) {
      if (!kIsHalf<T> || p_.bias.is_wide) {
        if (const A* from = corner<const A>(p_.bias.values)) add_bias(from, scores, kept);
      } else if constexpr (kIsHalf<T>) {
        if (const T* from = corner<const T>(p_.bias.values)) add_bias(from, scores, kept);
      }
    }
    for (int term = 0; term < p_.relative.count; ++term) add_relative(term, scores, kept);
  }

  __device__ __forceinline__ void add_relative(int term, A* scores, uint32_t kept) const {
    int32_t columns[kSquareSums];
    find_columns(term, columns);
    A terms[kSquareSums] = {};
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      if (columns[i] >= 0 && (kept & (1U << i)) != 0)
        terms[i] = relative_row<const A>(p_.relative.scores, i)[columns[i]];
    }
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) scores[i] += terms[i];
  }

  /// Bit i is set if dropout keeps sum i.
  __device__ __forceinline__ uint32_t survivors(uint64_t matrix_key) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      if (p_.dropout.keeps(Dropout::query_key(matrix_key, query_ + query_of(i)),
                           Dropout::key_key(matrix_key, key_ + key_of(i)))) {
        bits |= 1U << i;
      }
    }
    return bits;
  }

  /// Adds the gradients of the scores to this pass's share of the sums. They are 0 for dropped pairs.
  __device__ __forceinline__ void add_gradients(const A* gradients) const {
    if (adds_bias_gradient(p_)) {
      if (A* to = corner<A>(p_.bias.sums)) add_bias_gradient(to, gradients);
    }
    if constexpr (!kByKeys) add_relative_gradients(gradients, low_bits(p_.relative.count));
  }

  __device__ static bool adds_bias_gradient(const AttentionProblem& p) {
    return p.bias.wants_gradient && kByKeys == (p.bias.sums.row_stride == 0);
  }

  /// `terms` has a bit for each.
  __device__ __forceinline__ void add_relative_gradients(const A* gradients, uint32_t terms) const {
#pragma unroll 1
    for (; terms != 0; terms &= terms - 1) add_relative_gradient(lowest_bit(terms), gradients);
  }

  /// `corner` is the cell's first element.
  __device__ __forceinline__ void add_bias_gradient(A* corner, const A* gradients) const {
    const Operand& sums = p_.bias.sums;
    if constexpr (kByKeys) {
      // One lane adds to each address, which fixes the order.
#pragma unroll
      for (int first = 0; first < 4; first += 2) {
        const A sum =
            row_sum(gradients[first] + gradients[first + 1] + gradients[first + 4] + gradients[first + 5]);
        if (lane_member() == 0 && sum != 0) atomicAdd(corner + offset_of(sums, first), sum);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        if (gradients[i] != 0) atomicAdd(corner + offset_of(sums, i), gradients[i]);
      }
    }
  }

 private:
  __device__ static int query_of(int sum) { return kByKeys ? col_of_sum(sum) : row_of_sum(sum); }
  __device__ static int key_of(int sum) { return kByKeys ? row_of_sum(sum) : col_of_sum(sum); }

  __device__ static int64_t offset_of(const Operand& operand, int sum) {
    return query_of(sum) * operand.row_stride + key_of(sum) * operand.col_stride;
  }

  /// Null if its block is absent.
  template <class Element>
  __device__ Element* corner(const Operand& operand) const {
    return operand.locate<Element>(operand.matrix(matrix_), query_, key_);
  }

  template <class Element>
  __device__ __forceinline__ void add_bias(const Element* corner, A* scores, uint32_t kept) const {
    // All loads come first, so that they need not wait for each other.
    Element terms[kSquareSums] = {};
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      if ((kept & (1U << i)) != 0) terms[i] = corner[offset_of(p_.bias.values, i)];
    }
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) scores[i] += static_cast<A>(terms[i]);
  }

  template <class Element>
  __device__ Element* relative_row(std::conditional_t<std::is_const_v<Element>, const void*, void*> base,
                                   int sum) const {
    return static_cast<Element*>(base) +
           (int64_t{matrix_} * p_.queries + query_ + query_of(sum)) * p_.relative.columns;
  }

  __device__ __forceinline__ void find_columns(int term, int32_t* columns) const {
    const RelativeScores& relative = p_.relative;
    const int64_t line = int64_t{term} * p_.batches * p_.heads + matrix_;
    const int64_t* queries = relative.query_positions + line * p_.queries;
    const int64_t* keys = relative.key_positions + line * p_.keys;
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      columns[i] = relative.terms[term].column(queries[min(query_ + query_of(i), p_.queries - 1)],
                                               keys[min(key_ + key_of(i), p_.keys - 1)]);
    }
  }

  __device__ __forceinline__ void add_relative_gradient(int term, const A* gradients) const {
    int32_t columns[kSquareSums];
    find_columns(term, columns);
    const auto add = [&](int sum, A value) {
      if (columns[sum] >= 0 && value != 0)
        atomicAdd(relative_row<A>(p_.relative.sums, sum) + columns[sum], value);
    };
    bool alike = true;
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) alike &= columns[i] == __shfl_sync(kAllLanes, columns[i & 2], 0, 4);
    if (__all_sync(kAllLanes, alike)) {
      // Far from the diagonal, each row is clamped to one column.
#pragma unroll
      for (int first = 0; first < 4; first += 2) {
        const A sum =
            row_sum(gradients[first] + gradients[first + 1] + gradients[first + 4] + gradients[first + 5]);
        if (lane_member() == 0) add(first, sum);
      }
      __syncwarp();
      return;
    }
    // The lanes of a row may meet at an address, so they take turns.
#pragma unroll 1
    for (int member = 0; member < 4; ++member) {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        if (lane_member() == member) add(i, gradients[i]);
      }
      __syncwarp();
    }
  }

  const AttentionProblem& p_;
  int32_t matrix_;
  int32_t query_;
  int32_t key_;
};

}  // namespace brickwork::cuda
