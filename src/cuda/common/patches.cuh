// Element-wise work. The output is cut into tiles (its blocks, if it is sparse) and those into patches of a
// few rows by one vector. A thread takes one patch, which lies inside one 16 x 16 cell and so needs one
// look-up in each operand. Neighbouring lanes cover 128 bytes of four rows, or single elements of one.
#pragma once

#include <bit>

#include "core/operand.h"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {

constexpr int kPatchThreads = 256;
constexpr int kCell = 16;
constexpr int kNearDownShift = 2;

/// A transposing patch is square, and is read by columns. The rows of another are spread over a cell.
template <int kWidthValue, bool kTransposingValue = false, int kRows = 4>
struct PatchShape {
  static constexpr int kWidth = kWidthValue;
  static constexpr bool kTransposing = kTransposingValue;
  static constexpr int kHeight = kTransposing ? kWidth : kRows;
  static constexpr int kRowStep = kTransposing ? 1 : kCell / kRows;
};

struct Tiling {
  int height_shift;
  int width_shift;
  /// Patches down and across one tile.
  int down_shift;
  int across_shift;
  /// Tiles in one dense matrix.
  int64_t tile_rows;
  int64_t tile_cols;
  int64_t patches;

  int64_t thread_blocks() const { return ceil_div(patches, kPatchThreads); }
};

struct Patch {
  int64_t batch;
  int64_t row;
  int64_t col;
  int64_t out_offset;

  template <class Shape>
  __device__ bool ends_inside(const Operand& matrix) const {
    return row + (Shape::kHeight - 1) * Shape::kRowStep < matrix.rows && col + Shape::kWidth <= matrix.cols;
  }

  __device__ bool has_inside(const Operand& matrix, int down, int across) const {
    return row + down < matrix.rows && col + across < matrix.cols;
  }
};

template <class Shape>
__device__ Patch find_patch(const Operand& out, const Tiling& tiling, int64_t item) {
  const int64_t tile = item >> (tiling.down_shift + tiling.across_shift);
  auto rest = static_cast<uint32_t>(item - (tile << (tiling.down_shift + tiling.across_shift)));
  const auto take = [&](int bits) {
    const uint32_t field = rest & ((1U << bits) - 1);
    rest >>= bits;
    return field;
  };
  const int near_across = min(tiling.across_shift, Shape::kWidth == 1 ? 5 : 3);
  const int near_down = min(tiling.down_shift, kNearDownShift);
  uint32_t across = take(near_across);
  uint32_t down = take(near_down);
  across |= take(tiling.across_shift - near_across) << near_across;
  down |= rest << near_down;
  const int64_t row =
      Shape::kTransposing ? down * Shape::kHeight : down / Shape::kRowStep * kCell + down % Shape::kRowStep;
  const int64_t col = across * Shape::kWidth;

  if (out.sparse) {
    const StoredBlock block = out.stored_block(tile);
    return {block.batch, (int64_t{block.block_row} << out.block_shift) + row,
            (int64_t{block.block_col} << out.block_shift) + col,
            out.offset_in_block(block.position, row, col)};
  }
  const int64_t tile_row = tile / tiling.tile_cols;
  const int64_t batch = tile_row / tiling.tile_rows;
  const int64_t top = ((tile_row - batch * tiling.tile_rows) << tiling.height_shift) + row;
  const int64_t left = ((tile - tile_row * tiling.tile_cols) << tiling.width_shift) + col;
  return {batch, top, left, out.batch(batch) + top * out.row_stride + left * out.col_stride};
}

template <class Shape>
Tiling tile_output(const Operand& out, int64_t batches) {
  Tiling tiling{out.block_shift, out.block_shift};
  int64_t tiles = out.index.nnz();
  if (!out.sparse) {
    const auto widest = static_cast<uint32_t>(clamped<int64_t>(out.cols, Shape::kWidth, 64 * Shape::kWidth));
    tiling.height_shift = lowest_bit(greater(kCell, Shape::kHeight << kNearDownShift));
    tiling.width_shift = lowest_bit(std::bit_ceil(widest));
    tiling.tile_rows = ceil_div(out.rows, 1 << tiling.height_shift);
    tiling.tile_cols = ceil_div(out.cols, 1 << tiling.width_shift);
    tiles = batches * tiling.tile_rows * tiling.tile_cols;
  }
  tiling.down_shift = tiling.height_shift - lowest_bit(Shape::kHeight);
  tiling.across_shift = tiling.width_shift - lowest_bit(Shape::kWidth);
  tiling.patches = tiles << (tiling.down_shift + tiling.across_shift);
  return tiling;
}

/// Whether runs of `width` elements along the rows can move as aligned vectors.
inline bool has_vector_rows(const Operand& operand, int width) {
  if (operand.rows == 0) return true;
  int64_t strides = operand.row_stride | operand.block_stride;
  for (int axis = 0; axis < operand.batch.rank && !operand.sparse; ++axis)
    strides |= operand.batch.strides[axis];
  return operand.col_stride == 1 && strides % width == 0 &&
         reinterpret_cast<std::uintptr_t>(operand.data) % kVectorBytes == 0;
}

}  // namespace brickwork::cuda
