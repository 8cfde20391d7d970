// The shared memory of the Hopper attention kernels, and the two rings through which a team's warps talk.
//
// The planner writes one message per step, several steps ahead. The loader reads it and fills a stage: two
// slots of kUnit tokens, one for each streamed tensor. Before a tile's first step come stages with its own
// queries. Own keys are read throughout their tile, so they have slots outside the ring, and so have grad_out
// and out where the columns are halved.
//
// A consumer's time per step is mostly latency, so it waits once, for the stage, which vouches for the
// message too. Racecheck does not take one lane's arrival for its warp's, so after plain loads and stores
// every lane arrives for itself.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/early_launch.cuh"
#include "cuda/common/square.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {

constexpr int kGroupWarps = kWarpgroupThreads / kWarpSize;
/// What a consumer warp adds to a stage's `empty` barrier: one for each lane, and one that waits for loads.
constexpr int kWarpArrivals = kWarpSize + 1;
/// A slot is up to four panels of kUnit columns, whose rows are swizzled.
constexpr int kRowBytes = kUnit * kElementBytes;
constexpr int kPanelBytes = kUnit * kRowBytes;
/// Exponents to base 2 up to this size are exact enough for half types.
constexpr float kLargestExponent = 4096;

template <class Element, int kDimValue, Pass kPassValue, bool kHasExtrasValue, bool kIsOnlyPassValue = false>
struct AttentionConfig {
  using T = Element;
  static constexpr int kDim = kDimValue;
  static constexpr Pass kPass = kPassValue;
  /// Dropout, a bias or relative terms, which have kernels of their own so as not to slow the others.
  static constexpr bool kHasExtras = kHasExtrasValue;
  /// The keys' pass also sums the gradient of q.
  static constexpr bool kIsOnlyPass = kIsOnlyPassValue;
  static constexpr bool kByKeys = kPass == Pass::kKeyGradients;
  static constexpr bool kIsHalved = kDim > kSummedDim;
  static constexpr int kColumns = lesser(kDim, kSummedDim);
  static constexpr int kOwnTensors = own_tensors(kPass);
  /// Those of them that pass through the ring into registers. Any others stay in a pair of slots.
  static constexpr int kPassingTensors = kByKeys ? 0 : kIsHalved ? 1 : kOwnTensors;
  static constexpr int kPanels = kDim / kUnit;
  static constexpr int kSlotBytes = kPanels * kPanelBytes;
  static constexpr int kConsumers = count_consumers(kPass, kDim);
  static constexpr int kSlotPairs = kConsumers == 3 ? 9 : (kIsOnlyPass ? 10 : 12) / kPanels;
  /// The consumers with tokens of their own.
  static constexpr int kOwners = kIsHalved ? 1 : kConsumers;
  static constexpr int kStages = kSlotPairs - (kPassingTensors < kOwnTensors ? kOwners : 0);
  static constexpr int kMessages = kIsOnlyPass && kDim > kUnit ? 4 : 8;
  static constexpr int kExchangePanels = !kIsOnlyPass ? 0 : kDim > kUnit ? 3 : 4;
  static constexpr int kTransitBytes = (kIsOnlyPass ? kPanels : 1) * kCellTokens * kRowBytes;

  /// For the own queries of a team.
  __device__ static int passing_slots(int teams) { return kPassingTensors * (teams == 1 ? kOwners : 1); }
};

struct alignas(16) Message {
  enum Flag : uint32_t {
    kFirst = 1,
    kLast = 2,
    kStop = 4,
    kHasCuts = 8,
    /// The next message has one of kFirst, kStop and kHasCuts.
    kNextIsSpecial = 16,
    /// The cells follow each other, so one box holds them all.
    kOneBox = 32,
    /// A cell reaches past the batch's length, but not past the tensor.
    kHasPadding = 64,
  };

  uint32_t flags;
  /// Byte s holds the bits of streamed cell s, as in StreamedCell.
  uint32_t present;
  uint32_t cut;
  int32_t streamed_head;
  int32_t tokens[kStepCells];
  Tile tile;
  /// As in TileTask.
  int32_t slot;
  int32_t own_end;
  int32_t streamed_end;
  /// For each warp of a consumer, that of its matrix of scores.
  uint64_t dropout_keys[kGroupWarps];
};

/// The rest of a message, for one consumer.
struct alignas(16) Attachment {
  /// [own cell, streamed cell, query], for the cells that are cut.
  uint16_t kept_keys[kGroupWarps * kStepCells][kCellTokens];
  /// Of the streamed queries; or, at a tile's first step, of its own, without the part that `out` gives.
  CellTerms terms[kStepCells];
  /// [own cell, streamed cell]: where the bias of a cell starts, or ScoreMatrix::kNowhere.
  uint32_t bias_corners[kGroupWarps * kStepCells];
};

struct BarrierPair {
  uint64_t full;
  uint64_t empty;
};

/// See attention_query_sums.cuh.
template <int kCount>
struct Exchange {
  char panels[kCount][kPanelBytes];
  /// For even and odd steps.
  BarrierPair barriers[2];
};
template <>
struct Exchange<0> {};

template <class Config>
struct AttentionMemory {
  /// The stages, and then each owner's pair.
  alignas(kStageAlignment) char slots[Config::kSlotPairs][2][Config::kSlotBytes];
  /// Where a warp's results turn from the accumulator's layout into rows.
  char transit[Config::kConsumers * kGroupWarps][Config::kTransitBytes];
  [[no_unique_address]] Exchange<Config::kExchangePanels> exchange;
  Attachment attachments[Config::kConsumers][Config::kMessages];
  Message messages[Config::kConsumers][Config::kMessages];
  BarrierPair message_barriers[Config::kConsumers][Config::kMessages];
  BarrierPair slot_barriers[Config::kSlotPairs];
  /// Where a loader waits for a stage that it must mend, and then for its own lanes.
  BarrierPair mending_barriers[Config::kConsumers];
  /// Nothing waits here.
  BarrierPair idle_barriers;
  uint32_t survey_counts[3];
};

using Barrier = cutlass::arch::ClusterTransactionBarrier;

/// Never a branch.
__device__ __forceinline__ void arrive_if(bool condition, uint64_t& barrier, int count = 1) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1], %2; }" ::"r"(
          int{condition}),
      "r"(cute::cast_smem_ptr_to_uint(&barrier)), "r"(count)
      : "memory");
}

/// For a whole warp.
__device__ __forceinline__ void arrive(uint64_t& barrier, int count = 1) {
  __syncwarp();
  arrive_if(lane_id() == 0, barrier, count);
}

/// One of the 16-byte vectors of a panel's row.
__device__ __forceinline__ cute::uint128_t& vector_at(char* row_start, int row, int vector) {
  return *reinterpret_cast<cute::uint128_t*>(row_start + (vector ^ (row % 8)) * kVectorBytes);
}

/// The stage and the message of a step that a consumer has left, while its last products may still run.
struct HeldStep {
  BarrierPair* stage;
  BarrierPair* message;
  bool is_held;

  /// For a whole warp.
  __device__ __forceinline__ void release() const {
    __syncwarp();
    arrive_if(is_held && lane_id() == 0, stage->empty, kWarpArrivals);
    arrive_if(is_held, message->empty);
  }
};

/// One warp's place in its team's rings. All its lanes call each method together.
template <class Config>
class Channels {
 public:
  using Memory = AttentionMemory<Config>;

  /// For the whole thread block.
  __device__ static void initialise(Memory& memory, int teams) {
    const int team_warps = Config::kConsumers / teams * kGroupWarps;
    const int own_readers = Config::kIsOnlyPass || Config::kIsHalved ? team_warps : kGroupWarps;
    const auto start = [](BarrierPair* pairs, int count, int writers, int readers) {
      if (threadIdx.x >= count) return;
      Barrier::init(&pairs[threadIdx.x].full, writers);
      Barrier::init(&pairs[threadIdx.x].empty, readers);
    };
    start(memory.message_barriers[0], Config::kConsumers * Config::kMessages, kWarpSize,
          (team_warps + 1) * kWarpSize);
    start(memory.slot_barriers, Config::kSlotPairs, 1,
          threadIdx.x < Config::kStages ? team_warps * kWarpArrivals : own_readers);
    if constexpr (Config::kIsOnlyPass) start(memory.exchange.barriers, 2, team_warps * kWarpSize, 1);
    start(memory.mending_barriers, Config::kConsumers, 1, kWarpSize);
    start(&memory.idle_barriers, 1, 1, 1);
    cutlass::arch::fence_barrier_init();
    __syncthreads();
  }

  __device__ Channels(Memory& memory, int teams, int team)
      : memory_(memory),
        team_(team),
        first_stage_(team * (Config::kStages / Config::kConsumers)),
        last_stage_(teams == 1 ? Config::kStages - 1
                               : first_stage_ + Config::kStages / Config::kConsumers - 1),
        stage_(first_stage_),
        slot_steps_(cute::cast_smem_ptr_to_uint(slot(0)) >> 4) {}

  __device__ Memory& memory() const { return memory_; }

  __device__ Message& message() const { return memory_.messages[team_][messages_ % Config::kMessages]; }
  __device__ Attachment& attachment(int consumer) const {
    return memory_.attachments[consumer][messages_ % Config::kMessages];
  }
  __device__ BarrierPair& message_barriers() const {
    return memory_.message_barriers[team_][messages_ % Config::kMessages];
  }
  __device__ uint32_t message_phase() const { return messages_ / Config::kMessages & 1U; }
  __device__ void next_message() { ++messages_; }

  __device__ char* slot(int side) const { return memory_.slots[stage_][side]; }
  /// Its address as descriptors count it.
  __device__ uint32_t slot_steps(int side) const { return slot_steps_ + side * (Config::kSlotBytes >> 4); }
  __device__ BarrierPair& stage_barriers() const { return memory_.slot_barriers[stage_]; }
  __device__ uint32_t stage_phase() const { return phase_; }
  __device__ void wait_for_stage() const { Barrier::wait(&stage_barriers().full, phase_); }
  /// Does not wait.
  __device__ bool has_stage() const { return Barrier::test_wait(&stage_barriers().full, phase_, 1); }

  __device__ void next_stage() {
    const int stages = stage_ == last_stage_ ? first_stage_ - last_stage_ : 1;
    phase_ ^= uint32_t{stage_ == last_stage_};
    stage_ += stages;
    slot_steps_ += stages * (2 * Config::kSlotBytes >> 4);
  }

  /// For a consumer.
  __device__ __forceinline__ HeldStep no_step() const {
    return {&stage_barriers(), &message_barriers(), false};
  }
  __device__ __forceinline__ HeldStep leave_step() {
    const HeldStep held{&stage_barriers(), &message_barriers(), true};
    next_stage();
    next_message();
    return held;
  }

  __device__ char* own_slot(int consumer, int side) const {
    return memory_.slots[Config::kStages + consumer][side];
  }
  __device__ BarrierPair& own_barriers(int consumer) const {
    return memory_.slot_barriers[Config::kStages + consumer];
  }

 private:
  Memory& memory_;
  int team_;
  int first_stage_;
  int last_stage_;
  int stage_;
  /// Kept up, since working it out would delay each step's first product.
  uint32_t slot_steps_;
  uint32_t phase_ = 0;
  uint32_t messages_ = 0;
};

/// Never a branch.
__device__ __forceinline__ void request_repair_if(bool condition, const AttentionParams& params) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], 1; }" ::"r"(int{condition}),
               "l"(params.repair_flags + blockIdx.x));
}

}  // namespace brickwork::cuda::sm90
