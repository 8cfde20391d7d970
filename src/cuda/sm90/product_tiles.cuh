// Which part of the output a tile number stands for. Run by the producer warps.
#pragma once

#include "cuda/common/warp_scan.cuh"
#include "cuda/sm90/product_params.h"

namespace brickwork::cuda::sm90 {

constexpr int32_t kOutside = -1;

struct Tile {
  int64_t batch = 0;
  int32_t narrow_start = 0;
  /// Gathered: counted along the stored blocks of the output line, not along the matrix.
  int32_t wide_start = 0;
  /// 0 if there is nothing to do.
  int32_t wide_size = 0;
  /// Gathered: the block rows of that line.
  const int32_t* gathered = nullptr;

  /// The row of the output, and of the wide side, at `offset` in the tile; or kOutside.
  __device__ int32_t wide_row(const ProductParams& p, int offset) const {
    if (offset >= wide_size) return kOutside;
    const int32_t along = wide_start + offset;
    if (gathered == nullptr) return along;
    return (gathered[along >> p.block_shift] << p.block_shift) + (along & ((1 << p.block_shift) - 1));
  }
};

/// A bit for each column of tiles whose narrow side has far more blocks than the mean. Started in their turn,
/// the last of those would leave most of the GPU idle. Every thread block finds the same ones.
struct HeavyColumns {
  uint32_t bits[kWarpSize];
  static_assert(kMaxWeighedColumns == kWarpSize * kWordBits);

  /// For the whole thread block, which must then meet at a barrier.
  __device__ void find(const ProductParams& p) {
    constexpr uint32_t kThreads = kWarpgroups * kWarpgroupThreads;
    if (p.weighed_columns == 0 || threadIdx.x >= kThreads) return;
    const Operand& narrow = p.narrow.operand;
    // No load waits for another.
    int32_t blocks[kMaxWeighedColumns / kThreads] = {};
#pragma unroll
    for (uint32_t i = 0, column = threadIdx.x; i < kMaxWeighedColumns / kThreads; ++i, column += kThreads) {
      const uint32_t kept = min(column, p.weighed_columns - 1);
      const uint32_t source = kept / p.order.cols;
      const int32_t start = static_cast<int32_t>(kept - source * p.order.cols) * p.tile_narrow;
      const int32_t end = min(((start + p.tile_narrow - 1) >> p.block_shift) + 1, narrow.index.rows.lines);
      const int32_t* offsets = narrow.index.rows.offsets +
                               (narrow.index.source_batches == 1 ? 0 : source * narrow.index.rows.lines);
      blocks[i] = offsets[end] - offsets[start >> p.block_shift];
    }
#pragma unroll
    for (uint32_t i = 0, column = threadIdx.x; i < kMaxWeighedColumns / kThreads; ++i, column += kThreads) {
      const uint32_t word =
          __ballot_sync(kAllLanes, column < p.weighed_columns && blocks[i] > p.heavy_blocks);
      if (lane_id() == 0) bits[column / kWordBits] = word;
    }
  }

  __device__ bool has(uint32_t column) const {
    return ((bits[column / kWordBits] >> (column % kWordBits)) & 1U) != 0;
  }
  __device__ uint32_t count() const { return __reduce_add_sync(kAllLanes, count_bits(bits[lane_id()])); }

  /// The heavy column with `rank` others before it.
  __device__ uint32_t select(uint32_t rank) const {
    const uint32_t through = inclusive_warp_sum(count_bits(bits[lane_id()]));
    const int holder = lowest_bit(__ballot_sync(kAllLanes, through > rank));
    const uint32_t later = __shfl_sync(kAllLanes, through, holder) - rank;
    const uint32_t from_here = __ballot_sync(kAllLanes, count_bits(bits[holder] >> lane_id()) < later);
    return holder * kWordBits + (from_here == 0 ? kWordBits : lowest_bit(from_here)) - 1;
  }
};

/// The tiles of heavy columns come first, and then all in their usual order, where the heavy ones are empty.
class TileSequence {
 public:
  __device__ TileSequence(const ProductParams& p, const HeavyColumns& heavy)
      : p_(p), heavy_(heavy), heavy_columns_(p.weighed_columns == 0 ? 0 : heavy.count()) {}

  template <bool kHasZones = false>
  __device__ uint32_t size() const {
    if constexpr (kHasZones) return (p_.zones + 1) * p_.tiles;
    return (p_.defers_short_tiles ? 2 : 1) * p_.tiles + heavy_columns_ * p_.order.rows;
  }

  /// Asks for the tile after those that are under way. The answer takes a while, and only lane 0 gets it.
  __device__ uint32_t take(uint32_t first_round) const {
    return p_.counter != nullptr && lane_id() == 0 ? first_round + atomicAdd(p_.counter, 1) : size();
  }

  __device__ Tile contiguous(uint32_t number) const {
    const uint32_t heavy_tiles = heavy_columns_ * p_.order.rows;
    TileOrder::Place place{};
    if (number < heavy_tiles) {
      const uint32_t column = heavy_.select(number % heavy_columns_);
      place = {column / p_.order.cols, number / heavy_columns_, column % p_.order.cols};
    } else {
      place = p_.order(number - heavy_tiles);
      if (heavy_tiles != 0 && heavy_.has(place.batch * p_.order.cols + place.col)) return {};
    }
    const Operand& out = p_.out.operand;
    const auto wide_start = static_cast<int32_t>(place.row * p_.tile_wide);
    const int32_t rows = (static_cast<int32_t>(out.rows) + out.block_size() - 1) & -out.block_size();
    return {place.batch, static_cast<int32_t>(place.col * p_.tile_narrow), wide_start,
            min(p_.tile_wide, rows - wide_start)};
  }

  /// Line i of the output owns the slots from `i + (its first entry in elements) / tile_wide` on. That is
  /// enough for its tiles and wastes at most one, and needs no table: the warp searches the line offsets.
  /// The slots come round once for each zone, and once more if short tiles are deferred.
  template <bool kHasZones>
  __device__ Tile gathered(uint32_t number) const {
    uint32_t zone = 0;
    for (; kHasZones && zone + 1 < p_.zones && number >= p_.tiles; ++zone) number -= p_.tiles;
    const bool wants_short = number >= p_.tiles;
    if (wants_short) number -= p_.tiles;
    const LayoutIndex& index = p_.out.operand.index;
    const AxisIndex& axis = index.cols;
    const int piece_shift = lowest_bit(p_.tile_narrow);
    const int wide_shift = lowest_bit(p_.tile_wide);
    const int split_shift = p_.block_shift - piece_shift;
    const uint32_t repeat = (number >> split_shift) / p_.slots;
    const uint32_t slot = (number >> split_shift) - repeat * p_.slots;
    const auto first_slot = [&](uint32_t line) {
      return line + static_cast<uint32_t>(int64_t{axis.offsets[line]} << p_.block_shift >> wide_shift);
    };

    uint32_t line = 0;
    for (auto span = static_cast<uint32_t>(index.source_batches * axis.lines); span > 1;) {
      const uint32_t step = (span + kWarpSize - 1) / kWarpSize;
      const uint32_t probe = lane_id() * step;
      const uint32_t skipped =
          (count_bits(__ballot_sync(kAllLanes, probe < span && first_slot(line + probe) <= slot)) - 1) * step;
      line += skipped;
      span = min(step, span - skipped);
    }
    const uint32_t pieces = (axis.offsets[line + 1] - axis.offsets[line]) << split_shift;
    const uint32_t tiles = ((pieces << piece_shift) + p_.tile_wide - 1) >> wide_shift;
    if (slot - first_slot(line) >= tiles) return {};
    // Even shares keep the tiles in step along the inner axis, where they meet in L2.
    const Share share(pieces, slot - first_slot(line), tiles);
    const bool is_short = static_cast<int>(share.count << piece_shift) <= p_.tile_wide - kUnit;
    if (p_.defers_short_tiles && is_short != wants_short) return {};
    if (kHasZones && !is_short && zone != zone_of(axis.cell_of + axis.offsets[line], share)) return {};
    const uint32_t source = line / axis.lines;
    const uint32_t narrow_piece =
        ((line - source * axis.lines) << split_shift) + (number & low_bits(split_shift));
    return {index.batch_of(source, repeat), static_cast<int32_t>(narrow_piece << piece_shift),
            static_cast<int32_t>(share.first << piece_shift),
            static_cast<int32_t>(share.count << piece_shift), axis.cell_of + axis.offsets[line]};
  }

 private:
  /// Of a gathered tile with a `share` of its line's `cells`. Where there are zones, pieces are whole blocks.
  __device__ uint32_t zone_of(const int32_t* cells, const Share& share) const {
    return (cells[share.first] + cells[share.first + share.count - 1]) / 2 / p_.zone_lines;
  }

  const ProductParams& p_;
  const HeavyColumns& heavy_;
  uint32_t heavy_columns_;
};

}  // namespace brickwork::cuda::sm90
