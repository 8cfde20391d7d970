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

constexpr int kConsumerWarps = kWarpgroups * kWarpgroupThreads / kWarpSize;

struct RingBarriers {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t masks[kMaxStages];
  /// Where producer warps that share a tile learn the next.
  uint32_t next_tiles[2];
  /// For those that do not: twice the next stage plus its phase, or kHeld; and how many have finished.
  uint32_t free_position;
  int finished_producers;
};
static_assert(sizeof(RingBarriers) <= kBarrierBytes);

/// One warp's position in the ring. All its lanes call each method together.
class Ring {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr uint32_t kHeld = ~0U;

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
    if (threadIdx.x == 0) barriers_.free_position = barriers_.finished_producers = 0;
    __syncthreads();
  }

  __device__ char* stage() const { return memory_ + index_ * stage_bytes_; }
  __device__ uint64_t* full_barrier() const { return &barriers_.full[index_]; }

  __device__ uint32_t* next_tiles() const { return barriers_.next_tiles; }

  /// For kMaxProducers warps that walk the same steps and fill them in turn. There must be as many stages.
  __device__ bool has_turn() const {
    return steps_ % kMaxProducers == threadIdx.x / kWarpSize - kConsumerWarps;
  }

  /// For warps with steps of their own: waits until no other holds the ring, and goes on where the last left.
  __device__ void take() {
    uint32_t position = 0;
    if (lane_id() == 0) {
      while ((position = atomicExch(&barriers_.free_position, kHeld)) == kHeld) __nanosleep(32);
    }
    position = uniform(position);
    index_ = static_cast<int>(position / 2);
    phase_ = position % 2;
  }

  __device__ void hand_over() const {
    if (lane_id() == 0) atomicExch(&barriers_.free_position, 2 * index_ + phase_);
  }

  __device__ bool is_last_to_leave(int producers) const {
    return uniform(lane_id() == 0 ? atomicAdd(&barriers_.finished_producers, 1) : 0) == producers - 1;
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
