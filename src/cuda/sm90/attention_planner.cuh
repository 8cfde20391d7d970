// The planner warp of a team: takes tiles, reads their layouts, and describes each step in a message.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/attention_walk.cuh"
#include "cuda/sm90/attention_channels.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
class Planner {
  static constexpr bool kByKeys = Config::kByKeys;
  using Walker = StepWalker<kByKeys, kStepCells>;

 public:
  __device__ Planner(const AttentionParams& params, AttentionMemory<Config>& memory, int team)
      : params_(params), p_(params.problem), channels_(memory, params.schedule.teams, team), team_(team) {}

  __device__ void run() {
    // The first round goes by number, while another kernel orders the rest.
    const uint32_t workers = params_.schedule.workers();
    const uint32_t tiles = static_cast<uint32_t>(params_.schedule.grid.tiles);
    for (uint32_t number = team_ * gridDim.x + blockIdx.x; number < tiles;) {
      plan(params_.schedule.grid.at(number));
      wait_for_previous_kernel();
      number = workers +
               (tiles <= workers ? 0 : uniform(lane_id() == 0 ? atomicAdd(params_.schedule.counter, 1) : 0));
      if (number < tiles) number = __ldcg(params_.schedule.order + number);
    }
    start_message().flags = Message::kStop;
    send_message();
  }

 private:
  __device__ Message& start_message() const {
    Barrier::wait(&channels_.message_barriers().empty, channels_.message_phase() ^ 1U);
    return channels_.message();
  }

  __device__ void send_message() {
    arrive(channels_.message_barriers().full);
    channels_.next_message();
  }

  __device__ __forceinline__ void plan(const Tile& tile) {
    TileRange<kByKeys> part(p_, tile, params_.schedule.grid.tile_tokens);
    part.narrow(p_, tile, params_.schedule.grid.parts);
    Walker walker(p_, tile, part);
    const TileRange<kByKeys>& range = walker.range();
    const int32_t key_head = tile.head / p_.group();
    uint32_t step_flags = Message::kOneBox;
    const auto on_page = [&] { step_flags = flags_of(range, walker.cell()); };
    // A tile without pairs gets one step of absent cells, so that it writes its zeros like any other.
    walker.next(on_page);
    uint32_t flags = __shfl_sync(kAllLanes, step_flags, walker.first_lane()) | Message::kFirst;
    for (bool more = true; more;) {
      Message& message = start_message();
      if ((flags & Message::kFirst) != 0) start_tile(tile, range);
      const StreamedCell& cell = walker.cell();
      if (const uint32_t place = lane_id() - walker.first_lane(); place < kStepCells) {
        message.tokens[place] = cell.token;
        reinterpret_cast<uint8_t*>(&message.present)[place] = cell.present;
        reinterpret_cast<uint8_t*>(&message.cut)[place] = cell.cut;
        message.tile = tile;
        message.own_end = range.own_end;
        message.streamed_end = kByKeys ? range.live_queries : range.live_keys;
        message.streamed_head = kByKeys ? walker.head() : key_head;
      }
      if ((flags & Message::kHasCuts) != 0) write_masks(walker);
      if constexpr (kByKeys) fetch_terms(tile.batch * p_.heads + walker.head(), of_step(walker, cell.token));
      more = walker.next(on_page);
      const uint32_t next_flags = __shfl_sync(kAllLanes, step_flags, walker.first_lane());
      if (!more) flags |= Message::kLast;
      if (!more || (next_flags & Message::kHasCuts) != 0 || p_.dropout.active)
        flags |= Message::kNextIsSpecial;
      if (lane_id() == 0) message.flags = flags | (p_.dropout.active ? Message::kDropsOut : 0);
      flags = next_flags;
      send_message();
    }
  }

  /// What the lane of the step's cell `lane % kStepCells` holds.
  template <class T>
  __device__ static T of_step(const Walker& walker, T value) {
    return __shfl_sync(kAllLanes, value, walker.first_lane() + lane_id() % kStepCells);
  }

  __device__ __forceinline__ void start_tile(const Tile& tile, const TileRange<kByKeys>& range) const {
    if constexpr (kByKeys) {
      // They can only be loaded at the last moment, so they should be near by then.
      const int box = lane_id() / 2;
      if (box / Config::kPanels * kUnit < params_.schedule.grid.tile_tokens) {
        const TokenMap& own = params_.own[lane_id() % 2];
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(
            &own.map, box % Config::kPanels * own.panel_columns,
            (tile.first_token + box / Config::kPanels * kUnit) * own.token_rows +
                box % Config::kPanels * own.panel_rows,
            tile.head & own.head_mask, tile.batch & own.batch_mask);
      }
      __syncwarp();
    } else if constexpr (Config::kPass == Pass::kQueryGradient) {
      const TileGrid& grid = params_.schedule.grid;
#pragma unroll 2
      for (int row = lane_id(); row < grid.tile_tokens * grid.tile_heads; row += kWarpSize) {
        const int32_t query = tile.first_token + (row & (grid.tile_tokens - 1));
        const int64_t place =
            (int64_t{tile.batch} * p_.heads + tile.head + (row >> lowest_bit(grid.tile_tokens))) *
                p_.queries +
            query;
        CellTerms& terms = channels_.attachment(team_ + row / kUnit).terms[row % kUnit / kCellTokens];
        float score_offset = -INFINITY;
        float gradient_offset = 0;
        if (query < range.own_end) {
          const auto statistics = static_cast<const RowStatistics<float>*>(p_.statistics)[place];
          if (p_.grad_lse != nullptr) gradient_offset = p_.grad_lse[place];
          if (statistics.log_sum != -INFINITY) {
            const float log_sum = (statistics.shift + statistics.log_sum) * kLog2E;
            if (!(fabsf(log_sum) <= kLargestExponent)) request_repair(params_);
            score_offset = __fdividef(-log_sum, params_.scale);
          }
        }
        terms.score_offsets[row % kCellTokens] = score_offset;
        terms.gradient_offsets[row % kCellTokens] = gradient_offset;
      }
    }
  }

  /// For the step that this lane's cell belongs to.
  __device__ __forceinline__ uint32_t flags_of(const TileRange<kByKeys>& range,
                                               const StreamedCell& cell) const {
    const auto any = [](bool condition) {
      return (__ballot_sync(kAllLanes, condition) >> (lane_id() & -kStepCells) & low_bits(kStepCells)) != 0;
    };
    const int32_t live = kByKeys ? range.live_queries : range.live_keys;
    const int32_t in_line =
        __shfl_sync(kAllLanes, cell.token, 0, kStepCells) + lane_id() % kStepCells * kCellTokens;
    uint32_t flags = any(cell.token != in_line) ? 0 : Message::kOneBox;
    if (any(cell.cut != 0)) flags |= Message::kHasCuts;
    if (any(cell.token != StreamedCell::kNoToken && cell.token + kCellTokens > live) &&
        live < (kByKeys ? p_.queries : p_.keys)) {
      flags |= Message::kHasPadding;
    }
    return flags;
  }

  /// A lane takes a pair of cells, or half of one if the team has a single consumer.
  __device__ __forceinline__ void write_masks(const Walker& walker) const {
    const int own_cell = lane_id() / kStepCells %
                         (params_.schedule.teams == 1 ? Config::kConsumers * kGroupWarps : kGroupWarps);
    const int32_t streamed = of_step(walker, walker.cell().token);
    if ((of_step(walker, walker.cell().cut) >> own_cell & 1U) == 0) return;
    const int32_t own = walker.range().own_begin + own_cell * kCellTokens;
    const CellMask mask(p_, walker.range(), walker.source(), kByKeys ? streamed : own,
                        kByKeys ? own : streamed);
    uint16_t* rows = channels_.attachment(team_ + own_cell / kGroupWarps)
                         .kept_keys[lane_id() % (kGroupWarps * kStepCells)];
    using Rows = Vector<uint16_t>;
#pragma unroll 1
    for (int first = params_.schedule.teams == 1 ? 0 : lane_id() / 16 * Rows::kSize; first < kCellTokens;
         first += params_.schedule.teams * Rows::kSize) {
      Rows bits;
#pragma unroll
      for (int i = 0; i < Rows::kSize; ++i) bits.at[i] = static_cast<uint16_t>(mask(first + i));
      reinterpret_cast<uint4&>(rows[first]) = bits_as<uint4>(bits);
    }
  }

  /// The message is complete only when these have arrived. A team keeps them with its first consumer.
  __device__ __forceinline__ void fetch_terms(int32_t matrix, int32_t token) const {
    const CellTerms* cell = params_.terms + int64_t{matrix} * params_.query_cells +
                            (token < p_.queries ? token / kCellTokens : 0);
    const uint4* from = reinterpret_cast<const uint4*>(cell) + lane_id() / kStepCells;
    uint4* to = reinterpret_cast<uint4*>(&channels_.attachment(team_).terms[lane_id() % kStepCells]) +
                lane_id() / kStepCells;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from)
                 : "memory");
    cutlass::arch::cpasync_barrier_arrive(&channels_.message_barriers().full);
  }

  const AttentionParams& params_;
  const AttentionProblem& p_;
  Channels<Config> channels_;
  int team_;
};

}  // namespace brickwork::cuda::sm90
