// Copies between block views. The output is cut into tiles (its blocks, if it is sparse) and those into
// patches of a few rows by one vector. A thread moves one patch, which lies inside one 16 x 16 cell and so
// needs one look-up in the source. Neighbouring lanes cover 128 bytes of four rows.
#include <bit>

#include "cuda/backend.h"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCell = 16;
constexpr int kPhases = 4;

/// kWidth elements per access. A transposing patch is square, and is read by columns.
template <class E, int kWidthValue, bool kTransposingValue>
struct PatchShape {
  using Element = E;
  using Row = Vector<E, kWidthValue>;
  static constexpr int kWidth = kWidthValue;
  static constexpr bool kTransposing = kTransposingValue;
  static constexpr int kHeight = kTransposing ? kWidth : kCell / kPhases;
  static constexpr int kRowStep = kTransposing ? 1 : kPhases;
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
};

struct Patch {
  int64_t batch;
  int64_t row;
  int64_t col;
  int64_t out_offset;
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
  const int near_across = min(tiling.across_shift, 3);
  const int near_down = min(tiling.down_shift, 2);
  uint32_t across = take(near_across);
  uint32_t down = take(near_down);
  across |= take(tiling.across_shift - near_across) << near_across;
  down |= rest << near_down;
  const int64_t row = Shape::kTransposing ? down * Shape::kHeight : down / kPhases * kCell + down % kPhases;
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

template <class Shape, class E = typename Shape::Element>
__device__ void copy_edge_patch(const CopyProblem& p, const Patch& patch, const E* from, E* to) {
#pragma unroll 1
  for (int i = 0; i < Shape::kHeight * Shape::kWidth; ++i) {
    const int down = i / Shape::kWidth * Shape::kRowStep;
    const int across = i % Shape::kWidth;
    const auto inside = [&](const Operand& matrix) {
      return patch.row + down < matrix.rows && patch.col + across < matrix.cols;
    };
    if (!inside(p.out) && !p.out.sparse) continue;
    E value{};
    if (inside(p.out)) {
      const bool stored = from != nullptr && inside(p.x);
      value = stored ? from[down * p.x.row_stride + across * p.x.col_stride]
                     : *reinterpret_cast<const E*>(p.fill);
    }
    to[down * p.out.row_stride + across * p.out.col_stride] = value;
  }
}

template <class Shape>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ CopyProblem p, const Tiling tiling) {
  using E = typename Shape::Element;
  using Row = typename Shape::Row;
  if (global_thread() >= tiling.patches) return;
  const Patch patch = find_patch<Shape>(p.out, tiling, global_thread());
  E* to = static_cast<E*>(p.out.data) + patch.out_offset;
  const bool starts_inside = patch.row < p.x.rows && patch.col < p.x.cols;
  const E* from =
      starts_inside ? p.x.locate<const E>(p.x.matrix(patch.batch), patch.row, patch.col) : nullptr;
  const auto ends_inside = [&](const Operand& matrix) {
    return patch.row + (Shape::kHeight - 1) * Shape::kRowStep < matrix.rows &&
           patch.col + Shape::kWidth <= matrix.cols;
  };
  if (!ends_inside(p.out) || (from != nullptr && !ends_inside(p.x))) {
    copy_edge_patch<Shape>(p, patch, from, to);
    return;
  }

  const int64_t to_step = Shape::kRowStep * p.out.row_stride;
  if (from == nullptr) {
    const Row fill = *reinterpret_cast<const Row*>(p.fill);
#pragma unroll
    for (int i = 0; i < Shape::kHeight; ++i) *reinterpret_cast<Row*>(to + i * to_step) = fill;
    return;
  }
  const int64_t from_step = Shape::kTransposing ? p.x.col_stride : Shape::kRowStep * p.x.row_stride;
  Row loaded[Shape::kHeight];
#pragma unroll
  for (int i = 0; i < Shape::kHeight; ++i) loaded[i] = *reinterpret_cast<const Row*>(from + i * from_step);
#pragma unroll
  for (int i = 0; i < Shape::kHeight; ++i) {
    Row row = loaded[i];
    if constexpr (Shape::kTransposing) {
#pragma unroll
      for (int j = 0; j < Shape::kWidth; ++j) row.at[j] = loaded[j].at[i];
    }
    *reinterpret_cast<Row*>(to + i * to_step) = row;
  }
}

template <class Shape>
void launch_copy(const Queue& queue, const CopyProblem& p) {
  Tiling tiling{p.out.block_shift, p.out.block_shift};
  int64_t tiles = p.out.index.nnz();
  if (!p.out.sparse) {
    const auto widest =
        static_cast<uint32_t>(clamped<int64_t>(p.out.cols, Shape::kWidth, 64 * Shape::kWidth));
    tiling.height_shift = lowest_bit(greater(kCell, kPhases * Shape::kHeight));
    tiling.width_shift = lowest_bit(std::bit_ceil(widest));
    tiling.tile_rows = ceil_div(p.out.rows, 1 << tiling.height_shift);
    tiling.tile_cols = ceil_div(p.out.cols, 1 << tiling.width_shift);
    tiles = p.batches * tiling.tile_rows * tiling.tile_cols;
  }
  tiling.down_shift = tiling.height_shift - lowest_bit(Shape::kHeight);
  tiling.across_shift = tiling.width_shift - lowest_bit(Shape::kWidth);
  tiling.patches = tiles << (tiling.down_shift + tiling.across_shift);
  launch<copy_kernel<Shape>>(queue, ceil_div(tiling.patches, kThreads), kThreads, 0, p, tiling);
}

/// Whether runs of `width` elements along the rows can move as aligned vectors.
bool has_vector_rows(const Operand& operand, int width) {
  if (operand.rows == 0) return true;
  int64_t strides = operand.row_stride | operand.block_stride;
  for (int axis = 0; axis < operand.batch.rank && !operand.sparse; ++axis)
    strides |= operand.batch.strides[axis];
  return operand.col_stride == 1 && strides % width == 0 &&
         reinterpret_cast<std::uintptr_t>(operand.data) % kVectorBytes == 0;
}

template <class E>
void copy_elements(const Queue& queue, const CopyProblem& p) {
  constexpr int kWidth = Vector<E>::kSize;
  if (has_vector_rows(p.out, kWidth)) {
    if (has_vector_rows(p.x, kWidth)) return launch_copy<PatchShape<E, kWidth, false>>(queue, p);
    // A square of bytes would not fit the registers.
    constexpr int kSide = lesser(kWidth, 8);
    if (has_vector_rows(p.x.transposed(), kSide)) return launch_copy<PatchShape<E, kSide, true>>(queue, p);
  }
  launch_copy<PatchShape<E, 1, false>>(queue, p);
}

}  // namespace

void copy(const Queue& queue, const CopyProblem& problem) {
  if (problem.element_bytes == 1) copy_elements<std::uint8_t>(queue, problem);
  if (problem.element_bytes == 2) copy_elements<uint16_t>(queue, problem);
  if (problem.element_bytes == 4) copy_elements<uint32_t>(queue, problem);
  if (problem.element_bytes == 8) copy_elements<uint64_t>(queue, problem);
  if (problem.element_bytes == 16) copy_elements<uint4>(queue, problem);
}

}  // namespace brickwork::cuda
