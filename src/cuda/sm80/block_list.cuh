// Lists, for one output tile, the blocks along the inner axis where both sides store something. Doing this
// ahead and in parallel leaves the main loop few instructions and no dependent loads from global memory.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm80/product.h"

namespace brickwork::cuda::sm80 {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
/// A band is kCell rows of one side. Masks give each side kMaxBands bits, the left side the lower ones.
constexpr int kMaxBands = 8;

struct TileCorner {
  uint32_t batch;
  int64_t row;
  int64_t col;

  __device__ int64_t start(int side) const { return side == 0 ? row : col; }
};

/// A window of kThreads cells of the inner axis, in shared memory.
struct BlockList {
  struct Entry {
    uint16_t bands;
    uint16_t cell;
  };
  Entry entries[kThreads];
  /// Per band: the entry of its block if the side is sparse, else the cell; or kAbsent. The padding
  /// spreads the bands over the banks.
  int32_t positions[2 * kMaxBands][kThreads + 1];
  int warp_counts[kWarps];

  /// For the whole thread block: each warp takes one mask word, each lane one cell. `wanted` has a bit for
  /// each band that the output needs. Returns the number of entries; the old ones must not be in use.
  template <int kCell>
  __device__ int fill(const ProductParams& p, const TileCorner& tile, uint32_t wanted, int64_t term,
                      uint32_t first_cell) {
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const uint32_t word_cell = first_cell + warp * kWordBits;
    // Lane b fetches the word of band b.
    const int own_side = lane_id() / kMaxBands % 2;
    const Operand& side = p.sides[own_side];
    MaskWord word{};
    if (((wanted >> lane_id()) & 1U) != 0 && word_cell < p.inner_cells) {
      word.bits = low_bits(p.inner_cells - word_cell);
      word.rank = static_cast<int32_t>(word_cell);
      if (side.sparse) {
        const int64_t row = tile.start(own_side) + lane_id() % kMaxBands * kCell;
        word = side.index.rows.word(side.matrix(term).first_row_line + (row >> p.block_shift),
                                    word_cell / kWordBits);
      }
    }
    const uint32_t shared = __reduce_or_sync(kAllLanes, own_side == 0 ? word.bits : 0) &
                            __reduce_or_sync(kAllLanes, own_side == 1 ? word.bits : 0);
    if (lane_id() == 0) warp_counts[warp] = count_bits(shared);
    __syncthreads();
    int count = 0;
    int slot = count_bits(shared & low_bits(lane_id()));
    for (int other = 0; other < kWarps; ++other) {
      count += warp_counts[other];
      slot += other < warp ? warp_counts[other] : 0;
    }

    if (shared != 0) {
      const bool listed = ((shared >> lane_id()) & 1U) != 0;
      uint32_t bands = 0;
#pragma unroll
      for (int band = 0; band < 2 * kMaxBands; ++band) {
        if (band % kMaxBands >= kTile / kCell) continue;
        const MaskWord of_band{__shfl_sync(kAllLanes, word.bits, band),
                               __shfl_sync(kAllLanes, word.rank, band)};
        const bool present = listed && of_band.has(lane_id());
        const int64_t position =
            present ? p.sides[band / kMaxBands].position_of({}, of_band.entry(lane_id())) : kAbsent;
        if (listed) positions[band][slot] = static_cast<int32_t>(position);
        bands |= static_cast<uint32_t>(present) << band;
      }
      if (listed) entries[slot] = {static_cast<uint16_t>(bands), static_cast<uint16_t>(threadIdx.x)};
    }
    __syncthreads();
    return count;
  }
};

}  // namespace brickwork::cuda::sm80
