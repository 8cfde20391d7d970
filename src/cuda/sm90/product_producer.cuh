// The producer: takes tiles, walks their inner axis and starts the loads. It alone reads layouts.
// Each lane owns at most one TMA box of a step.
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
    if (kDepth == kUnit && p_.wide.operand.sparse) {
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

/// The steps of a strip. A step is kUnit deep; lane i follows line i of the narrow side, and bit
/// `i * kCells + j` of the step's mask says that this line has a block in the step's cell j.
template <class Config>
__device__ void load_strip_term(const ProductParams& p, Ring& ring, const Tile& tile, int64_t term) {
  constexpr int kBlock = Config::kNarrow;
  constexpr int kCells = kUnit / kBlock;
  constexpr int kBlockBytes = kBlock * kBlock * kElementBytes;
  const Operand& operand = p.narrow.operand;
  const AxisIndex& axis = operand.index.rows;
  const Matrix narrow = operand.matrix(term);
  const auto wide_matrix = static_cast<int32_t>(p.wide.operand.matrix(term).offset);
  const int wide_boxes = (tile.wide_size + p.wide.box_rows - 1) / p.wide.box_rows;
  const BoxLoader wide_box(p.wide, tile.wide_start + lane_id() * p.wide.box_rows);
  const BoxLoader block_box(p.narrow, 0);
  const int32_t line = tile.narrow_start / kBlock + lane_id();
  const auto fetch = [&](int word) {
    if (lane_id() >= kStripNarrow / kBlock || line >= axis.lines || word >= axis.words_per_line)
      return MaskWord{};
    return axis.word(narrow.first_row_line + line, word);
  };

  MaskWord next = fetch(0);
  for (int index = 0; index < axis.words_per_line; ++index) {
    const MaskWord word = next;
    next = fetch(index + 1);
    for (uint32_t left = __reduce_or_sync(kAllLanes, word.bits); left != 0; ring.advance()) {
      const int first_bit = lowest_bit(left) / kCells * kCells;
      left &= ~(low_bits(kCells) << first_bit);
      if (!ring.has_turn<Config::kProducers>()) continue;
      const int32_t first_cell = index * kWordBits + first_bit;
      uint32_t cells = (word.bits >> first_bit) & low_bits(kCells);
      const uint64_t own = uint64_t{cells} << (lane_id() * kCells % 64);
      uint64_t mask = __reduce_or_sync(kAllLanes, static_cast<uint32_t>(own));
      if (kStripNarrow / kBlock * kCells > 32)
        mask |= uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(own >> 32))} << 32;

      ring.wait_empty();
      ring.publish(mask, wide_boxes * p.wide.box_bytes + __popcll(mask) * kBlockBytes);
      if (lane_id() < wide_boxes)
        wide_box.load(ring, lane_id() * p.wide.box_bytes, first_cell * kBlock, wide_matrix, false);
      for (int32_t entry = word.entry(first_bit); cells != 0; cells &= cells - 1, ++entry) {
        const int cell = lowest_bit(cells);
        block_box.load(ring, p.narrow_offset + (lane_id() * kCells + cell) * kBlockBytes, 0,
                       static_cast<int32_t>(operand.position_of(narrow, entry)),
                       first_cell + cell == operand.index.cols.lines - 1);
      }
    }
  }
}

/// Sends a stage that holds a StoreOrder.
template <int kProducers, class Write>
__device__ void send_order(Ring& ring, const Write& write) {
  if (ring.has_turn<kProducers>()) {
    ring.wait_empty();
    write(*reinterpret_cast<StoreOrder*>(ring.stage()));
    // TMA overwrites this memory next.
    cutlass::arch::fence_view_async_shared();
    ring.publish(0, 0);
  }
  ring.advance();
}

/// Passes a value from the first producer thread to all. `slot` alternates between calls.
template <int kProducers>
__device__ uint32_t share(uint32_t value, uint32_t& slot) {
  if constexpr (kProducers > 1) {
    if (threadIdx.x == kConsumerWarps * kWarpSize) slot = value;
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kProducers * kWarpSize, kWarpgroups);
    value = slot;
  }
  return uniform(value);
}

template <class Config>
__device__ void produce(const ProductParams& p, Ring& ring) {
  for (uint32_t number = blockIdx.x, slot = 0; number < p.tiles; slot ^= 1) {
    // Asked for now, so that the answer has come by the end of the tile.
    uint32_t taken = p.tiles;
    if (p.counter != nullptr && threadIdx.x == kConsumerWarps * kWarpSize) taken = atomicAdd(p.counter, 1);

    const bool gathers = !Config::kStrips && p.schedule == Schedule::kGathered;
    const Tile tile = gathers ? gathered_tile(p, number) : contiguous_tile<Config::kStrips>(p, number);
    const Targets<Config::kStrips> targets(p, tile);
    if (targets.patches != 0) {
      const int64_t first_term = tile.batch * p.terms;
      if constexpr (Config::kStrips) {
        for (int64_t term = 0; term < p.terms; ++term)
          load_strip_term<Config>(p, ring, tile, first_term + term);
      } else {
        PanelLoader<Config::kDepth> loader(p, ring, tile, targets.patches);
        for (int64_t term = 0; term < p.terms; ++term) loader.load_term(first_term + term);
      }
      send_order<Config::kProducers>(ring, [&](StoreOrder& order) { targets.write(order); });
    }
    number = gridDim.x + share<Config::kProducers>(taken, ring.next_tiles()[slot]);
  }
  send_order<Config::kProducers>(ring, [](StoreOrder& order) { order.patches = 0; });
}

}  // namespace brickwork::cuda::sm90
