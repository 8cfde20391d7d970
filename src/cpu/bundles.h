// Cuts indexed access into bundles of fibres, a fibre being the elements that differ only along the indexed
// axis. An index never leaves its fibre, so bundles are independent, and each meets few blocks of the table.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/indexed_problem.h"
#include "cpu/rectangles.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {

/// The part of a block that belongs to one bundle.
struct TileShape {
  int64_t rows;
  int64_t cols;

  int64_t elements() const { return rows * cols; }
};

/// A tile of the index: its offset in the values, and how much of it is not padding.
struct IndexTile {
  int64_t offset;
  TileShape inside;
  /// The offset of the tile to prefetch.
  int64_t upcoming;
};

/// Where the table's tile for one stretch of the axis lies. Offsets into it are masked, which takes those of
/// absent tiles to a small stand-in without a branch.
struct TileSlot {
  std::byte* data;
  int64_t offset_mask;
};
constexpr int64_t kStandInElements = 1024;

class Bundles {
 public:
  /// `across` is the most rows and columns that a bundle takes of the axes that are not indexed.
  Bundles(const IndexedProblem& problem, TileShape across);

  TileShape index_tile() const { return index_tile_; }
  TileShape table_tile() const { return table_tile_; }
  /// Whether every element of the table's values is in a bundle.
  bool cover_table() const;

  /// Calls `visit(bundle, slots, scratch)` for every bundle, given as its first element in the index. `slots`
  /// lead to `stand_in(scratch)`, and `visit` must leave them so.
  template <class StandIn, class Visit>
  void run(const Queue& queue, int64_t scratch_bytes, const StandIn& stand_in, const Visit& visit) const {
    constexpr double kElementsPerThread = 32 << 10;
    constexpr int64_t kTasksPerThread = 16;
    const Operand& index = problem_.index;
    const int threads =
        threads_for(static_cast<double>(index.index.nnz() * index.block_stride), kElementsPerThread);
    const int64_t count = groups_ * down_ * across_;
    const int64_t per_task = ceil_div(count, threads == 1 ? 1 : threads * kTasksPerThread);
    const int64_t slot_count = ceil_div(problem_.extent, int64_t{1} << slot_shift_);
    const int64_t slot_bytes = round_up(slot_count * sizeof(TileSlot), 64);
    run_tasks(
        queue, threads, ceil_div(count, per_task), slot_bytes + scratch_bytes,
        [&](int64_t task, std::byte* scratch) {
          auto* slots = reinterpret_cast<TileSlot*>(scratch);
          std::fill_n(slots, slot_count, TileSlot{stand_in(scratch + slot_bytes), kStandInElements - 1});
          for (int64_t number = task * per_task; number < lesser((task + 1) * per_task, count); ++number)
            visit(bundle(number), slots, scratch + slot_bytes);
        });
  }

  /// Calls `visit(tile)` for the stored tiles of the index, in ascending order along the axis.
  template <class Visit>
  void for_each_index_tile(const Coordinates& bundle, const Visit& visit) const {
    const Operand& index = problem_.index;
    // Each tile is held back until the next is known.
    IndexTile held{kAbsent};
    for_each_tile(index, bundle, fibre_batches_, fibre_batch_step_, [&](int64_t slot, int64_t offset) {
      held.upcoming = offset;
      if (held.offset != kAbsent) visit(held);
      const int64_t row = problem_.axis == IndexedAxis::kRows ? slot << index.block_shift : bundle.row;
      const int64_t col = problem_.axis == IndexedAxis::kCols ? slot << index.block_shift : bundle.col;
      held = {offset,
              {clamped<int64_t>(index.rows - row, 0, index_tile_.rows),
               clamped<int64_t>(index.cols - col, 0, index_tile_.cols)},
              offset};
    });
    if (held.offset != kAbsent) visit(held);
  }

  /// Calls `visit(slot, offset)` for the stored tiles of the table.
  template <class Visit>
  void for_each_table_tile(const Coordinates& bundle, const Visit& visit) const {
    const Operand& table = problem_.table;
    if (table.index.nnz() == 0 || bundle.row >> table.block_shift >= table.index.rows.lines ||
        bundle.col >> table.block_shift >= table.index.cols.lines)
      return;
    for_each_tile(table, {problem_.table_batch(bundle.batch), bundle.row, bundle.col}, problem_.extent,
                  problem_.batch_step, visit);
  }

  /// Calls `visit(row, col, target)` for the elements of a tile of the index, row by row. `target` is where
  /// the index points, in tiles whose rows are `pitch` apart. Indices out of range are recorded and skipped.
  template <class T, class Index, class Visit>
  BW_HOST_DEVICE void for_each_target(const IndexTile& tile, const TileSlot* slots, int64_t pitch,
                                      Visit visit) const {
    const IndexedAxis axis = problem_.axis;
    const int shift = slot_shift_;
    const int64_t mask = (int64_t{1} << shift) - 1;
    const int64_t axis_step = axis == IndexedAxis::kCols ? 1 : pitch;
    const int64_t row_step = axis == IndexedAxis::kRows ? 0 : pitch;
    const int64_t col_step = axis == IndexedAxis::kCols ? 0 : 1;
    const auto extent = static_cast<uint64_t>(problem_.extent);
    const int64_t stride = problem_.index.row_stride;
    const TileShape inside = tile.inside;
    const Index* indices = static_cast<const Index*>(problem_.index.data) + tile.offset;
    for (int64_t row = 0; row < inside.rows; ++row, indices += stride) {
      const int64_t upcoming = tile.upcoming + row * stride;
      prefetch_run(static_cast<const std::byte*>(problem_.index.data) + upcoming * sizeof(Index),
                   inside.cols * sizeof(Index));
      prefetch_run(static_cast<const std::byte*>(problem_.elements) + upcoming * element_bytes_,
                   inside.cols * element_bytes_);
      int64_t own = row * row_step;
#pragma GCC unroll 2
      for (int64_t col = 0; col < inside.cols; ++col, own += col_step) {
        const int64_t value = indices[col];
        if (static_cast<uint64_t>(value) >= extent) [[unlikely]] {
          problem_.accept(value);
          continue;
        }
        const TileSlot& slot = slots[value >> shift];
        visit(row, col,
              reinterpret_cast<T*>(slot.data)[(own + (value & mask) * axis_step) & slot.offset_mask]);
      }
    }
  }

 private:
  Coordinates bundle(int64_t number) const;

  /// `batches` and `batch_step` matter along a batch axis.
  template <class Visit>
  void for_each_tile(const Operand& operand, const Coordinates& first, int64_t batches, int64_t batch_step,
                     const Visit& visit) const {
    const auto block_row = static_cast<int32_t>(first.row >> operand.block_shift);
    const auto block_col = static_cast<int32_t>(first.col >> operand.block_shift);
    const auto found = [&](int64_t slot, int64_t position) {
      visit(slot, operand.offset_in_block(position, first.row, first.col));
    };
    if (problem_.axis == IndexedAxis::kBatch) {
      for (int64_t slot = 0; slot < batches; ++slot) {
        const int64_t position =
            operand.find(operand.matrix(first.batch + slot * batch_step), block_row, block_col);
        if (position != kAbsent) found(slot, position);
      }
      return;
    }
    const Matrix matrix = operand.matrix(first.batch);
    const bool by_row = problem_.axis == IndexedAxis::kCols;
    const AxisIndex& lines = by_row ? operand.index.rows : operand.index.cols;
    const int64_t line = by_row ? matrix.first_row_line + block_row : matrix.first_col_line + block_col;
    for (int32_t entry = lines.offsets[line]; entry < lines.offsets[line + 1]; ++entry)
      found(lines.cell_of[entry], matrix.shift + (by_row ? entry : lines.cross_entry[entry]));
  }

  const IndexedProblem& problem_;
  int64_t element_bytes_;
  TileShape index_tile_;
  TileShape table_tile_;
  /// From a coordinate along the axis to its slot.
  int slot_shift_;
  /// The matrices of the index that one fibre runs through, and the step between their batch numbers.
  int64_t fibre_batches_ = 1;
  int64_t fibre_batch_step_ = 1;
  /// Bundles form a grid of this size.
  int64_t groups_;
  int64_t down_;
  int64_t across_;
};

}  // namespace brickwork::cpu
