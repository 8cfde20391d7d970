// How a consumer warpgroup ends a tile: joins its parts, adds the bias, rounds, and stores by TMA.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/square.cuh"
#include "cuda/sm90/product_targets.cuh"

namespace brickwork::cuda::sm90 {

/// Calls `body.operator()<i>()` for each i below kCount. Unlike a pragma, this unrolls bodies of any size, as
/// it must if they index registers.
template <int kCount, class Body>
__device__ __forceinline__ void for_each_index(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

/// Past the end of its `size` elements, the last.
template <class T>
__device__ __forceinline__ float bias_at(const ProductBias& bias, int32_t index, int64_t size) {
  return __ldg(static_cast<const T*>(bias.data) + min(index, static_cast<int32_t>(size) - 1));
}

template <class Config>
class TileStore {
  using T = typename Config::T;
  static constexpr int kPatches = Config::kOwnPatches;
  static constexpr int kPatchSums = Config::kPatchNarrow / 2;
  static constexpr int kPatchSquares = Config::kPatchNarrow / kSquare;
  static constexpr int kPatchBytes = kUnit * Config::kPatchNarrow * kElementBytes;
  static constexpr int kBuffers = patch_buffers(Config::kPatchNarrow);
  /// The largest tiles put half of their patches behind the order, in its stage, so that none has to wait for
  /// a buffer. Their stages have that room unless they are too short for those patches.
  static constexpr bool kBorrowsStage = kBuffers > 1 && kPatches > kBuffers;
  static constexpr int kOrderBytes = round_up(sizeof(StoreOrder<Config>), kStageAlignment);
  /// Each warp stores every fourth box.
  static constexpr int kLanesPerPatch = kMaxBoxes / 4;
  static_assert(kPatches * kLanesPerPatch <= kWarpSize);

 public:
  using Sums = float[kPatches * kPatchSums];

  __device__ TileStore(const ProductParams& p, int warp, char* buffers)
      : p_(p), group_(warp / 4), warp_(warp % 4), buffers_(buffers), lane_offset_(find_lane_offset()) {}

  /// Carries out the StoreOrder in the ring's stage; false if the kernel ends with it.
  __device__ __forceinline__ bool follow_order(Ring& ring, Sums& sums) {
    return_stage(ring);
    const auto& order = *reinterpret_cast<const StoreOrder<Config>*>(ring.stage());
    TileSummary tile = order.tile;
    const BoxTarget target = order.targets[min(served(), kPatches - 1)][group_ * kMaxBoxes + box()];
    tile.patches = uniform(tile.patches);
    if (tile.patches == 0) return false;
    tile.patches >>= group_;
    const bool is_part = Config::kHasParts && p_.parts > 1;
    const bool borrows = kBorrowsStage && !is_part && has_any(tile, kBuffers, kPatches);
    if (!borrows) {
      // The barrier alone does not keep TMA from overwriting the order while its loads are queued.
      cutlass::arch::fence_view_async_shared();
      ring.release_by_lanes();
    }
    const uint32_t own_buffers = share_of(buffers_);
    const uint32_t borrowed = share_of(ring.stage() + kOrderBytes);
    ring.advance();

    if (is_part) [[unlikely]] {
      join_parts(sums, tile, [&](int own, float* patch) {
        finish_sums<1>(patch, tile, own);
        wait_for_buffers();
        write_patches<1>(patch, own_buffers);
        start_stores(target, served() == own, own_buffers);
      });
      return false;
    }
    finish_sums<kPatches>(sums, tile, 0);
    if constexpr (kBorrowsStage) {
      if (borrows) write_patches<kBuffers>(sums + kBuffers * kPatchSums, borrowed);
      wait_for_buffers();
      write_patches<kBuffers>(sums, own_buffers);
      start_stores(target, served() < kPatches,
                   (served() < kBuffers ? own_buffers : borrowed) + served() % kBuffers * kPatchBytes);
      holds_stage_ = borrows;
    } else {
      for_each_index<kPatches / kBuffers>([&]<int kRound>() {
        if (!has_any(tile, kRound * kBuffers, (kRound + 1) * kBuffers)) return;
        wait_for_buffers();
        write_patches<kBuffers>(sums + kRound * kBuffers * kPatchSums, own_buffers);
        start_stores(target, served() / kBuffers == kRound, own_buffers + served() % kBuffers * kPatchBytes);
      });
    }
    return true;
  }

  /// For the stage after an order, best while its products run.
  __device__ __forceinline__ void return_stage(const Ring& ring) {
    if (!kBorrowsStage || !holds_stage_) return;
    cute::tma_store_wait<0>();
    ring.release_previous_by_lanes();
    holds_stage_ = false;
  }

 private:
  /// The patch that this lane stores a box of, and that box. Patches of one box go to different warps.
  __device__ __forceinline__ static int served() { return lane_id() / kLanesPerPatch; }
  __device__ __forceinline__ int box() const {
    return lane_id() % kLanesPerPatch * 4 + (warp_ + served()) % 4;
  }

  /// The address of this warpgroup's buffers among those of both.
  __device__ __forceinline__ uint32_t share_of(const char* buffers) const {
    return cute::cast_smem_ptr_to_uint(buffers) + group_ * kBuffers * kPatchBytes;
  }

  __device__ __forceinline__ static bool has_any(const TileSummary& tile, int first, int end) {
    return (tile.patches & 0x55555555U & low_bits(end * kWarpgroups) & ~low_bits(first * kWarpgroups)) != 0;
  }
  __device__ __forceinline__ static bool has_patch(const TileSummary& tile, int own) {
    return ((tile.patches >> (own * kWarpgroups)) & 1U) != 0;
  }

  __device__ __forceinline__ void synchronise_group() const {
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, group_);
  }

  /// Each thread block of the cluster leaves its sums where its stages were, and then adds up some of the
  /// patches, in a fixed order. `store(own, patch)` gets those. The stages of every plan outsize the sums.
  template <class Store>
  __device__ __forceinline__ void join_parts(const Sums& sums, const TileSummary& tile,
                                             const Store& store) const {
    constexpr int kThreads = kConsumerWarps * kWarpSize;
    constexpr int kVectors = kPatchSums / 4;
    float4* kept = reinterpret_cast<float4*>(buffers_ - p_.stages * p_.stage_bytes) + threadIdx.x;
    cutlass::arch::NamedBarrier::sync(kThreads, kWarpgroups);
#pragma unroll
    for (int i = 0; i < Config::kOwnPatches * kVectors; ++i) {
      if (has_patch(tile, i / kVectors))
        kept[i * kThreads] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    }
    cute::cluster_sync();
#pragma unroll 1
    for (int own = 0; own < Config::kOwnPatches; ++own) {
      if (!has_patch(tile, own) || (own * kWarpgroups + group_) % p_.parts != cute::block_rank_in_cluster())
        continue;
      float patch[kPatchSums] = {};
#pragma unroll 1
      for (uint32_t part = 0; part < p_.parts; ++part) {
        const auto* from =
            static_cast<const float4*>(__cluster_map_shared_rank(kept + own * kVectors * kThreads, part));
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const float4 added = from[i * kThreads];
          patch[4 * i] += added.x;
          patch[4 * i + 1] += added.y;
          patch[4 * i + 2] += added.z;
          patch[4 * i + 3] += added.w;
        }
      }
      store(own, patch);
    }
    // A thread block's memory ends with it.
    cute::cluster_sync();
  }

  /// For `kCount` patches from the `first`. Each rare case takes one branch for them all.
  template <int kCount>
  __device__ __forceinline__ void finish_sums(float* sums, const TileSummary& tile, int first) const {
    const auto for_each_patch = [&](const auto& body) {
      for_each_index<kCount>(
          [&]<int kNext>() { body(sums + kNext * kPatchSums, Config::patch(group_, first + kNext)); });
    };
    const ProductBias& bias = p_.out.bias;
    if (bias.data != nullptr) [[unlikely]] {
      const int64_t size = bias.per_row ? p_.out.operand.rows : p_.out.operand.cols;
      const auto start = [&](PatchCorner at) {
        return bias.per_row ? tile.wide_start + at.wide : tile.narrow_start + at.narrow;
      };
      if (bias.per_row != Config::kRowsAreNarrow) {
        for_each_patch([&](float* patch, PatchCorner at) { add_bias_to_rows(patch, start(at), size); });
      } else {
        for_each_patch([&](float* patch, PatchCorner at) { add_bias_to_columns(patch, start(at), size); });
      }
    }
    if (tile.wide_inside < p_.tile_wide || tile.narrow_inside < p_.tile_narrow) [[unlikely]] {
      for_each_patch([&](float* patch, PatchCorner at) {
        const int32_t wide = tile.wide_inside - at.wide;
        const int32_t narrow = tile.narrow_inside - at.narrow;
        clear_padding(patch, Config::kRowsAreNarrow ? narrow : wide, Config::kRowsAreNarrow ? wide : narrow);
      });
    }
    if (Config::kFindsNan && p_.found_nan != nullptr) {
      float largest[4] = {};
#pragma unroll
      for (int i = 0; i < kCount * kPatchSums; ++i) largest[i % 4] = maximum(largest[i % 4], sums[i]);
      if (isnan(largest[0] + largest[1] + largest[2] + largest[3])) *p_.found_nan = 1;
    }
  }

  __device__ __forceinline__ void add_bias_to_rows(float* sums, int32_t first, int64_t size) const {
    const int32_t top = first + warp_ * kSquare;
    const float added[] = {bias_at<T>(p_.out.bias, top + row_at(0), size),
                           bias_at<T>(p_.out.bias, top + row_at(1), size)};
#pragma unroll
    for (int i = 0; i < kPatchSums; ++i) sums[i] += added[row_slot(i)];
  }

  /// Lanes fetch a column each and pass it on, as there are few registers to wait for loads in.
  __device__ __forceinline__ void add_bias_to_columns(float* sums, int32_t first_col, int64_t size) const {
#pragma unroll
    for (int first = 0; first < kPatchSums; first += kWarpSize / 2) {
      const float own = bias_at<T>(p_.out.bias, first_col + 2 * first + lane_id(), size);
#pragma unroll
      for (int i = 0; i < lesser(kPatchSums, kWarpSize / 2); ++i) {
        if (row_slot(i) != 0) continue;
        const float added = __shfl_sync(kAllLanes, own, i / kSquareSums * kSquare + col_of_sum(i));
        sums[first + i] += added;
        sums[first + i + 2] += added;
      }
    }
  }

  __device__ __forceinline__ void clear_padding(float* sums, int32_t rows, int32_t cols) const {
    const int32_t rows_left = rows - warp_ * kSlice - lane_id() / 4;
    const int32_t cols_left = cols - lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPatchSums; ++i) {
      if ((i & 2) * 4 >= rows_left || i / 4 * 8 + (i & 1) >= cols_left) sums[i] = 0;
    }
  }

  __device__ __forceinline__ void wait_for_buffers() const {
    cute::tma_store_wait<0>();
    synchronise_group();
  }

  /// Once the warpgroup has written its patches, stores this lane's box of the one at `buffer` if it
  /// `is_due`.
  __device__ __forceinline__ void start_stores(const BoxTarget& target, bool is_due, uint32_t buffer) const {
    cute::tma_store_fence();
    synchronise_group();
    if (is_due && target.matrix != kOutside) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, 0, %4}], [%1], "
          "%5;" ::"l"(&p_.out.map),
          "r"(buffer + box() * p_.out.box_inner * p_.out.box_outer * kElementBytes), "r"(target.inner),
          "r"(target.outer), "r"(target.matrix), "l"(p_.out.hint)
          : "memory");
    }
    cute::tma_store_arrive();
  }

  __device__ __forceinline__ bool transposes() const {
    return p_.out.wide_contiguous != Config::kRowsAreNarrow;
  }

  /// Of this lane's line of stmatrix, in a patch's first square.
  __device__ __forceinline__ uint32_t find_lane_offset() const {
    const uint32_t row = warp_ * kSquare + (lane_id() & 8);
    const uint32_t col = (lane_id() & 16) / 2;
    const uint32_t line = lane_id() % 8;
    uint32_t offset = transposes() ? p_.out.offset_of(col + line, row) : p_.out.offset_of(row + line, col);
    // Keeps it from being worked out again for each tile.
    asm volatile("" : "+r"(offset));
    return offset;
  }

  /// The tensor cores idle meanwhile, so no square has arithmetic or a branch of its own.
  template <int kCount>
  __device__ __forceinline__ void write_patches(const float* sums, uint32_t buffers) const {
    const auto write = [&]<bool kTransposes>() {
      using Store = std::conditional_t<kTransposes, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
#pragma unroll
      for (int square = 0; square < kPatchSquares; ++square) {
        const uint32_t first = buffers + (lane_offset_ ^ p_.out.square_offsets[kTransposes][square]);
#pragma unroll
        for (int patch = 0; patch < kCount; ++patch) {
          uint32_t q[4];
          round_square<T>(sums + patch * kPatchSums + square * kSquareSums, q);
          Store::copy(q[0], q[1], q[2], q[3],
                      *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(first + patch * kPatchBytes)));
        }
      }
    };
    transposes() ? write.template operator()<true>() : write.template operator()<false>();
  }

  const ProductParams& p_;
  int group_;
  int warp_;
  char* buffers_;
  uint32_t lane_offset_;
  bool holds_stage_ = false;
};

}  // namespace brickwork::cuda::sm90
