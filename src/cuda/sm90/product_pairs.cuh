// How the warps of a cluster of two agree on their next pair of tiles.
//
// A cluster barrier would be shorter, but compute-sanitizer hangs where warps work between arriving and
// waiting.
#pragma once

#include "cuda/sm90/ring.cuh"

namespace brickwork::cuda::sm90 {

/// Each thread block has one. Only the first's `empty` is used.
struct PairMailbox {
  uint64_t full;
  uint64_t empty;
  uint32_t first_tile;
};

/// One warp's view. All its lanes call each method together.
class PairTaker {
  using Barrier = cutlass::arch::ClusterBarrier;

 public:
  /// For all `warps` of both thread blocks, which must then meet at a barrier.
  __device__ PairTaker(PairMailbox& mailbox, int warps) : mailbox_(mailbox) {
    if (threadIdx.x != 0) return;
    Barrier::init(&mailbox.full, 1);
    Barrier::init(&mailbox.empty, 2 * warps);
    cutlass::arch::fence_barrier_init();
  }

  /// For one warp of the cluster, before its `next`.
  __device__ void take(const ProductParams& p) const {
    const bool counts = p.counter != nullptr && lane_id() == 0;
    const uint32_t first_tile = uniform(counts ? gridDim.x + atomicAdd(p.counter, 2) : p.tiles);
    Barrier::wait(&mailbox_.empty, phase_ ^ 1);
    if (lane_id() >= 2) return;
    asm volatile(
        "{.reg .b32 address; mapa.shared::cluster.u32 address, %0, %2; st.shared::cluster.u32 [address], %3;"
        "mapa.shared::cluster.u32 address, %1, %2;"
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [address];}" ::"r"(
            cute::cast_smem_ptr_to_uint(&mailbox_.first_tile)),
        "r"(cute::cast_smem_ptr_to_uint(&mailbox_.full)), "r"(lane_id()), "r"(first_tile)
        : "memory");
  }

  /// This thread block's tile.
  __device__ uint32_t next() {
    __syncwarp();
    for (uint32_t is_full = 0; is_full == 0;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(is_full)
          : "r"(cute::cast_smem_ptr_to_uint(&mailbox_.full)), "r"(phase_)
          : "memory");
    }
    phase_ ^= 1;
    const uint32_t first_tile = uniform(lane_id() == 0 ? mailbox_.first_tile : 0);
    Barrier::arrive(&mailbox_.empty, 0, lane_id() == 0);
    return first_tile + blockIdx.x % 2;
  }

 private:
  PairMailbox& mailbox_;
  uint32_t phase_ = 0;
};

}  // namespace brickwork::cuda::sm90
