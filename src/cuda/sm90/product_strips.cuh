// The kernel for strips: kStripWide by several lines of a sparse narrow side, with blocks up to kUnit.
//
// A step is kUnit deep, and bit `i * kCells + j` of its mask says that line i has a block in the step's cell
// j. Each block has a place of its own in the stage, so that a consumer needs one test for it and no
// arithmetic.
#pragma once

#include "cuda/sm90/product_kernel.cuh"

namespace brickwork::cuda::sm90 {

template <class Element, int kBlockValue>
struct StripConfig {
  using T = Element;
  static constexpr bool kFindsNan = true;
  /// A shuffle would queue behind the products, which keep shared memory busy.
  static constexpr bool kStepsByLanes = true;
  /// As the left factor, a block of kUnit is read once for both units.
  static constexpr bool kRowsAreNarrow = kBlockValue == kUnit;
  static constexpr bool kHasParts = false;
  static constexpr int kBlock = kBlockValue;
  static constexpr int kPatchNarrow = kUnit;
  static constexpr int kOwnUnits = kStripWide / kUnit;
  static constexpr int kOwnColumns = kStripNarrow / kUnit / kWarpgroups;
  static constexpr int kOwnPatches = kOwnUnits * kOwnColumns;

  __device__ static PatchCorner patch(int group, int own) {
    if (kRowsAreNarrow) return {own % kOwnUnits * kUnit, (own / kOwnUnits * kWarpgroups + group) * kUnit};
    return {own / kOwnColumns * kUnit, (own % kOwnColumns * kWarpgroups + group) * kUnit};
  }
};

/// Lane i follows line i of the narrow side. A sparse wide side loads block by block, cell after cell, with
/// zeros for the blocks that it lacks.
template <class Config>
class StripLoader {
  static constexpr int kBlock = Config::kBlock;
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
    has_wide_box_ = box * p.wide.box_rows < kStripWide && (in_blocks || wide_row_ != kOutside);
    wide_box_ = {p.wide, max(wide_row_, 0)};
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
    const bool loads_wide = has_wide_box_ && (!operand.sparse || ((any_cells >> wide_cell_) & 1U) != 0);
    int64_t wide_matrix = p_.wide.coordinate(wide, first_cell + wide_cell_);
    if (p_.wide.looks_up_blocks()) {
      static_assert(kAbsent == kOutside);
      wide_matrix = loads_wide && wide_row_ != kOutside
                        ? operand.find(wide, wide_row_ / kBlock, first_cell + wide_cell_)
                        : kOutside;
    }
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
  bool has_wide_box_;
  int32_t wide_row_;
  int wide_cell_;
  int wide_offset_;
};

/// All warps work on one tile and take turns by the step: a warp starts a TMA load about every 60 cycles, and
/// a step may need dozens.
template <class Config>
__device__ void produce_strips(const ProductParams& p, ThreadBlock& block) {
  Ring& ring = block.ring;
  const TileSequence tiles(p, block.control.heavy);
  const bool takes = block.warp == kConsumerWarps;
  for (uint32_t number = blockIdx.x, slot = 0; number < tiles.size(); slot ^= 1) {
    const uint32_t next = takes ? tiles.take(gridDim.x) : 0;
    const Tile tile = tiles.contiguous(number);
    if (tile.wide_size != 0 && (!p.out.operand.sparse || Targets<Config>(p, tile).units() != 0)) {
      StripLoader<Config> loader(p, ring, tile);
      for (int64_t term = 0; term < p.terms; ++term) loader.load_term(tile.batch * p.terms + term);
      if (ring.has_turn()) Targets<Config>(p, tile).send(ring);
      ring.advance();
    }
    if (takes && lane_id() == 0) ring.next_tiles()[slot] = next;
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kMaxProducers * kWarpSize, kWarpgroups);
    number = uniform(ring.next_tiles()[slot]);
  }
  if (ring.has_turn()) send_exit(ring);
}

/// A warpgroup has half of the lines, so it tests half of the bits and each test starts two products.
template <class Config, Major kWide, Major kNarrow>
__device__ __forceinline__ void multiply_strip(const ProductParams& p, const ThreadBlock& block, float* sums,
                                               uint64_t stage_mask) {
  constexpr int kBlock = Config::kBlock;
  constexpr int kCells = kUnit / kBlock;
  constexpr int kPatchBlocks = kCells * kCells;
  // Descriptors count steps of 16 bytes.
  constexpr int kBlockSteps = kBlock * kBlock * kElementBytes >> 4;
  const int group = block.warp / 4;
  const uint64_t mask = stage_mask >> (group * kPatchBlocks);
  const uint32_t stage = block.ring.stage_steps();
  const uint64_t wide = moved(p.wide.descriptor, stage);
  const uint64_t narrow =
      moved(p.narrow.descriptor, stage + (p.narrow_offset >> 4) + group * kPatchBlocks * kBlockSteps);
  const int unit_steps = p.wide_unit_bytes >> 4;
  const int cell_steps = p.wide_cell_bytes >> 4;
  const uint32_t wide_slice = slice_steps<kWide>(p.wide.run);
#pragma unroll
  for (int line = 0; line < Config::kOwnColumns * kCells; ++line) {
    const int first_bit = line / kCells * kWarpgroups * kPatchBlocks + line % kCells * kCells;
    const auto word = static_cast<uint32_t>(mask >> (first_bit & 32));
    if ((word & (low_bits(kCells) << (first_bit % 32))) == 0) continue;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if ((word & (1U << (first_bit % 32 + cell))) == 0) continue;
      // ptxas wants the fence and the commit in the same branch as the products.
      cute::warpgroup_arrive();
      if constexpr (Config::kRowsAreNarrow) {
#pragma unroll
        for (int slice = 0; slice < kBlock / kSlice; ++slice) {
          wgmma<typename Config::T, kStripWide, kNarrow, kWide>(
              sums + line * kStripWide / 2,
              moved(narrow, first_bit * kBlockSteps + slice * slice_steps<kNarrow>(kBlock)),
              moved(wide, slice * wide_slice));
        }
      } else {
#pragma unroll
        for (int unit = 0; unit < Config::kOwnUnits; ++unit) {
#pragma unroll
          for (int slice = 0; slice < kBlock / kSlice; ++slice) {
            wgmma<typename Config::T, kBlock, kWide, kNarrow>(
                sums + (unit * Config::kOwnColumns * kUnit + line * kBlock) / 2,
                moved(wide, unit * unit_steps + cell * cell_steps + slice * wide_slice),
                moved(narrow, (first_bit + cell) * kBlockSteps + slice * slice_steps<kNarrow>(kBlock)));
          }
        }
      }
      cute::warpgroup_commit_batch();
    }
  }
}

template <class Config>
__global__ void __launch_bounds__((kConsumerWarps + kMaxProducers) * kWarpSize, 1)
    strip_kernel(const __grid_constant__ ProductParams p) {
  extern __shared__ __align__(kStageAlignment) char shared[];
  ThreadBlock block(p, shared);
  if (!is_wanted(p)) return;
  if (block.warp < kConsumerWarps) {
    consume<Config>(p, block, [&]<Major kWide, Major kNarrow>(float* sums, uint64_t mask) {
      multiply_strip<Config, kWide, kNarrow>(p, block, sums, mask);
    });
  } else {
    produce_strips<Config>(p, block);
  }
}

template <DType kDType>
void launch_strips(const Queue& queue, const ProductParams& params) {
  const auto run = [&]<int kBlock>() {
    launch_persistent<strip_kernel<StripConfig<HalfType<kDType>, kBlock>>>(queue, params);
  };
  if (1 << params.block_shift == 16) run.template operator()<16>();
  if (1 << params.block_shift == 32) run.template operator()<32>();
  if (1 << params.block_shift == 64) run.template operator()<64>();
}

}  // namespace brickwork::cuda::sm90
