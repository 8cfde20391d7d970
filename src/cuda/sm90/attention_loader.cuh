// The loader warp of a team: starts the copies that the messages call for, as stages come free.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/attention_channels.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
class Loader {
  /// The forward pass adds up a step's values while it finds the scores of the next, so those share a stage.
  static constexpr bool kValuesLag = Config::kPass == Pass::kForward;

 public:
  __device__ Loader(const AttentionParams& params, const TileSchedule& schedule,
                    AttentionMemory<Config>& memory, int team)
      : params_(params), schedule_(schedule), channels_(memory, schedule.teams, team), team_(team) {}

  __device__ void run() {
    if (lane_id() < Config::kOwnTensors) cute::prefetch_tma_descriptor(&params_.own[lane_id()].map);
    if (lane_id() < 2) cute::prefetch_tma_descriptor(&params_.steps[lane_id()].map);
    __syncwarp();
    Step previous{Message::kStop};
    for (;;) {
      Barrier::wait(&channels_.message_barriers().full, channels_.message_phase());
      const Message& message = channels_.message();
      const Step step{uniform(message.flags),
                      uniform(message.tile.batch),
                      uniform(message.streamed_head),
                      message.streamed_end,
                      {uniform(message.tokens[0]), uniform(message.tokens[1]), uniform(message.tokens[2]),
                       uniform(message.tokens[3])}};
      if constexpr (!Config::kByKeys) {
        if (step.has(Message::kFirst)) load_own_queries(message.tile);
      }
      load_stage(step, kValuesLag ? previous : step);
      if (step.has(Message::kStop)) return;
      if (step.has(Message::kFirst) && Config::kPassingTensors < Config::kOwnTensors)
        load_own_pairs(message.tile);
      Barrier::arrive(&channels_.message_barriers().empty);
      channels_.next_message();
      previous = step;
    }
  }

 private:
  struct Step {
    uint32_t flags;
    int32_t batch;
    int32_t head;
    int32_t end;
    int32_t tokens[kStepCells];

    __device__ bool has(Message::Flag flag) const { return (flags & flag) != 0; }
    __device__ int slots() const { return has(Message::kStop) ? 0 : 1; }
  };

  /// For one lane.
  __device__ __forceinline__ static void start_copy(const TokenMap& from, int32_t batch, int32_t head,
                                                    int32_t token, char* to, uint64_t& barrier,
                                                    uint64_t hint = kUsualHint) {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(
          &from.map, &barrier, hint, to + panel * kPanelBytes, from.panel_columns[panel],
          token * from.token_rows + panel * from.panel_rows, head & from.head_mask, batch & from.batch_mask);
    }
  }

  __device__ __forceinline__ void load_own(const Tile& tile, int member, int tensor, char* to,
                                           uint64_t& barrier) const {
    const TileGrid& grid = schedule_.parts.grid;
    const int later_heads = Config::kByKeys ? 0 : member * grid.tile_heads / 2;
    const Tile own{uniform(tile.batch), uniform(tile.head) + later_heads,
                   uniform(tile.first_token) + (later_heads == 0 ? member * kUnit : 0)};
    if (cute::elect_one_sync())
      start_copy(params_.own[tensor], own.batch, own.head, own.first_token, to, barrier);
  }

  __device__ __forceinline__ static void announce(uint64_t& barrier, int slots) {
    if (cute::elect_one_sync()) Barrier::arrive_and_expect_tx(&barrier, slots * Config::kSlotBytes);
  }

  __device__ __forceinline__ void load_own_queries(const Tile& tile) {
    const int slots = Config::passing_slots(schedule_.teams);
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) {
      BarrierPair& barriers = channels_.stage_barriers();
      if (slot % 2 == 0) {
        Barrier::wait(&barriers.empty, channels_.stage_phase() ^ 1U);
        announce(barriers.full, min(slots - slot, 2));
      }
      load_own(tile, slot / Config::kPassingTensors, slot % Config::kPassingTensors, channels_.slot(slot % 2),
               barriers.full);
      if (slot % 2 == 1 || slot + 1 == slots) channels_.next_stage();
    }
  }

  __device__ __forceinline__ void load_own_pairs(const Tile& tile) {
#pragma unroll 1
    for (int member = 0; member * kUnit < schedule_.parts.grid.tile_tokens; ++member) {
      BarrierPair& barriers = channels_.own_barriers(team_ + member);
      Barrier::wait(&barriers.empty, own_phase_ ^ 1U);
      announce(barriers.full, 2);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        load_own(tile, member, Config::kPassingTensors + side, channels_.own_slot(team_ + member, side),
                 barriers.full);
    }
    own_phase_ ^= 1U;
  }

  /// For one lane. Cells without a token lie outside the tensor, and arrive as zeros.
  __device__ __forceinline__ void load_streamed(const Step& step, int side, uint64_t& barrier) const {
    const auto copy = [&](const TokenMap& from, int cell) {
      start_copy(from, step.batch, step.head, step.tokens[cell],
                 channels_.slot(side) + cell * kCellTokens * kRowBytes, barrier, params_.streamed_hint);
    };
    if (step.has(Message::kStop)) return;
    if (step.has(Message::kOneBox)) {
      copy(params_.steps[side], 0);
      return;
    }
    copy(params_.blocks[side], 0);
    copy(params_.blocks[side], 2);
    if (params_.problem.kept.pattern.kept.block_size() > kCellTokens) return;
    copy(params_.blocks[side], 1);
    copy(params_.blocks[side], 3);
  }

  /// Padding may hold NaN, which a weight of 0 would not stop.
  __device__ __forceinline__ void clear_padding(const Step& step, int side) const {
    if (!step.has(Message::kHasPadding)) return;
#pragma unroll
    for (int cell = 0; cell < kStepCells; ++cell) {
      const int row = lane_id() % kCellTokens;
      if (step.tokens[cell] + row < step.end) continue;
#pragma unroll 1
      for (int panel = lane_id() / kCellTokens; panel < Config::kPanels; panel += kWarpSize / kCellTokens) {
        char* start = channels_.slot(side) + panel * kPanelBytes + (cell * kCellTokens + row) * kRowBytes;
#pragma unroll 1
        for (int vector = 0; vector < kRowBytes / kVectorBytes; ++vector) vector_at(start, row, vector) = {};
      }
    }
  }

  __device__ __forceinline__ void load_stage(const Step& keys_side, const Step& values_side) {
    BarrierPair& barriers = channels_.stage_barriers();
    const bool mends = keys_side.has(Message::kHasPadding) || values_side.has(Message::kHasPadding);
    BarrierPair& mending = channels_.memory().mending_barriers[team_];
    uint64_t& landed = mends ? mending.full : barriers.full;
    Barrier::wait(&barriers.empty, channels_.stage_phase() ^ 1U);
    if (cute::elect_one_sync()) {
      Barrier::arrive_and_expect_tx(&landed, (keys_side.slots() + values_side.slots()) * Config::kSlotBytes);
      load_streamed(keys_side, 0, landed);
      load_streamed(values_side, 1, landed);
    }
    if (mends) {
      Barrier::wait(&landed, mending_phase_);
      clear_padding(keys_side, 0);
      clear_padding(values_side, 1);
      cutlass::arch::fence_view_async_shared();
      Barrier::arrive(&mending.empty);
      Barrier::wait(&mending.empty, mending_phase_);
      mending_phase_ ^= 1U;
      arrive(barriers.full);
    }
    channels_.next_stage();
  }

  const AttentionParams& params_;
  const TileSchedule& schedule_;
  Channels<Config> channels_;
  int team_;
  uint32_t own_phase_ = 0;
  uint32_t mending_phase_ = 0;
};

}  // namespace brickwork::cuda::sm90
