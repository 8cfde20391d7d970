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

  __device__ __forceinline__ IndexedPatch(const IndexedProblem& p, const Tiling& tiling, int64_t item) {
    const Patch patch = find_patch<IndexedShape>(p.index, tiling, item);
    first_offset = patch.out_offset;
    row_stride = IndexedShape::kRowStep << p.index.block_shift;
    p.wide_index ? load_indices<int64_t>(p) : load_indices<int32_t>(p);
    drop_invalid(p, patch);
    const int64_t batch = p.table_batch(patch.batch);
    if constexpr (kAlongBatch) {
      find_in_batch(p, batch, patch);
    } else if (p.axis == IndexedAxis::kRows) {
      find_in_matrix<true>(p.table, p.table.matrix(batch), patch);
    } else {
      find_in_matrix<false>(p.table, p.table.matrix(batch), patch);
    }
  }

  /// One row of the patch in any values that have the layout of the index.
  template <class E>
  __device__ __forceinline__ Vector<E, kWidth>& row_in(void* values, int row) const {
    return *reinterpret_cast<Vector<E, kWidth>*>(static_cast<E*>(values) + first_offset + row * row_stride);
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each_target(const Body& body) {
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i)
      body(i / kWidth * IndexedShape::kRowStep, i % kWidth, targets[i / kWidth][i % kWidth]);
  }

  /// Replaces padding and indices out of range by kAbsent. Most patches have neither.
  __device__ __forceinline__ void drop_invalid(const IndexedProblem& p, const Patch& patch) {
    bool valid = patch.ends_inside<IndexedShape>(p.index);
    for_each_target([&](int, int, int64_t& index) {
      valid &= static_cast<uint64_t>(index) < static_cast<uint64_t>(p.extent);
    });
    if (valid) return;
    for_each_target([&](int down, int across, int64_t& index) {
      if (!patch.has_inside(p.index, down, across) || !p.accept(index)) index = kAbsent;
    });
  }

  /// A warp, or half of one, lies in one block of the table. Along a short axis its lanes look that up in one
  /// matrix each, and trade what they find.
  __device__ __forceinline__ void find_in_batch(const IndexedProblem& p, int64_t batch, const Patch& patch) {
    constexpr int kMostRounds = 8;
    const Operand& table = p.table;
    const int lanes = min(p.index.block_size(), kWarpSize);
    if (p.extent > kMostRounds * lanes || table.block_size() < lanes) {
      for_each_target([&](int down, int across, int64_t& target) {
        if (target < 0) return;
        const Coordinates at = p.target({batch, patch.row + down, patch.col + across}, target);
        target = p.table_offset(table.matrix(at.batch), at);
      });
      return;
    }
    const uint32_t team = low_bits(lanes) << (lane_id() & -lanes);
    const int64_t corner = -int64_t{table.block_size()};
    const bool is_in_grid = (patch.row & corner) < table.rows && (patch.col & corner) < table.cols;
    int32_t positions[kHeight * kWidth];
#pragma unroll
    for (int32_t& position : positions) position = kAbsent;
#pragma unroll 1
    for (int first = 0; first < p.extent; first += lanes) {
      const int own = first + (lane_id() & (lanes - 1));
      int32_t found = kAbsent;
      if (is_in_grid && own < p.extent) {
        found = static_cast<int32_t>(table.find(table.matrix(batch + own * p.batch_step),
                                                static_cast<int32_t>(patch.row >> table.block_shift),
                                                static_cast<int32_t>(patch.col >> table.block_shift)));
      }
#pragma unroll
      for (int i = 0; i < kHeight * kWidth; ++i) {
        const auto index = static_cast<int32_t>(targets[i / kWidth][i % kWidth]);
        const int32_t traded = __shfl_sync(team, found, index, lanes);
        if ((index & -lanes) == first) positions[i] = traded;
      }
    }
    const int64_t start = table.offset_in_block(0, patch.row, patch.col);
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int inside = (i / kWidth * IndexedShape::kRowStep << table.block_shift) + i % kWidth;
      targets[i / kWidth][i % kWidth] =
          positions[i] == kAbsent ? kAbsent : start + inside + positions[i] * table.block_stride;
    }
  }

  /// IndexedProblem::table_offset without branches, so that the look-ups overlap, and with what the patch
  /// shares worked out once. These instructions bound gather in half types.
  template <bool kAlongRows>
  __device__ __forceinline__ void find_in_matrix(const Operand& table, const Matrix& matrix,
                                                 const Patch& patch) {
    const AxisIndex& rows = table.index.rows;
    const int shift = table.block_shift;
    const uint32_t mask = table.block_size() - 1;
    const auto own_cell = static_cast<uint32_t>((kAlongRows ? patch.col : patch.row) >> shift);
    const uint32_t own_start = static_cast<uint32_t>(kAlongRows ? patch.col : patch.row) & mask;
    const MaskWord* words = kAlongRows ? &rows.word(matrix.first_row_line, own_cell / kWordBits)
                                       : &rows.word(matrix.first_row_line + own_cell, 0);
    const int64_t origin = matrix.shift << (2 * shift);
    for_each_target([&](int down, int across, int64_t& target) {
      const auto cell = static_cast<uint32_t>(target >> shift);
      const uint32_t in_block = static_cast<uint32_t>(target) & mask;
      MaskWord word{};
      if (target >= 0)
        word = words[kAlongRows ? uint64_t{cell} * static_cast<uint32_t>(rows.words_per_line)
                                : cell / kWordBits];
      const int bit = static_cast<int>((kAlongRows ? own_cell : cell) % kWordBits);
      const uint32_t offset =
          kAlongRows ? (in_block << shift) + own_start + across : ((own_start + down) << shift) + in_block;
      const int64_t found =
          origin + offset + uint64_t{static_cast<uint32_t>(word.entry(bit))} * (1U << (2 * shift));
      target = word.has(bit) ? found : kAbsent;
    });
  }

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

/// Calls `body(patch)` for this thread's patches. Along a batch axis, the thread blocks take the matrices in
/// turn: their indices then reach the same part of the table at the same time, and find it in L2.
template <bool kAlongBatch, class Body>
__device__ __forceinline__ void for_own_patches(const IndexedProblem& p, const Tiling& tiling,
                                                const Body& body) {
  if constexpr (kAlongBatch) {
    const LayoutIndex& index = p.index.index;
    const auto sources = static_cast<uint32_t>(index.source_batches);
    const auto matrices = static_cast<uint32_t>(sources * index.repeats);
    const uint32_t matrix = blockIdx.x % matrices;
    const int32_t* offsets = index.rows.offsets + matrix % sources * index.rows.lines;
    const auto patches_before = [&](int32_t entry) {
      return (matrix / sources * index.source_nnz + entry) << (tiling.down_shift + tiling.across_shift);
    };
    const int64_t end = patches_before(offsets[index.rows.lines]);
#pragma unroll 1
    for (int64_t item =
             patches_before(offsets[0]) + int64_t{blockIdx.x / matrices} * kPatchThreads + threadIdx.x;
         item < end; item += int64_t{gridDim.x / matrices} * kPatchThreads)
      body(IndexedPatch<true>(p, tiling, item));
  } else if (global_thread() < tiling.patches) {
    body(IndexedPatch<false>(p, tiling, global_thread()));
  }
}

/// Calls `body.operator()<kAlongBatch>(tiling, thread blocks)`.
template <class Body>
void with_indexed_patches(const IndexedProblem& p, const Body& body) {
  const Tiling tiling = tile_output<IndexedShape>(p.index, 0);
  if (p.axis != IndexedAxis::kBatch) return body.template operator()<false>(tiling, tiling.thread_blocks());
  // A little more than the mean, so that few matrices need a second turn.
  const int64_t matrices = p.index.index.source_batches * p.index.index.repeats;
  body.template operator()<true>(tiling, matrices * ceil_div(tiling.thread_blocks() * 17 / 16, matrices));
}

}  // namespace brickwork::cuda
