// Where the indices of one patch point. Gather and scatter take a patch of the index per thread.
#pragma once

#include "core/indexed_problem.h"
#include "cuda/common/patches.cuh"

namespace brickwork::cuda {

using IndexedShape = PatchShape<4>;

/// Along a batch axis each element has a matrix of its own, which costs too much code to share a kernel.
template <bool kAlongBatch>
struct IndexedPatch {
  static constexpr int kHeight = IndexedShape::kHeight;
  static constexpr int kWidth = IndexedShape::kWidth;

  /// In the table, or kAbsent.
  int64_t targets[kHeight][kWidth];
  int64_t first_offset;
  int row_stride;

  __device__ __forceinline__ IndexedPatch(const IndexedProblem& p, const Tiling& tiling) {
    const Patch patch = find_patch<IndexedShape>(p.index, tiling, global_thread());
    first_offset = patch.out_offset;
    row_stride = IndexedShape::kRowStep << p.index.block_shift;
    p.wide_index ? load_indices<int64_t>(p) : load_indices<int32_t>(p);
    const int64_t batch = p.table_batch(patch.batch);
    const Matrix own_matrix = kAlongBatch ? Matrix{} : p.table.matrix(batch);
    const auto height = static_cast<int>(clamped<int64_t>(p.index.rows - patch.row, 0, kCell));
    const auto width = static_cast<int>(clamped<int64_t>(p.index.cols - patch.col, 0, kCell));
    const auto find = [&](IndexedAxis axis) {
#pragma unroll
      for (int i = 0; i < kHeight * kWidth; ++i) {
        const int down = i / kWidth * IndexedShape::kRowStep;
        const int across = i % kWidth;
        int64_t& target = targets[i / kWidth][across];
        if (down >= height || across >= width || !p.accept(target)) {
          target = kAbsent;
          continue;
        }
        const Coordinates own{batch, patch.row + down, patch.col + across};
        const Coordinates at = own.with(axis, target, p.batch_step);
        target = p.table_offset(kAlongBatch ? p.table.matrix(at.batch) : own_matrix, at);
      }
    };
    // With a constant axis, the other coordinates' arithmetic is done once.
    if (kAlongBatch) {
      find(IndexedAxis::kBatch);
    } else if (p.axis == IndexedAxis::kRows) {
      find(IndexedAxis::kRows);
    } else {
      find(IndexedAxis::kCols);
    }
  }

  /// One row of the patch in any values that have the layout of the index.
  template <class E>
  __device__ __forceinline__ Vector<E, kWidth>& row_in(void* values, int row) const {
    return *reinterpret_cast<Vector<E, kWidth>*>(static_cast<E*>(values) + first_offset + row * row_stride);
  }

 private:
  template <class Index>
  __device__ __forceinline__ void load_indices(const IndexedProblem& p) {
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
      const Vector<Index, kWidth> loaded = row_in<Index>(p.index.data, i);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) targets[i][j] = loaded.at[j];
    }
  }
};

/// Calls `body.operator()<kAlongBatch>(tiling)`.
template <class Body>
void with_indexed_patches(const IndexedProblem& p, const Body& body) {
  const Tiling tiling = tile_output<IndexedShape>(p.index, 0);
  if (p.axis == IndexedAxis::kBatch) return body.template operator()<true>(tiling);
  body.template operator()<false>(tiling);
}

}  // namespace brickwork::cuda
