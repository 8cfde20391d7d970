// The kernel for regions: rectangles of a sparse output with small blocks, all of which keep their sums in
// registers while the region's rows and columns stream by.
//
// The stored blocks are dealt out to the consumer warps in row-major order, and multiplied by mma.sync. A
// region with more than they can hold takes several passes. The two thread blocks of a cluster take regions
// with the same columns, and load those once for both.
#pragma once

#include "cuda/sm80/warp_math.cuh"
#include "cuda/sm90/product_kernel.cuh"
#include "cuda/sm90/square_store.cuh"

namespace brickwork::cuda::sm90 {

/// For a whole warp, whose lane i has block row i.
struct Region {
  uint32_t batch;
  int32_t first_row;
  int32_t first_col;
  uint32_t bits = 0;
  /// The stored blocks up to the end of this lane's row.
  uint32_t through;

  __device__ Region(const ProductParams& p, uint32_t number) {
    const TileOrder::Place place = p.order(number);
    batch = place.batch;
    first_row = static_cast<int32_t>(place.row) * p.tile_wide;
    first_col = static_cast<int32_t>(place.col) * p.tile_narrow;
    const AxisIndex& axis = p.out.operand.index.rows;
    const int32_t line = (first_row >> p.block_shift) + lane_id();
    if (lane_id() < p.tile_wide >> p.block_shift && line < axis.lines) {
      const int32_t cell = first_col >> p.block_shift;
      const int32_t word = cell / kWordBits;
      const MaskWord* words = &axis.word(p.out.operand.matrix(batch).first_row_line + line, word);
      bits = __funnelshift_r(words[0].bits, word + 1 < axis.words_per_line ? words[1].bits : 0, cell) &
             low_bits(p.tile_narrow >> p.block_shift);
    }
    through = inclusive_warp_sum(count_bits(bits));
  }

  __device__ uint32_t blocks() const { return __shfl_sync(kAllLanes, through, kWarpSize - 1); }

  /// This lane's, if one of them falls into the pass.
  __device__ uint32_t bits_in(uint32_t pass, uint32_t passes) const {
    const Share share(blocks(), pass, passes);
    return through > share.first && through - count_bits(bits) < share.first + share.count ? bits : 0;
  }

  /// The block row and column of the one with `rank` others before it.
  __device__ int2 find(uint32_t rank) const {
    const int row = count_bits(__ballot_sync(kAllLanes, through <= rank));
    const uint32_t later = __shfl_sync(kAllLanes, through, row) - rank;
    const uint32_t from_here = __shfl_sync(kAllLanes, bits, row) >> lane_id();
    return {row, count_bits(__ballot_sync(kAllLanes, count_bits(from_here) >= later)) - 1};
  }
};

/// Each lane owns at most one box of kUnit rows, which arrives only if the pass needs it. A full layout of 16
/// takes a second one for the later half of a step.
template <int kFullBlock>
__device__ __forceinline__ void load_pass(const ProductParams& p, Ring& ring, uint32_t number, uint32_t pass,
                                          uint32_t passes) {
  constexpr int kSideBoxes = kLongestRegionSide / kUnit;
  constexpr int kBoxBytes = kUnit * kRegionDepth * kElementBytes;
  const Region region(p, number);
  const uint32_t own_bits = region.bits_in(pass, passes);
  const uint32_t rows = __ballot_sync(kAllLanes, own_bits != 0);
  const uint32_t cols = __reduce_or_sync(kAllLanes, own_bits | Region(p, number ^ 1).bits_in(pass, passes));
  constexpr bool kHasHalves = kFullBlock == kSlice;
  const int half = kHasHalves ? lane_id() / (2 * kSideBoxes) : 0;
  const bool is_wide = lane_id() - half * 2 * kSideBoxes < kSideBoxes;
  const int place = lane_id() % kSideBoxes;
  const int box_blocks = kUnit >> p.block_shift;
  const Input& side = is_wide ? p.wide : p.narrow;
  const int box_bytes = kHasHalves ? side.box_bytes : kBoxBytes;
  const bool owns_box = kHasHalves ? half * box_bytes < kBoxBytes : lane_id() < 2 * kSideBoxes;
  const bool arrives =
      owns_box && ((is_wide ? rows : cols) >> (place * box_blocks) & low_bits(box_blocks)) != 0;
  const uint32_t bytes = __reduce_add_sync(kAllLanes, arrives ? box_bytes : 0);
  const BoxLoader box(side, (is_wide ? region.first_row : region.first_col) + place * kUnit);
  const int offset = (is_wide ? 0 : p.narrow_offset) + place * kBoxBytes + half * box_bytes;
  const auto inner = static_cast<int32_t>(p.wide.operand.cols);
  for (int64_t term = 0; term < p.terms; ++term) {
    const Matrix matrix = side.operand.matrix(region.batch * p.terms + term);
#pragma unroll 1
    for (int32_t step = 0; step < inner; step += kRegionDepth) {
      const int32_t k = step + half * kSlice;
      int32_t inside = k;
      auto coordinate = static_cast<int32_t>(matrix.offset);
      bool at_edge = false;
      if constexpr (kFullBlock != 0) {
        inside = side.operand.sparse ? 0 : k;
        coordinate = k < inner ? side.coordinate(matrix, k >> p.block_shift) : kOutside;
        at_edge = k + (1 << p.block_shift) > inner;
      }
      ring.wait_empty();
      if (lane_id() == 0) ring.publish_alone(0, bytes);
      __syncwarp();
      if (arrives && is_wide) box.load(ring, offset, inside, coordinate, at_edge);
      if (arrives && !is_wide && place % 2 == number % 2)
        box.load_for_pair(ring, offset, inside, coordinate, at_edge);
      ring.advance();
    }
  }
}

/// The boxes of one side as TMA leaves them, for fragments of one kind. A full layout has `kFullBlock`,
/// unless that is 0 because there is none.
template <class Fragment, int kFullBlock, bool kDepthContiguous>
class RegionSide {
  static constexpr int kStepBytes = kSquare * kElementBytes;

 public:
  __device__ explicit RegionSide(const Input& side)
      : run_(kDepthContiguous && kFullBlock != kSlice ? kRegionDepth
             : kFullBlock == 0                        ? kUnit
                                                      : side.run),
        slice_step_(kStepBytes * (run_ == kSlice     ? kUnit
                                  : kDepthContiguous ? 0
                                                     : run_)),
        slice_flip_(run_ != kSlice ? kStepBytes : 0) {}

  /// Of this lane's line of ldmatrix, for the first slice of the square that starts at `first_row`.
  __device__ uint32_t offset(uint32_t first_row) const {
    // Otherwise ptxas keeps these terms in registers, which the products then lack.
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    const int line = lane % 8;
    const uint32_t row = first_row % kUnit + Fragment::row_half(lane / 8) * 8;
    const uint32_t k = Fragment::depth_half(lane / 8) * 8;
    const uint32_t in_box =
        kDepthContiguous ? (row + line) * run_ + k
                         : (row & -run_) * min(run_, kRegionDepth) + (k + line) * run_ + (row & (run_ - 1));
    const uint32_t plain = kElementBytes * (first_row / kUnit * kUnit * kRegionDepth + in_box);
    return plain ^ (plain >> 7 & (run_ / 8 - 1)) << 4;
  }

  /// `first` is the offset of a block's first square in the `stage`. Unless it `is_new`, the fragment stays
  /// as it is.
  __device__ __forceinline__ void load(Fragment& fragment, uint32_t stage, uint32_t first, int square,
                                       int slice, uint32_t is_new = 1) const {
    uint32_t (&q)[4] = fragment.at;
    const uint32_t flip = kDepthContiguous ? slice * slice_flip_ : square * kStepBytes;
    const uint32_t address = ((stage + first) ^ flip) + slice * slice_step_;
    if constexpr (kDepthContiguous) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %5, 0;"
          "@p ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];}"
          : "+r"(q[0]), "+r"(q[1]), "+r"(q[2]), "+r"(q[3])
          : "r"(address + square * kStepBytes * kRegionDepth), "r"(is_new));
    } else {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %5, 0;"
          "@p ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];}"
          : "+r"(q[0]), "+r"(q[1]), "+r"(q[2]), "+r"(q[3])
          : "r"(address), "r"(is_new));
    }
  }

 private:
  /// As in Input.
  int run_;
  /// What leads to the second slice: a sum, or inside a swizzled row an exclusive or.
  uint32_t slice_step_;
  uint32_t slice_flip_;
};

/// One warp's blocks in one pass.
template <DType kDType, int kBlock, int kFullBlock>
class RegionWarp {
  using T = HalfType<kDType>;
  using Math = sm80::HalfMath<kDType>;
  static constexpr int kBlocks = blocks_per_region_warp(kBlock);
  /// The squares along a block, and the slices that load together: either makes two fragments.
  static constexpr int kSide = kBlock / kSquare;
  static constexpr int kSlices = 2 / kSide;

 public:
  __device__ RegionWarp(const ProductParams& p, ThreadBlock& block, const Share& own)
      : p_(p), block_(block), first_(uniform(own.first)), count_(uniform(own.count)) {}

  __device__ __forceinline__ void run(uint32_t number) {
    const auto with_wide = [&]<bool kWide>() {
      p_.narrow.depth_contiguous ? multiply<kWide, true>(Region(p_, number))
                                 : multiply<kWide, false>(Region(p_, number));
    };
    p_.wide.depth_contiguous ? with_wide.template operator()<true>() : with_wide.template operator()<false>();
    // Looking the region up again costs less than keeping it in registers.
    asm volatile("" : "+r"(number));
    store(Region(p_, number));
  }

 private:
  template <bool kWideDepthContiguous, bool kNarrowDepthContiguous>
  __device__ __forceinline__ void multiply(const Region& region) {
    const RegionSide<typename Math::Left, kFullBlock, kWideDepthContiguous> wide(p_.wide);
    const RegionSide<typename Math::Right, kFullBlock, kNarrowDepthContiguous> narrow(p_.narrow);
    // Half a word for each side, as registers are scarce.
    uint32_t offsets[kBlocks];
    uint32_t starts_row = 0;
    int last_row = -1;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const auto [row, col] = region.find(first_ + i);
      offsets[i] = wide.offset(row * kBlock) | (p_.narrow_offset + narrow.offset(col * kBlock)) << 16;
      starts_row |= (row != last_row ? 1U : 0U) << i;
      last_row = row;
    }
    starts_row = uniform(starts_row);
    typename Math::Left left[2] = {};
    typename Math::Right right[2] = {};
    Ring& ring = block_.ring;
    for (int64_t steps = p_.terms * ceil_div(p_.wide.operand.cols, kRegionDepth); steps > 0; --steps) {
      ring.wait_landed();
      const uint32_t stage = cute::cast_smem_ptr_to_uint(ring.stage());
#pragma unroll
      for (int slice = 0; slice < kRegionDepth / kSlice; slice += kSlices) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          if (i >= count_) break;
          asm volatile("" : "+r"(offsets[i]));
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            wide.load(left[j], stage, offsets[i] & 0xffffU, j % kSide, slice + j / kSide,
                      starts_row & 1U << i);
            narrow.load(right[j], stage, offsets[i] >> 16, j % kSide, slice + j / kSide);
          }
#pragma unroll
          for (int j = 0; j < 2; ++j) {
#pragma unroll
            for (int col = 0; col < kSide; ++col)
              Math::multiply(sums_[i][j % kSide * kSide + col], left[j], right[j / kSide + col]);
          }
        }
      }
      ring.release_in_pair();
    }
  }

  __device__ __forceinline__ void store(const Region& region) const {
    const Operand& out = p_.out.operand;
    // Lane i finds block i.
    int2 place{};
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const int2 found = region.find(first_ + i);
      if (lane_id() == i) place = {region.first_row + found.x * kBlock, region.first_col + found.y * kBlock};
    }
    const auto own_corner = reinterpret_cast<uintptr_t>(
        lane_id() < count_ ? out.locate<T>(out.matrix(region.batch), place.x, place.y) : nullptr);
    char* buffer = block_.patch_buffers + block_.warp * kSquareBytes;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i >= count_) break;
      T* corner = reinterpret_cast<T*>(__shfl_sync(kAllLanes, own_corner, i));
      const int32_t row = __shfl_sync(kAllLanes, place.x, i);
      const int32_t col = __shfl_sync(kAllLanes, place.y, i);
#pragma unroll
      for (int square = 0; square < kSide * kSide; ++square) {
        const int down = square / kSide * kSquare;
        const int across = square % kSide * kSquare;
        buffer_square<T>(sums_[i][square], out.col_stride == 1, buffer);
        __syncwarp();
        store_square(buffer, out, out.col_stride == 1,
                     corner + down * out.row_stride + across * out.col_stride, row + down, col + across);
        __syncwarp();
      }
    }
  }

  const ProductParams& p_;
  ThreadBlock& block_;
  uint32_t first_;
  uint32_t count_;
  float sums_[kBlocks][kSide * kSide][kSquareSums] = {};
};

template <DType kDType, int kBlock, int kFullBlock>
__global__ void __launch_bounds__((region_warps(kBlock) + 1) * kWarpSize, 1)
    region_kernel(const __grid_constant__ ProductParams p) {
  constexpr int kWarps = region_warps(kBlock);
  constexpr int kCapacity = kWarps * blocks_per_region_warp(kBlock);
  extern __shared__ __align__(kStageAlignment) char shared[];
  ThreadBlock block(p, shared, 2 * kWarps);
  if (!is_wanted(p)) return;
  PairTaker pairs(block.control.pairs, kWarps + 1);
  cute::cluster_sync();
  for (uint32_t number = blockIdx.x; number < p.tiles; number = pairs.next()) {
    const uint32_t blocks = Region(p, number).blocks();
    const uint32_t passes = (max(blocks, Region(p, number ^ 1).blocks()) + kCapacity - 1) / kCapacity;
    for (uint32_t pass = 0; pass < passes; ++pass) {
      if (block.warp == kWarps) {
        load_pass<kFullBlock>(p, block.ring, number, pass, passes);
      } else {
        const Share all(blocks, pass, passes);
        Share own(all.count, block.warp, kWarps);
        own.first += all.first;
        RegionWarp<kDType, kBlock, kFullBlock>(p, block, own).run(number);
      }
    }
    if (block.warp == kWarps && blockIdx.x % 2 == 0) pairs.take(p);
  }
  // The other thread block may still be releasing this one's stages.
  cute::cluster_sync();
}

template <DType kDType>
void launch_regions(const Queue& queue, const ProductParams& params) {
  const auto run = [&]<int kBlock>() {
    // Being ready for full layouts costs dense factors up to 5%.
    if (params.wide.operand.sparse || params.narrow.operand.sparse)
      return launch_persistent<region_kernel<kDType, kBlock, kBlock>>(queue, params, region_warps(kBlock));
    launch_persistent<region_kernel<kDType, kBlock, 0>>(queue, params, region_warps(kBlock));
  };
  1 << params.block_shift == kSquare ? run.template operator()<kSquare>()
                                     : run.template operator()<2 * kSquare>();
}

}  // namespace brickwork::cuda::sm90
