// How the producer walks a tile's inner axis and starts its TMA loads. Each lane owns at most one box of
// each side in a step.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/sm90/product_tiles.cuh"
#include "cuda/sm90/ring.cuh"

namespace brickwork::cuda::sm90 {

/// One lane's box of one side. The producer's instructions per step bound small blocks, so everything that
/// stays the same through a tile is worked out here.
class BoxLoader {
 public:
  BoxLoader() = default;
  __device__ BoxLoader(const Input& side, int32_t row)
      : side_(&side), depth_contiguous_(side.depth_contiguous) {
    if (side.operand.sparse) row &= side.operand.block_size() - 1;
    row_ = side.folded ? 0 : row;
    run_ = side.folded ? row / kUnit : 0;
  }

  /// `k` counts inside the matrix or block that `matrix` numbers.
  __device__ void load(const Ring& ring, int stage_offset, int32_t k, int32_t matrix, bool at_edge) const {
    cute::SM90_TMA_LOAD_4D::copy(&side_->maps[at_edge ? 1 : 0], ring.full_barrier(),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 ring.stage() + stage_offset, depth_contiguous_ ? k : row_,
                                 depth_contiguous_ ? row_ : k, run_, matrix);
  }

 private:
  const Input* side_;
  bool depth_contiguous_;
  int32_t row_;
  int32_t run_;
};

/// The steps of a panel or gathered tile. Lanes below kFirstNarrowLane load the wide side.
template <int kDepth>
class PanelLoader {
  static constexpr int kFirstNarrowLane = 16;

 public:
  __device__ PanelLoader(const ProductParams& p, Ring& ring, const Tile& tile, uint32_t patches)
      : p_(p),
        ring_(ring),
        is_wide_(lane_id() < kFirstNarrowLane),
        inner_(static_cast<int32_t>(p.wide.operand.cols)) {
    const Input& side = is_wide_ ? p.wide : p.narrow;
    const int offset = lane_id() % kFirstNarrowLane * side.box_rows;
    if (is_wide_) {
      units_ = patches & low_bits((side.box_rows + kUnit - 1) / kUnit) << min(offset / kUnit, kPatches);
      row_ = units_ != 0 ? tile.wide_row(p, offset) : kOutside;
    } else {
      row_ = offset < p.mma_narrow ? tile.narrow_start + offset : kOutside;
    }
    box_ = {side, row_};
    stage_offset_ = (is_wide_ ? 0 : p.narrow_offset) + offset * kDepth * kElementBytes;
    k_mask_ = side.operand.sparse ? side.operand.block_size() - 1 : INT_MAX;
    narrow_line_ = tile.narrow_start >> p.block_shift;
  }

  __device__ void load_term(int64_t term) {
    const Matrix wide = p_.wide.operand.matrix(term);
    const Matrix narrow = p_.narrow.operand.matrix(term);
    if (p_.wide.operand.sparse) {
      walk_pairs(wide, narrow);
    } else if (kDepth < kUnit || p_.narrow.operand.sparse) {
      walk_blocks(wide, narrow);
    } else {
      load_steps(all_boxes(), 0, inner_, static_cast<int32_t>(is_wide_ ? wide.offset : narrow.offset));
    }
  }

 private:
  struct Boxes {
    bool active;
    uint32_t units;
    uint32_t bytes;
  };

  __device__ Boxes boxes_of(bool active) const {
    const int bytes = is_wide_ ? p_.wide.box_bytes : p_.narrow.box_bytes;
    return {active, __reduce_or_sync(kAllLanes, active ? units_ : 0),
            static_cast<uint32_t>(__reduce_add_sync(kAllLanes, active ? bytes : 0))};
  }
  __device__ Boxes all_boxes() const { return boxes_of(row_ != kOutside); }

  /// The steps over `length` inner positions from `start`, which lie in one block or in a dense matrix.
  __device__ void load_steps(const Boxes& boxes, int32_t start, int32_t length, int32_t matrix) {
    // Only blocks under kUnit have shallower steps, and then a block is one step.
    const int32_t end = kDepth < kUnit ? start + kDepth : min(start + length, inner_);
    int32_t k = start;
    do {
      ring_.wait_empty();
      ring_.publish(boxes.units, boxes.bytes);
      if (boxes.active) box_.load(ring_, stage_offset_, k & k_mask_, matrix, end >= inner_);
      ring_.advance();
      k += kDepth;
    } while (kDepth == kUnit && k < end);
  }

  /// A sparse narrow side: its stored blocks, whose entries the warp fetches 32 at a time and one round
  /// early.
  __device__ void walk_blocks(const Matrix& wide, const Matrix& narrow) {
    const Operand& operand = p_.narrow.operand;
    const int32_t* offsets = operand.index.rows.offsets + narrow.first_row_line + narrow_line_;
    const int32_t end = offsets[1];
    const Boxes boxes = all_boxes();
    const auto fetch = [&](int32_t entry) {
      if (entry >= end) return int2{};
      return int2{operand.index.rows.cell_of[entry],
                  static_cast<int32_t>(operand.position_of(narrow, entry))};
    };
    int2 next = fetch(offsets[0] + lane_id());
    for (int32_t first = offsets[0]; first < end; first += kWarpSize) {
      const int2 blocks = next;
      next = fetch(first + kWarpSize + lane_id());
      for (int i = 0; i < min(end - first, kWarpSize); ++i) {
        const int32_t cell = __shfl_sync(kAllLanes, blocks.x, i);
        const int32_t position = __shfl_sync(kAllLanes, blocks.y, i);
        load_steps(boxes, cell << p_.block_shift, 1 << p_.block_shift,
                   is_wide_ ? static_cast<int32_t>(wide.offset) : position);
      }
    }
  }

  /// Two sparse sides: the cells where the narrow line meets any wide line, by their bit masks.
  __device__ void walk_pairs(const Matrix& wide, const Matrix& narrow) {
    const Operand& operand = is_wide_ ? p_.wide.operand : p_.narrow.operand;
    const Matrix matrix = is_wide_ ? wide : narrow;
    const int words = p_.wide.operand.index.rows.words_per_line;
    const auto fetch = [&](int word) {
      if (row_ == kOutside || word >= words) return MaskWord{};
      return operand.index.rows.word(matrix.first_row_line + (row_ >> p_.block_shift), word);
    };
    MaskWord next = fetch(0);
    for (int index = 0; index < words; ++index) {
      const MaskWord word = next;
      next = fetch(index + 1);
      uint32_t shared = __reduce_or_sync(kAllLanes, is_wide_ ? word.bits : 0) &
                        __shfl_sync(kAllLanes, word.bits, kFirstNarrowLane);
      for (; shared != 0; shared &= shared - 1) {
        const int bit = lowest_bit(shared);
        const int64_t position = word.has(bit) ? operand.position_of(matrix, word.entry(bit)) : 0;
        load_steps(boxes_of(word.has(bit)), (index * kWordBits + bit) << p_.block_shift, 1 << p_.block_shift,
                   static_cast<int32_t>(position));
      }
    }
  }

  const ProductParams& p_;
  Ring& ring_;
  bool is_wide_;
  int32_t inner_;
  int32_t narrow_line_;
  /// This lane's box: its first row in the matrix, and the patches that it feeds.
  int32_t row_;
  uint32_t units_ = 0;
  BoxLoader box_;
  int stage_offset_;
  int32_t k_mask_;
};

/// The steps of a strip, each kUnit deep. Lane i follows line i of the narrow side, and bit `i * kCells + j`
/// of the step's mask says that this line has a block in the step's cell j. The wide side is dense, or has a
/// full layout and then loads block by block, cell after cell.
template <class Config>
class StripLoader {
  static constexpr int kBlock = Config::kNarrow;
  static constexpr int kCells = kUnit / kBlock;
  static constexpr int kLines = kStripNarrow / kBlock;
  static constexpr int kBlockBytes = kBlock * kBlock * kElementBytes;

 public:
  __device__ StripLoader(const ProductParams& p, Ring& ring, const Tile& tile)
      : p_(p), ring_(ring), line_(tile.narrow_start / kBlock + lane_id()), block_box_(p.narrow, 0) {
    const bool in_blocks = p.wide.operand.sparse;
    const int box = in_blocks ? lane_id() / kCells : lane_id();
    wide_cell_ = in_blocks ? lane_id() % kCells : 0;
    wide_row_ = tile.wide_row(p, box * p.wide.box_rows);
    wide_box_ = {p.wide, wide_row_};
    wide_offset_ = wide_cell_ * p.wide_cell_bytes + box * p.wide.box_bytes;
  }

  __device__ void load_term(int64_t term) {
    const AxisIndex& axis = p_.narrow.operand.index.rows;
    const Matrix wide = p_.wide.operand.matrix(term);
    const Matrix narrow = p_.narrow.operand.matrix(term);
    const auto fetch = [&](int word) {
      if (lane_id() >= kLines || line_ >= axis.lines || word >= axis.words_per_line) return MaskWord{};
      return axis.word(narrow.first_row_line + line_, word);
    };
    MaskWord next = fetch(0);
    for (int index = 0; index < axis.words_per_line; ++index) {
      const MaskWord word = next;
      next = fetch(index + 1);
      for (uint32_t left = __reduce_or_sync(kAllLanes, word.bits); left != 0; ring_.advance()) {
        const int first_bit = lowest_bit(left) / kCells * kCells;
        if (ring_.has_turn()) {
          load_step(wide, narrow, index * kWordBits + first_bit, left >> first_bit,
                    {(word.bits >> first_bit) & low_bits(kCells), word.entry(first_bit)});
        }
        left &= ~(low_bits(kCells) << first_bit);
      }
    }
  }

 private:
  /// `own` holds the step's cells of this lane's line, and `any_cells` those of all lines.
  __device__ void load_step(const Matrix& wide, const Matrix& narrow, int32_t first_cell, uint32_t any_cells,
                            MaskWord own) {
    const Operand& operand = p_.wide.operand;
    const int32_t last_cell = p_.narrow.operand.index.cols.lines - 1;
    const bool loads_wide =
        wide_row_ != kOutside && (!operand.sparse || ((any_cells >> wide_cell_) & 1U) != 0);
    const int64_t wide_matrix = operand.sparse && loads_wide
                                    ? operand.find(wide, wide_row_ / kBlock, first_cell + wide_cell_)
                                    : wide.offset;
    const uint64_t bits = uint64_t{own.bits} << (lane_id() * kCells % 64);
    uint64_t mask = __reduce_or_sync(kAllLanes, static_cast<uint32_t>(bits));
    if (kLines * kCells > 32)
      mask |= uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(bits >> 32))} << 32;
    const int wide_boxes = count_bits(__ballot_sync(kAllLanes, loads_wide));

    ring_.wait_empty();
    ring_.publish(mask, wide_boxes * p_.wide.box_bytes + __popcll(mask) * kBlockBytes);
    if (loads_wide) {
      wide_box_.load(ring_, wide_offset_, operand.sparse ? 0 : first_cell * kBlock,
                     static_cast<int32_t>(wide_matrix), first_cell + wide_cell_ == last_cell);
    }
    for (; own.bits != 0; own.bits &= own.bits - 1, ++own.rank) {
      const int cell = lowest_bit(own.bits);
      block_box_.load(ring_, p_.narrow_offset + (lane_id() * kCells + cell) * kBlockBytes, 0,
                      static_cast<int32_t>(p_.narrow.operand.position_of(narrow, own.rank)),
                      first_cell + cell == last_cell);
    }
  }

  const ProductParams& p_;
  Ring& ring_;
  int32_t line_;
  BoxLoader block_box_;
  /// This lane's box of the wide side.
  BoxLoader wide_box_;
  int32_t wide_row_;
  int wide_cell_;
  int wide_offset_;
};

}  // namespace brickwork::cuda::sm90
