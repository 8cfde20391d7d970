// What the persistent Hopper product kernels share: two consumer warpgroups and up to four producer warps,
// joined by a ring. The producers alone read layouts. They take tiles, start the loads, and end each tile
// with an order to store it. Shared memory holds the stages, then the patch buffers, then a Control.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/common/early_launch.cuh"
#include "cuda/sm90/product_pairs.cuh"
#include "cuda/sm90/product_store.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace brickwork::cuda::sm90 {

/// One lane's box of one side. The producer's instructions per step bound small blocks, so everything that
/// stays the same through a tile is worked out here.
class BoxLoader {
 public:
  BoxLoader() = default;
  __device__ BoxLoader(const Input& side, int32_t row)
      : side_(&side), depth_contiguous_(side.depth_contiguous) {
    row_ = side.operand.sparse ? row & (side.operand.block_size() - 1) : row;
    run_ = side.cell_stride != 0 ? row >> side.operand.block_shift : 0;
    if (side.folded) {
      run_ = row_ / kUnit;
      row_ = 0;
    }
  }

  /// `k` counts inside the matrix or block that `matrix` numbers. With kOutside, zeros arrive.
  __device__ void load(const Ring& ring, int stage_offset, int32_t k, int32_t matrix, bool at_edge) const {
    cute::SM90_TMA_LOAD_4D::copy(&side_->maps[at_edge ? 1 : 0], ring.full_barrier(), kUsualHint,
                                 ring.stage() + stage_offset, depth_contiguous_ ? k : row_,
                                 depth_contiguous_ ? row_ : k, run_, matrix);
  }

  /// The same, into both thread blocks of a cluster.
  __device__ void load_for_pair(const Ring& ring, int stage_offset, int32_t k, int32_t matrix,
                                bool at_edge) const {
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(
        &side_->maps[at_edge ? 1 : 0], ring.full_barrier(), 0b11, kUsualHint, ring.stage() + stage_offset,
        depth_contiguous_ ? k : row_, depth_contiguous_ ? row_ : k, run_, matrix);
  }

 private:
  const Input* side_;
  bool depth_contiguous_;
  int32_t row_;
  int32_t run_;
};

struct Control {
  RingBarriers ring;
  HeavyColumns heavy;
  PairMailbox pairs;
};
static_assert(sizeof(Control) <= kControlBytes);

struct ThreadBlock {
  char* patch_buffers;
  Control& control;
  Ring ring;
  int warp;

  /// Does what it can before the kernel ahead of this one has ended.
  __device__ ThreadBlock(const ProductParams& p, char* shared, int consumer_warps = kConsumerWarps)
      : patch_buffers(shared + p.stages * p.stage_bytes),
        control(*reinterpret_cast<Control*>(patch_buffers + p.patch_buffer_bytes)),
        ring(shared, control.ring, p.stages, p.stage_bytes),
        warp(uniform(static_cast<int>(threadIdx.x / kWarpSize))) {
    if (warp == 1 && lane_id() < (p.has_warpgroups() ? 3 : 1))
      cute::prefetch_tma_descriptor(lane_id() == 0   ? p.wide.maps
                                    : lane_id() == 1 ? p.narrow.maps
                                                     : &p.out.map);
    ring.initialise(p.has_warpgroups() ? kWarpSize : 1, consumer_warps);
    wait_for_previous_kernel();
    control.heavy.find(p);
    __syncthreads();
  }
};

/// Once a ThreadBlock is made.
__device__ __forceinline__ bool is_wanted(const ProductParams& p) {
  return p.only_if == nullptr || uniform(*p.only_if) != 0;
}

/// A consumer warpgroup's life. `multiply<kWide, kNarrow>(sums, mask)` starts the products of one stage.
template <class Config, class Multiply>
__device__ __forceinline__ void consume(const ProductParams& p, ThreadBlock& block,
                                        const Multiply& multiply) {
  TileStore<Config> store(p, block.warp, block.patch_buffers);
  typename TileStore<Config>::Sums sums;
  const auto accumulate = [&]<Major kWide, Major kNarrow>() {
    while (const uint64_t mask = block.ring.wait_full<Config::kStepsByLanes>()) {
      pin(sums);
      multiply.template operator()<kWide, kNarrow>(sums, mask);
      store.return_stage(block.ring);
      // The other warpgroup keeps the tensor cores busy meanwhile, and the stage is freed at once.
      cute::warpgroup_wait<0>();
      pin(sums);
      block.ring.release<Config::kStepsByLanes>();
    }
  };
  const auto with_wide = [&]<Major kWide>() {
    p.narrow.depth_contiguous ? accumulate.template operator()<kWide, Major::K>()
                              : accumulate.template operator()<kWide, Major::MN>();
  };
  do {
#pragma unroll
    for (float& sum : sums) sum = 0;
    // Orientations are branches, not kernels, so that the producer and the stores are compiled once.
    p.wide.depth_contiguous ? with_wide.template operator()<Major::K>()
                            : with_wide.template operator()<Major::MN>();
  } while (store.follow_order(block.ring, sums));
  cute::tma_store_wait<0>();
}

template <auto kKernel>
void launch_persistent(const Queue& queue, const ProductParams& params, int consumer_warps = kConsumerWarps) {
  allow_shared_memory<kKernel>(queue, shared_budget(1));
  launch_early_in_clusters<kKernel>(queue, params.thread_blocks, params.cluster_size,
                                    (consumer_warps + params.producers) * kWarpSize, params.shared_bytes(),
                                    params);
}

}  // namespace brickwork::cuda::sm90
