// Where a tile's sums go: the order with which a producer ends the tile.
//
// Sums leave in patches of kUnit wide. Each warpgroup owns Config::kOwnPatches of them, and
// `Config::patch(group, own)` says where they lie.
#pragma once

#include <climits>

#include "cuda/sm90/product_tiles.cuh"
#include "cuda/sm90/ring.cuh"

namespace brickwork::cuda::sm90 {

/// Offsets in a tile.
struct PatchCorner {
  int wide;
  int narrow;
};

/// The coordinates of one TMA store; `matrix` is kOutside if there is none.
struct BoxTarget {
  int32_t inner;
  int32_t outer;
  int32_t matrix;
};

struct TileSummary {
  /// Bit `own * kWarpgroups + group` for each patch that has a target; none ends the kernel.
  uint32_t patches;
  /// Sums from these offsets in the tile on are padding.
  int32_t wide_inside;
  int32_t narrow_inside;
  int32_t wide_start;
  int32_t narrow_start;
};

/// A stage whose mask is 0 holds this instead of operands.
template <class Config>
struct StoreOrder {
  TileSummary tile;
  BoxTarget targets[Config::kOwnPatches][kWarpgroups * kMaxBoxes];
};

/// A StoreOrder spread over the warp: a lane holds one box of each patch of one warpgroup.
template <class Config>
class Targets {
 public:
  __device__ Targets(const ProductParams& p, const Tile& tile) {
    const Output& out = p.out;
    const Operand& operand = out.operand;
    const Matrix matrix = operand.matrix(tile.batch);
    const int group = lane_id() / kMaxBoxes;
    const int box = lane_id() % kMaxBoxes;
    const int outer = box * out.box_outer & (out.patch_outer - 1);
    const int inner = (box * out.box_outer >> lowest_bit(out.patch_outer)) * out.box_inner;
    const int box_wide = out.wide_contiguous ? out.box_inner : out.box_outer;
    const int32_t in_block = operand.sparse ? operand.block_size() - 1 : INT_MAX;
    const auto rows = static_cast<int32_t>(operand.rows);
    const auto cols = static_cast<int32_t>(operand.cols);
    int32_t wide_inside = INT_MAX;
    uint32_t patches = 0;
    uint32_t units = 0;
#pragma unroll
    for (int own = 0; own < Config::kOwnPatches; ++own) {
      const PatchCorner corner = Config::patch(group, own);
      const int wide_offset = corner.wide + (out.wide_contiguous ? inner : outer);
      const int narrow_offset = corner.narrow + (out.wide_contiguous ? outer : inner);
      const int32_t row = box < out.boxes ? tile.wide_row(p, wide_offset) : kOutside;
      const int32_t col = tile.narrow_start + narrow_offset;
      int64_t target = kOutside;
      if (row != kOutside && (col & -operand.block_size()) < cols) {
        target =
            operand.sparse ? operand.find(matrix, row >> p.block_shift, col >> p.block_shift) : matrix.offset;
        if (row + box_wide > rows) wide_inside = min(wide_inside, wide_offset + max(rows - row, 0));
      }
      boxes_[own] = {(out.wide_contiguous ? row : col) & in_block,
                     (out.wide_contiguous ? col : row) & in_block, static_cast<int32_t>(target)};
    }
#pragma unroll
    for (int own = 0; own < Config::kOwnPatches; ++own) {
      if (boxes_[own].matrix == kOutside) continue;
      patches |= 1U << (own * kWarpgroups + group);
      units |= 1U << (Config::patch(group, own).wide / kUnit);
    }
    units_ = __reduce_or_sync(kAllLanes, units);
    summary_ = {__reduce_or_sync(kAllLanes, patches), __reduce_min_sync(kAllLanes, wide_inside),
                cols - tile.narrow_start, tile.wide_start, tile.narrow_start};
  }

  /// A bit for each kUnit of the wide axis that has a target.
  __device__ uint32_t units() const { return units_; }

  __device__ void send(const Ring& ring) const {
    ring.wait_empty();
    auto& order = *reinterpret_cast<StoreOrder<Config>*>(ring.stage());
#pragma unroll
    for (int own = 0; own < Config::kOwnPatches; ++own) order.targets[own][lane_id()] = boxes_[own];
    if (lane_id() == 0) order.tile = summary_;
    // TMA overwrites this memory next.
    cutlass::arch::fence_view_async_shared();
    ring.publish_by_lanes();
  }

 private:
  BoxTarget boxes_[Config::kOwnPatches];
  TileSummary summary_;
  uint32_t units_;
};

__device__ __forceinline__ void send_exit(const Ring& ring) {
  ring.wait_empty();
  if (lane_id() == 0) reinterpret_cast<TileSummary*>(ring.stage())->patches = 0;
  ring.publish(0, 0);
}

}  // namespace brickwork::cuda::sm90
