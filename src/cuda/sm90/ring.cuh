// The ring of shared-memory stages between the producer and the consumer warps.
//
// The producer waits for a stage's `empty` barrier, sets its mask and arrives on `full`, which completes
// when the announced bytes have landed. Each consumer warp waits for `full` and arrives on `empty` when it
// has finished reading.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/launch.cuh"
#include "cuda/sm90/product_params.h"

namespace brickwork::cuda::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumerWarps = kWarpgroups * kWarpgroupThreads / kWarpSize;

struct RingBarriers {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t masks[kMaxStages];
  /// Where several producer warps learn their next tile.
  uint32_t next_tiles[2];
};
static_assert(sizeof(RingBarriers) <= kBarrierBytes);

/// One warp's position in the ring. All its lanes call each method together.
class Ring {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  __device__ Ring(char* memory, RingBarriers& barriers, int stages, int stage_bytes)
      : memory_(memory), barriers_(barriers), stages_(stages), stage_bytes_(stage_bytes) {}

  /// For the whole thread block.
  __device__ void initialise() const {
    if (threadIdx.x < kMaxStages) {
      Barrier::init(&barriers_.full[threadIdx.x], 1);
      Barrier::init(&barriers_.empty[threadIdx.x], kConsumerWarps);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }

  __device__ char* stage() const { return memory_ + index_ * stage_bytes_; }
  __device__ uint64_t* full_barrier() const { return &barriers_.full[index_]; }

  __device__ uint32_t* next_tiles() const { return barriers_.next_tiles; }

  /// Several producer warps walk the same steps and take turns to fill them; there must be as many stages.
  template <int kProducers>
  __device__ bool has_turn() const {
    return kProducers == 1 || steps_ % kProducers == threadIdx.x / kWarpSize - kConsumerWarps;
  }

  __device__ void advance() {
    ++steps_;
    if (++index_ < stages_) return;
    index_ = 0;
    phase_ ^= 1;
  }

  __device__ void wait_empty() const { Barrier::wait(&barriers_.empty[index_], phase_ ^ 1); }

  __device__ void publish(uint64_t mask, uint32_t bytes) const {
    __syncwarp();
    if (lane_id() == 0) {
      barriers_.masks[index_] = mask;
      Barrier::arrive_and_expect_tx(full_barrier(), bytes);
    }
    __syncwarp();
  }

  /// Returns the stage's mask.
  __device__ uint64_t wait_full() const {
    Barrier::wait(full_barrier(), phase_);
    return uniform(barriers_.masks[index_]);
  }

  __device__ void release() {
    __syncwarp();
    if (lane_id() == 0) Barrier::arrive(&barriers_.empty[index_]);
    advance();
  }

 private:
  char* memory_;
  RingBarriers& barriers_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  uint32_t phase_ = 0;
  uint32_t steps_ = 0;
};

}  // namespace brickwork::cuda::sm90
