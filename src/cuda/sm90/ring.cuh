// The ring of shared-memory stages between the producer and the consumer warps.
//
// The producer waits for a stage's `empty` barrier, sets its mask and arrives on `full`, which completes
// when the announced bytes have landed. Each consumer warp waits for `full` and arrives on `empty` when it
// has finished reading.
//
// Racecheck does not follow __syncwarp to one lane's arrival. So the barriers count lanes, and either one
// lane touches the mask and arrives for all, or each arrives for itself.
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
  /// Where warps that share a tile learn the next.
  uint32_t next_tiles[2];
  /// For those that do not: twice the next stage plus its phase, or kHeld; and how many have finished.
  uint32_t free_position;
  int finished_producers;
};

/// One warp's position in the ring. All its lanes call each method together.
class Ring {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr uint32_t kHeld = ~0U;

 public:
  __device__ Ring(char* memory, RingBarriers& barriers, int stages, int stage_bytes)
      : memory_(memory), barriers_(barriers), stages_(stages), stage_bytes_(stage_bytes) {}

  /// For the whole thread block, which must then meet at a barrier. `producer_lanes` is 1 if the producer
  /// only ever publishes alone.
  __device__ void initialise(int producer_lanes, int consumer_warps) const {
    if (threadIdx.x < kMaxStages) {
      Barrier::init(&barriers_.full[threadIdx.x], producer_lanes);
      Barrier::init(&barriers_.empty[threadIdx.x], consumer_warps * kWarpSize);
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x == 0) barriers_.free_position = barriers_.finished_producers = 0;
  }

  __device__ char* stage() const { return memory_ + index_ * stage_bytes_; }
  /// The stage's address as descriptors count it: in steps of 16 bytes, without the rank in the cluster.
  __device__ uint32_t stage_steps() const {
    return (cute::cast_smem_ptr_to_uint(memory_) & 0x3ffffU) / 16 + index_ * (stage_bytes_ >> 4);
  }
  __device__ uint64_t* full_barrier() const { return &barriers_.full[index_]; }

  __device__ uint32_t* next_tiles() const { return barriers_.next_tiles; }

  /// For warps that walk the same steps and fill a stage each. There must be no more stages than such warps.
  __device__ bool has_turn() const { return index_ == threadIdx.x / kWarpSize - kConsumerWarps; }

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
    if (++index_ < stages_) return;
    index_ = 0;
    phase_ ^= 1;
  }

  __device__ void wait_empty() const { Barrier::wait(&barriers_.empty[index_], phase_ ^ 1); }

  __device__ void publish(uint64_t mask, uint32_t bytes) const {
    __syncwarp();
    if (lane_id() == 0) {
      publish_alone(mask, bytes);
      arrive_for(kWarpSize - 1, full_barrier());
    }
    __syncwarp();
  }

  /// For a single lane.
  __device__ void publish_alone(uint64_t mask, uint32_t bytes) const {
    barriers_.masks[index_] = mask;
    Barrier::arrive_and_expect_tx(full_barrier(), bytes);
  }

  /// With a mask of 0, and no copies to wait for.
  __device__ void publish_by_lanes() const {
    if (lane_id() == 0) barriers_.masks[index_] = 0;
    Barrier::arrive(full_barrier());
  }

  __device__ void wait_landed() const { Barrier::wait(full_barrier(), phase_); }

  /// Returns the stage's mask. Reading it `kByLanes` saves a shuffle, but the release must then match.
  template <bool kByLanes>
  __device__ uint64_t wait_full() const {
    wait_landed();
    return uniform(kByLanes || lane_id() == 0 ? barriers_.masks[index_] : 0);
  }

  /// Its lower half, for a lone warp.
  __device__ uint32_t wait_full_alone() const {
    wait_landed();
    return __reduce_or_sync(kAllLanes, lane_id() == 0 ? static_cast<uint32_t>(barriers_.masks[index_]) : 0);
  }

  template <bool kByLanes = false>
  __device__ void release() {
    __syncwarp();
    if (kByLanes || lane_id() == 0) arrive_for(kByLanes ? 1 : kWarpSize, &barriers_.empty[index_]);
    advance();
  }

  /// These two leave the position as it is.
  __device__ void release_by_lanes() const { arrive_for(1, &barriers_.empty[index_]); }
  __device__ void release_previous_by_lanes() const {
    arrive_for(1, &barriers_.empty[(index_ == 0 ? stages_ : index_) - 1]);
  }

  /// In a cluster of two, whose producers fill each other's stages.
  __device__ void release_in_pair() {
    __syncwarp();
    if (lane_id() < 2) {
      asm volatile(
          "{.reg .b32 address; mapa.shared::cluster.u32 address, %0, %1;"
          "mbarrier.arrive.shared::cluster.b64 _, [address], %2;}" ::"r"(
              cute::cast_smem_ptr_to_uint(&barriers_.empty[index_])),
          "r"(lane_id()), "n"(kWarpSize)
          : "memory");
    }
    advance();
  }

 private:
  __device__ static void arrive_for(uint32_t lanes, uint64_t* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(barrier)),
                 "r"(lanes)
                 : "memory");
  }

  char* memory_;
  RingBarriers& barriers_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace brickwork::cuda::sm90
