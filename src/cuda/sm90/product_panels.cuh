// The kernel for panels and gathered tiles. A step multiplies one block of the narrow side, or kDepth of its
// columns, with all of the wide side. Its mask has a bit for each kUnit of the wide side that is present.
#pragma once

#include "cuda/sm90/product_kernel.cuh"
#include "cuda/sm90/product_pacing.cuh"

namespace brickwork::cuda::sm90 {

template <class Element, int kWideValue, int kNarrowValue, int kDepthValue, bool kHasZonesValue>
struct PanelConfig {
  using T = Element;
  static constexpr bool kFindsNan = false;
  static constexpr bool kStepsByLanes = false;
  /// With the block as its left factor, a wgmma reads 5/8 as much shared memory as the four that it replaces.
  static constexpr bool kRowsAreNarrow = kWideValue == kLongPanelWide;
  static constexpr int kNarrow = kNarrowValue;
  static constexpr int kDepth = kDepthValue;
  static constexpr bool kHasParts = kWideValue == kPanelWide;
  /// Being ready for them would cost short tiles 3%.
  static constexpr bool kHasZones = kHasZonesValue;
  static constexpr int kPatchNarrow = patch_narrow(kNarrow);
  static constexpr int kOwnUnits = kWideValue / kUnit / kWarpgroups;
  static constexpr int kOwnColumns = kNarrow / kPatchNarrow;
  static constexpr int kSums = kOwnUnits * kNarrow / 2;
  /// What lets the thread blocks and producers of every plan fit a multiprocessor.
  static constexpr int kRegisters = kSums == 128 ? 168 : kSums == 64 ? 96 : 72;
  static constexpr int kOwnPatches = kOwnUnits * kOwnColumns;

  __device__ static PatchCorner patch(int group, int own) {
    if (kRowsAreNarrow) return {(group * kOwnUnits + own) * kUnit, 0};
    return {(own / kOwnColumns * kWarpgroups + group) * kUnit, own % kOwnColumns * kUnit};
  }
};

/// Starts the loads of a tile. Each lane owns at most one box; those below kFirstNarrowLane load the wide
/// side.
template <class Config>
class PanelLoader {
  static constexpr int kDepth = Config::kDepth;
  /// Then the narrow side is sparse, and a step is one of its blocks.
  static constexpr bool kStepsAreBlocks = kDepth == Config::kNarrow && kDepth < kUnit;
  static constexpr int kFirstNarrowLane = 16;

 public:
  __device__ PanelLoader(const ProductParams& p, Ring& ring, const Tile& tile, uint32_t units)
      : p_(p),
        ring_(ring),
        is_wide_(lane_id() < kFirstNarrowLane),
        inner_(static_cast<int32_t>(p.wide.operand.cols)) {
    const Input& side = is_wide_ ? p.wide : p.narrow;
    const int offset = lane_id() % kFirstNarrowLane * side.box_rows;
    if (is_wide_) {
      units_ = units & low_bits((side.box_rows + kUnit - 1) / kUnit)
                           << min(offset / kUnit, kLongPanelWide / kUnit);
      row_ = units_ != 0 ? tile.wide_row(p, offset) : kOutside;
    } else {
      row_ = offset < p.tile_narrow ? tile.narrow_start + offset : kOutside;
    }
    box_ = {side, row_};
    stage_offset_ = (is_wide_ ? 0 : p.narrow_offset) + offset * kDepth * kElementBytes;
    k_mask_ = side.operand.sparse ? side.operand.block_size() - 1 : INT_MAX;
    narrow_line_ = tile.narrow_start >> p.block_shift;
  }

  /// Parts share the terms if there are enough, and otherwise the inner axis of each.
  __device__ void load_part(int64_t batch, uint32_t part) {
    int64_t first = 0;
    int64_t end = p_.terms;
    if (p_.parts > 1 && p_.terms >= p_.parts) {
      const Share terms(static_cast<uint32_t>(p_.terms), part, p_.parts);
      first = terms.first;
      end = first + terms.count;
    } else {
      part_ = part;
      parts_ = p_.parts;
    }
    for (int64_t term = first; term < end; ++term) load_term(batch * p_.terms + term);
  }

 private:
  __device__ void load_term(int64_t term) {
    const Matrix wide = p_.wide.operand.matrix(term);
    const Matrix narrow = p_.narrow.operand.matrix(term);
    if (p_.wide.looks_up_blocks()) {
      walk_pairs(wide, narrow);
    } else if (kStepsAreBlocks || p_.narrow.operand.sparse) {
      walk_blocks(wide, narrow);
    } else if (const Share steps((inner_ + kDepth - 1) / kDepth, part_, parts_); steps.count != 0) {
      load_steps(all_boxes(), steps.first * kDepth, steps.count * kDepth,
                 static_cast<int32_t>(is_wide_ ? wide.offset : narrow.offset));
    }
  }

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
    const int32_t end = kStepsAreBlocks ? start + kDepth : min(start + length, inner_);
    int32_t k = start;
    do {
      ring_.wait_empty();
      ring_.publish(boxes.units, boxes.bytes);
      if (boxes.active) box_.load(ring_, stage_offset_, k & k_mask_, matrix, end >= inner_);
      ring_.advance();
      k += kDepth;
    } while (!kStepsAreBlocks && k < end);
  }

  /// A sparse narrow side: its stored blocks, whose entries the warp fetches 32 at a time and one round
  /// early.
  __device__ void walk_blocks(const Matrix& wide, const Matrix& narrow) {
    const Operand& operand = p_.narrow.operand;
    const int32_t* offsets = operand.index.rows.offsets + narrow.first_row_line + narrow_line_;
    const Share entries(offsets[1] - offsets[0], part_, parts_);
    const int32_t start = offsets[0] + entries.first;
    const int32_t end = start + entries.count;
    const Boxes boxes = all_boxes();
    const int32_t first_wide = p_.wide.coordinate(wide, 0);
    const auto fetch = [&](int32_t entry) {
      if (entry >= end) return int2{};
      return int2{operand.index.rows.cell_of[entry],
                  static_cast<int32_t>(operand.position_of(narrow, entry))};
    };
    int2 next = fetch(start + lane_id());
    for (int32_t first = start; first < end; first += kWarpSize) {
      const int2 blocks = next;
      next = fetch(first + kWarpSize + lane_id());
      for (int i = 0; i < min(end - first, kWarpSize); ++i) {
        const int32_t cell = __shfl_sync(kAllLanes, blocks.x, i);
        const int32_t position = __shfl_sync(kAllLanes, blocks.y, i);
        load_steps(boxes, cell << p_.block_shift, 1 << p_.block_shift,
                   is_wide_ ? first_wide + cell * p_.wide.cell_stride : position);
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
    const Share cells(p_.wide.operand.index.cols.lines, part_, parts_);
    const int32_t first = cells.first;
    const int32_t end = first + cells.count;
    MaskWord next = fetch(first / kWordBits);
    for (int index = first / kWordBits; index * kWordBits < end; ++index) {
      const MaskWord word = next;
      next = fetch(index + 1);
      uint32_t shared = __reduce_or_sync(kAllLanes, is_wide_ ? word.bits : 0) &
                        __shfl_sync(kAllLanes, word.bits, kFirstNarrowLane);
      shared &= low_bits(end - index * kWordBits) & ~low_bits(first - index * kWordBits);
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
  uint32_t part_ = 0;
  uint32_t parts_ = 1;
  /// This lane's box: its first row in the matrix, and the patches that it feeds.
  int32_t row_;
  uint32_t units_ = 0;
  BoxLoader box_;
  int stage_offset_;
  int32_t k_mask_;
};

/// Each warp has tiles of its own. Finding a tile's blocks takes longer than a short tile's products, so
/// several warps do that at once and then hold the ring in turn.
template <class Config>
__device__ void produce_panels(const ProductParams& p, ThreadBlock& block) {
  Ring& ring = block.ring;
  const TileSequence tiles(p, block.control.heavy);
  for (uint32_t number = (block.warp - kConsumerWarps) * gridDim.x + blockIdx.x;
       number < tiles.size<Config::kHasZones>();) {
    uint32_t next = p.takes_early ? tiles.take(p.producers * gridDim.x) : 0;
    const uint32_t whole = p.parts == 1 ? number : number / p.parts;
    const Tile tile = p.schedule == Schedule::kGathered ? tiles.gathered<Config::kHasZones>(whole)
                                                        : tiles.contiguous(whole);
    const Targets<Config> targets(p, tile);
    if (targets.units() != 0) {
      PanelLoader<Config> loader(p, ring, tile, targets.units());
      ring.take();
      if constexpr (Config::kHasZones) {
        if (const bool is_deferred = p.zones * p.tiles <= number; is_deferred) end_pacing(p.pacing);
        wait_for_round(p.pacing);
      }
      loader.load_part(tile.batch, number - whole * p.parts);
      targets.send(ring);
      if (p.parts > 1) return;
      ring.advance();
      ring.hand_over();
    }
    if (!p.takes_early) next = tiles.take(p.producers * gridDim.x);
    number = uniform(next);
  }
  if (ring.is_last_to_leave(p.producers)) {
    if constexpr (Config::kHasZones) end_pacing(p.pacing);
    ring.take();
    send_exit(ring);
  }
}

/// One warpgroup's products of a stage.
template <class Config, Major kWide, Major kNarrow>
__device__ __forceinline__ void multiply_panel(const ProductParams& p, const ThreadBlock& block, float* sums,
                                               uint32_t stage_mask) {
  // Descriptors count steps of 16 bytes.
  constexpr int kUnitSteps = kUnit * Config::kDepth * kElementBytes >> 4;
  const int first_unit = Config::patch(block.warp / 4, 0).wide / kUnit;
  const uint32_t units = stage_mask >> first_unit;
  const uint32_t stage = block.ring.stage_steps();
  const uint64_t wide = moved(p.wide.descriptor, stage + first_unit * kUnitSteps);
  const uint64_t narrow = moved(p.narrow.descriptor, stage + (p.narrow_offset >> 4));
  const uint32_t wide_slice = slice_steps<kWide>(p.wide.run);
  const uint32_t narrow_slice = slice_steps<kNarrow>(lesser(Config::kNarrow, kUnit));
  const auto multiply = [&]<int kN>(float* own_sums, int unit) {
    // ptxas wants the fence and the commit in the same branch as the products.
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Config::kDepth / kSlice; ++slice) {
      const uint64_t own_wide = moved(wide, unit * kUnitSteps + slice * wide_slice);
      const uint64_t own_narrow = moved(narrow, slice * narrow_slice);
      if constexpr (Config::kRowsAreNarrow) {
        wgmma<typename Config::T, kN, kNarrow, kWide>(own_sums, own_narrow, own_wide);
      } else {
        wgmma<typename Config::T, kN, kWide, kNarrow>(own_sums, own_wide, own_narrow);
      }
    }
    cute::warpgroup_commit_batch();
  };
  if constexpr (Config::kRowsAreNarrow) {
    // A unit is absent only if it has no target, so its sums do not matter.
    if ((units & low_bits(Config::kOwnUnits)) != 0)
      multiply.template operator()<Config::kOwnUnits * kUnit>(sums, 0);
  } else {
#pragma unroll
    for (int own = 0; own < Config::kOwnUnits; ++own) {
      if (((units >> (own * kWarpgroups)) & 1U) != 0)
        multiply.template operator()<Config::kNarrow>(sums + own * Config::kNarrow / 2, own * kWarpgroups);
    }
  }
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters) panel_kernel(const __grid_constant__ ProductParams p) {
  extern __shared__ __align__(kStageAlignment) char shared[];
  ThreadBlock block(p, shared);
  if (!is_wanted(p)) return;
  if (block.warp >= kConsumerWarps) return produce_panels<Config>(p, block);
  consume<Config>(p, block, [&]<Major kWide, Major kNarrow>(float* sums, uint32_t mask) {
    multiply_panel<Config, kWide, kNarrow>(p, block, sums, mask);
  });
}

template <DType kDType>
void launch_panels(const Queue& queue, const ProductParams& params) {
  const auto serves = [&]<int kWide, int kNarrow, int kDepth, bool kHasZones = false>() {
    if (greater(params.tile_wide, kPanelWide) != kWide || params.tile_narrow != kNarrow ||
        params.depth != kDepth || (params.zones > 1) != kHasZones)
      return false;
    launch_persistent<panel_kernel<PanelConfig<HalfType<kDType>, kWide, kNarrow, kDepth, kHasZones>>>(queue,
                                                                                                      params);
    return true;
  };
  const auto serves_small = [&]<int kNarrow>() {
    return serves.template operator()<kPanelWide, kNarrow, kNarrow>() ||
           serves.template operator()<kPanelWide, kNarrow, kUnit>();
  };
  const auto serves_large = [&]<int kNarrow>() {
    return serves.template operator()<kPanelWide, kNarrow, kUnit>() ||
           serves.template operator()<kPanelWide, kNarrow, kUnit, true>();
  };
  if (!serves_small.template operator()<16>() && !serves_small.template operator()<32>() &&
      !serves_large.template operator()<kUnit>() &&
      !serves.template operator()<kLongPanelWide, kUnit, 32>() &&
      !serves_large.template operator()<kMaxNarrow>()) {
    fail<Error>(queue.op, "no sm90 kernel has tiles of ", params.tile_wide, " x ", params.tile_narrow, " x ",
                params.depth);
  }
}

}  // namespace brickwork::cuda::sm90
