// What the host tells the Hopper product kernel.
#pragma once

#include <cuda.h>

#include "cuda/common/tile_order.h"
#include "cuda/sm90/hardware.h"
#include "cuda/sm90/product.h"

namespace brickwork::cuda::sm90 {

constexpr int kMaxNarrow = 128;
constexpr int kPanelWide = 256;
constexpr int kLongPanelWide = 512;
constexpr int kStripWide = 128;
constexpr int kStripNarrow = 256;
/// The largest cluster that every Hopper GPU runs.
constexpr int kMaxParts = 8;

constexpr int kWarpgroups = 2;
constexpr int kMaxProducers = 4;
constexpr int kMaxStages = 16;
/// Of one patch.
constexpr int kMaxBoxes = 16;
/// The most columns of tiles, over the whole batch, that are searched for heavy ones.
constexpr int kMaxWeighedColumns = 1024;
/// Shared memory for barriers and messages.
constexpr int kControlBytes = 1024;

/// Sums leave in patches of kUnit wide by this.
constexpr int patch_narrow(int tile_narrow) { return lesser(tile_narrow, kUnit); }
/// For each warpgroup.
constexpr int patch_buffers(int patch_narrow) { return patch_narrow == kUnit ? 2 : 1; }

/// Lines: at most as many warps as have room for their sums, less the producer. HeavyColumns needs the
/// fewest.
constexpr int kMostLines = 19;
constexpr int kFewestLines = 7;

/// Regions: the consumer warps, and the blocks that each has registers for.
constexpr int region_warps(int block) { return block == kSlice ? 15 : 11; }
constexpr int blocks_per_region_warp(int block) { return block == kSlice ? 10 : 4; }
constexpr int kLongestRegionSide = 512;
constexpr int kRegionDepth = 32;

/// How one side, whose columns are the inner axis, reaches shared memory.
struct Input {
  /// The second serves the last block column. It ends with the matrix, so that padding arrives as zeros.
  CUtensorMap maps[2];
  /// A dense one's batch map gives the last coordinate of the maps.
  Operand operand;
  bool depth_contiguous;
  /// The map's third axis counts runs of kUnit rows, so that one box can span several.
  bool folded;
  /// For a full layout whose block rows the third axis counts: from a block's position to that of the next
  /// along the inner axis. Otherwise 0.
  int32_t cell_stride;
  int box_rows;
  int box_bytes;
  /// The elements in a swizzled row of shared memory.
  int run;
  /// A wgmma descriptor without its address.
  uint64_t descriptor;

  BW_HOST_DEVICE bool looks_up_blocks() const { return operand.sparse && cell_stride == 0; }

  /// Where no block is looked up: the last coordinate of the maps for a cell of the inner axis.
  BW_HOST_DEVICE int32_t coordinate(const Matrix& matrix, int32_t cell) const {
    return static_cast<int32_t>(matrix.offset + matrix.shift +
                                matrix.first_row_line * operand.index.cols.lines) +
           cell * cell_stride;
  }
};

/// How a patch leaves shared memory. Inner and outer are its contiguous axis and the other one.
struct Output {
  CUtensorMap map;
  /// Wide by narrow.
  Operand operand;
  bool wide_contiguous;
  int box_inner;
  int box_outer;
  int patch_outer;
  int boxes;
  /// For L2.
  uint64_t hint;
  ProductBias bias;
  /// `offset_of` for the squares along a patch's inner axis, and along its outer one.
  uint32_t square_offsets[2][kUnit / kSlice];

  /// In a patch's buffer, which holds box after box in TMA's swizzle. The offsets of a square, and of an
  /// element in the first one, combine by exclusive or.
  BW_HOST_DEVICE uint32_t offset_of(uint32_t outer, uint32_t inner) const {
    const uint32_t in_box = inner & (box_inner - 1);
    const uint32_t offset = ((inner - in_box) * patch_outer + outer * box_inner + in_box) * kElementBytes;
    return offset ^ ((offset >> 7) & (box_inner / 8 - 1)) << 4;
  }
};

/// For product_pacing.cuh.
struct Pacing {
  uint32_t* started_tiles;
  /// Of one wait.
  uint32_t most_cycles;
};

struct ProductParams {
  Input wide;
  Input narrow;
  Output out;
  Schedule schedule;
  int tile_wide;
  int tile_narrow;
  /// Of one step along the inner axis.
  int depth;
  int block_shift;
  int64_t terms;

  /// Unless gathered: rows count wide tiles and columns narrow ones.
  TileOrder order;
  /// Gathered: tile numbers set aside for one copy of the output's source batch.
  uint32_t slots;
  /// Each part counts as one.
  uint32_t tiles;
  /// Hands out the tiles after the first round; null if there are none.
  uint32_t* counter;
  /// Columns of tiles with more than `heavy_blocks` start first. No column is weighed if that cannot help.
  uint32_t weighed_columns;
  int32_t heavy_blocks;
  int thread_blocks;
  int producers;
  /// As in ProductPlan.
  bool takes_early;
  bool defers_short_tiles;

  /// If there are several, a cluster computes one tile and no other.
  uint32_t parts;
  int cluster_size;
  /// If not null, set when a result is NaN.
  uint32_t* found_nan;
  /// If not null, the kernel does nothing unless this is set.
  const uint32_t* only_if;

  int stages;
  int stage_bytes;
  /// Where the narrow side starts in a stage.
  int narrow_offset;
  int patch_buffer_bytes;
  /// Strips: from one cell of the wide side to the next, and from one unit to the next.
  int wide_cell_bytes;
  int wide_unit_bytes;

  /// As in ProductPlan. The rest counts only if there are several.
  uint32_t zones = 1;
  /// The block rows of a zone.
  int32_t zone_lines;
  Pacing pacing;

  /// Otherwise they load their narrow side, or store their sums, themselves.
  BW_HOST_DEVICE bool has_warpgroups() const {
    return schedule != Schedule::kLines && schedule != Schedule::kRegions;
  }
  int shared_bytes() const { return stages * stage_bytes + patch_buffer_bytes + kControlBytes; }
};

/// In device memory.
struct Signals {
  uint32_t taken_tiles;
  uint32_t started_tiles;
  uint32_t found_nan;
  uint32_t usual_serves;
  uint32_t stand_in_serves;
};

/// The block rows of the layout that decides on a stand-in.
struct Survey {
  enum class Kind : std::uint8_t { kNone, kLines, kTiles };

  Kind kind = Kind::kNone;
  AxisIndex rows;
  /// Over the whole source batch.
  int32_t lines;
  int32_t blocks;
  /// For tiles: their size in blocks, and the most with a block for which they are faster.
  int tile_rows;
  int tile_cols;
  float most_tiles;
};

/// Clears the first two, and sets one of the others.
void reset_signals(const Queue& queue, Signals* signals, const Survey& survey);

template <DType kDType>
void launch_panels(const Queue& queue, const ProductParams& params);
template <DType kDType>
void launch_lines(const Queue& queue, const ProductParams& params);
template <DType kDType>
void launch_regions(const Queue& queue, const ProductParams& params);
template <DType kDType>
void launch_strips(const Queue& queue, const ProductParams& params);

}  // namespace brickwork::cuda::sm90
