// What the keys' pass does beside its own work if it is the only backward pass: it adds each step's share of
// the gradient of q to float32 sums in global memory.
//
// That product runs over the keys of both consumers, so they exchange the gradients of their scores, and each
// takes half of the columns. Each has a panel for even steps and one for odd ones. With wide heads there is
// room for only three; there the turn passes after the product, which lets the second consumer do with one.
#pragma once

#include "cuda/sm90/attention_consumer.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
class QuerySums {
  using Consumer = AttentionConsumer<Config>;
  static constexpr int kColumns = Config::kDim / Config::kConsumers;
  static constexpr int kWarpSums = kCellTokens * kColumns;
  static constexpr uint32_t kNowhere = ~0U;

 public:
  /// A step's queries by this consumer's columns.
  using Share = float[kColumns / 2];

  __device__ explicit QuerySums(Consumer& consumer)
      : consumer_(consumer), memory_(consumer.channels.memory()) {}

  __device__ __forceinline__ void write(const typename Consumer::Weights& gradients) {
    const uint32_t lane = lane_id();
    char* row = panel_of(consumer_.group) + (consumer_.cell * kCellTokens + lane % kCellTokens) * kRowBytes;
#pragma unroll
    for (int cell = 0; cell < kStepCells; ++cell) {
      const uint32_t* pairs = gradients + 4 * cell;
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    vector_at(row, lane, 2 * cell + lane / kCellTokens));
    }
  }

  /// Hands on what was written, and sends what was staged.
  __device__ __forceinline__ void publish() {
    cutlass::arch::fence_view_async_shared();
    Barrier::arrive(&memory_.exchange.barriers[steps_ % 2].full);
    send();
    locate();
  }

  /// Starts the product for the step that was published last.
  __device__ __forceinline__ void start(Share& share) {
    const auto descriptor = [](const char* start) {
      return Consumer::descriptor_of(cute::cast_smem_ptr_to_uint(start) >> 4);
    };
    const int column = consumer_.group * kColumns;
    const int offset = column / kUnit * kPanelBytes + column % kUnit * kElementBytes;
    Barrier::wait(&memory_.exchange.barriers[steps_ % 2].full, steps_ / 2 % 2);
    cute::warpgroup_arrive();
#pragma unroll
    for (int owner = 0; owner < Config::kConsumers; ++owner) {
      const uint64_t gradients = descriptor(panel_of(owner));
      const uint64_t keys = descriptor(consumer_.channels.own_slot(owner, 0) + offset);
#pragma unroll
      for (int slice = 0; slice < kUnit / kSlice; ++slice) {
        const int steps = slice * kSlice * kRowBytes >> 4;
        wgmma<typename Config::T, kColumns, Major::MN, Major::MN>(share, moved(gradients, steps),
                                                                  moved(keys, steps), owner + slice > 0);
      }
    }
    cute::warpgroup_commit_batch();
    ++steps_;
  }

  /// Puts a finished product into this warp's transit, in the order of its registers.
  __device__ __forceinline__ void stage(Share& share) const {
    auto* staged = reinterpret_cast<float4*>(consumer_.transit()) + lane_id();
    pin(share);
    wait_for_transit();
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i)
      staged[i * kWarpSize] = {share[4 * i], share[4 * i + 1], share[4 * i + 2], share[4 * i + 3]};
  }

  /// Sends what was staged, at the end of a run.
  __device__ __forceinline__ void flush() {
    cutlass::arch::fence_view_async_shared();
    send();
    cell_ = kNowhere;
  }

  /// Until the last share has left.
  __device__ __forceinline__ static void wait_for_transit() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  /// Notes where the share of the current step belongs.
  __device__ __forceinline__ void locate() {
    const AttentionParams& params = consumer_.params;
    const Message& message = consumer_.channels.message();
    const uint32_t matrix = message.tile.batch * params.problem.heads + message.streamed_head;
    const bool is_present = reinterpret_cast<const uint8_t*>(&message.present)[consumer_.cell] != 0;
    const uint32_t cell = matrix * params.query_cells + (message.tokens[consumer_.cell] >> 4);
    cell_ = is_present ? cell : kNowhere;
  }

  /// Never a branch.
  __device__ __forceinline__ void send() const {
    const uint32_t cell = uniform(cell_);
    const uint64_t piece = uint64_t{cell} * Config::kConsumers + consumer_.group;
    __syncwarp();
    asm volatile(
        "{ .reg .pred p, q; elect.sync _|q, 0xffffffff; setp.ne.and.b32 p, %0, 0, q;"
        " @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%1], [%2], %3;"
        " cp.async.bulk.commit_group; }" ::"r"(int{cell != kNowhere}),
        "l"(consumer_.params.query_sums + piece * kWarpSums),
        "r"(cute::cast_smem_ptr_to_uint(consumer_.transit())), "n"(kWarpSums * sizeof(float))
        : "memory");
  }

  __device__ char* panel_of(int consumer) const {
    return memory_.exchange.panels[lesser<uint32_t>(2 * consumer + steps_ % 2, Config::kExchangePanels - 1)];
  }

  const Consumer& consumer_;
  AttentionMemory<Config>& memory_;
  uint32_t steps_ = 0;
  /// Among the cells of all queries.
  uint32_t cell_ = kNowhere;
};

}  // namespace brickwork::cuda::sm90
