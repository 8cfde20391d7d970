// The planner warp of a team: takes tiles, reads their layouts, and describes each step in a message.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/attention_row_terms.cuh"
#include "cuda/sm90/attention_tasks.cuh"
#include "cuda/sm90/attention_terms.cuh"

namespace brickwork::cuda::sm90 {

template <class Config>
class Planner {
  static constexpr bool kByKeys = Config::kByKeys;
  using Walker = StepWalker<kByKeys, kStepCells>;

 public:
  __device__ Planner(const AttentionParams& params, const TileSchedule& schedule,
                     AttentionMemory<Config>& memory, int team)
      : params_(params),
        schedule_(schedule),
        p_(params.problem),
        channels_(memory, schedule.teams, team),
        team_(team) {}

  __device__ void run() {
    TileTask task = schedule_.parts.even_part(team_ * gridDim.x + blockIdx.x);
    for (bool is_first = true;; is_first = false) {
      if (task.tile < schedule_.parts.grid.tiles) {
        const Tile tile = schedule_.parts.grid.at(task.tile);
        TileRange<kByKeys> range(p_, tile, schedule_.parts.grid.tile_tokens);
        if (narrow_to_task(p_, schedule_, tile, task, is_first, range)) plan(tile, range, task.slot);
      }
      wait_for_previous_kernel();
      if (!take_task(schedule_, task)) break;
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
    Barrier::arrive(&channels_.message_barriers().full);
    channels_.next_message();
  }

  __device__ __forceinline__ void plan(const Tile& tile, const TileRange<kByKeys>& part, int slot) {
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
        message.slot = slot;
        message.own_end = range.own_end;
        message.streamed_end = kByKeys ? range.live_queries : range.live_keys;
        message.streamed_head = kByKeys ? walker.head() : key_head;
      }
      if constexpr (Config::kHasExtras) {
        if (p_.dropout.active) write_dropout_keys(tile.batch * p_.heads + walker.head());
        if (p_.bias.present) locate_bias(tile, walker);
      }
      if ((flags & Message::kHasCuts) != 0) write_masks(walker);
      if constexpr (kByKeys)
        fetch_terms(tile.batch * p_.heads + walker.head(), of_step(walker, cell.token), flags);
      more = walker.next(on_page);
      const uint32_t next_flags = __shfl_sync(kAllLanes, step_flags, walker.first_lane());
      if (!more) flags |= Message::kLast;
      if (!more || (next_flags & Message::kHasCuts) != 0) flags |= Message::kNextIsSpecial;
      if (lane_id() == 0) message.flags = flags;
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
      if (box / Config::kPanels * kUnit < schedule_.parts.grid.tile_tokens) {
        const TokenMap& own = params_.own[lane_id() % 2];
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(
            &own.map, own.panel_columns[box % Config::kPanels],
            (tile.first_token + box / Config::kPanels * kUnit) * own.token_rows +
                box % Config::kPanels * own.panel_rows,
            tile.head & own.head_mask, tile.batch & own.batch_mask);
      }
      __syncwarp();
    } else if constexpr (Config::kPass == Pass::kQueryGradient) {
      const TileGrid& grid = schedule_.parts.grid;
#pragma unroll 2
      for (int row = lane_id(); row < grid.tile_tokens * grid.tile_heads; row += kWarpSize) {
        const int32_t query = tile.first_token + (row & (grid.tile_tokens - 1));
        const int32_t head = tile.head + (row >> lowest_bit(grid.tile_tokens));
        given_offsets(params_, tile.batch, head, query, query < range.own_end)
            .write(channels_.attachment(team_ + row / kUnit).terms[row % kUnit / kCellTokens],
                   row % kCellTokens);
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

  __device__ __forceinline__ void write_dropout_keys(int32_t matrix) const {
    const int cell = lane_id() % kGroupWarps;
    const int head = cell * schedule_.parts.grid.tile_heads / kGroupWarps;
    const uint64_t key = p_.dropout.matrix_key(matrix + head);
    if (lane_id() < kGroupWarps) channels_.message().dropout_keys[cell] = key;
  }

  /// A lane takes a pair of cells.
  __device__ __forceinline__ void locate_bias(const Tile& tile, const Walker& walker) const {
    const TileGrid& grid = schedule_.parts.grid;
    const int row = lane_id() / kStepCells * kCellTokens;
    const int own_row = row & (grid.tile_tokens - 1);
    const int32_t own = tile.first_token + own_row;
    const int32_t streamed = of_step(walker, walker.cell().token);
    const bool is_present = (of_step(walker, walker.cell().present) >> (own_row / kCellTokens) & 1U) != 0;
    if (row >= grid.rows()) return;
    const int32_t query = kByKeys ? streamed : own;
    const int32_t head = walker.head() + (row >> lowest_bit(grid.tile_tokens));
    const uint32_t corner = is_present ? find_bias(params_, tile.batch, head, query, kByKeys ? own : streamed)
                                       : ScoreMatrix::kNowhere;
    channels_.attachment(team_ + row / kUnit).bias_corners[lane_id() % (kGroupWarps * kStepCells)] = corner;
    if (corner != ScoreMatrix::kNowhere) prefetch_bias(params_, corner, min(p_.queries - query, kCellTokens));
  }

  /// A lane takes a pair of cells, or half of one if the team has a single consumer.
  __device__ __forceinline__ void write_masks(const Walker& walker) const {
    const int own_cell =
        lane_id() / kStepCells % (schedule_.teams == 1 ? Config::kConsumers * kGroupWarps : kGroupWarps);
    const int32_t streamed = of_step(walker, walker.cell().token);
    if ((of_step(walker, walker.cell().cut) >> own_cell & 1U) == 0) return;
    const int32_t own = walker.range().own_begin + own_cell * kCellTokens;
    const CellMask mask(p_, walker.range(), walker.source(), kByKeys ? streamed : own,
                        kByKeys ? own : streamed);
    uint16_t* rows = channels_.attachment(team_ + own_cell / kGroupWarps)
                         .kept_keys[lane_id() % (kGroupWarps * kStepCells)];
    using Rows = Vector<uint16_t>;
#pragma unroll 1
    for (int first = schedule_.teams == 1 ? 0 : lane_id() / 16 * Rows::kSize; first < kCellTokens;
         first += schedule_.teams * Rows::kSize) {
      Rows bits;
#pragma unroll
      for (int i = 0; i < Rows::kSize; ++i) bits.at[i] = static_cast<uint16_t>(mask(first + i));
      reinterpret_cast<uint4&>(rows[first]) = bits_as<uint4>(bits);
    }
  }

  /// The message is complete only when these have arrived. A team keeps them with its first consumer.
  __device__ __forceinline__ void fetch_terms(int32_t matrix, int32_t token, uint32_t flags) const {
    const CellTerms* from = params_.terms + int64_t{matrix} * params_.query_cells +
                            (token < p_.queries ? token / kCellTokens : 0);
    const int cells =
        (flags & Message::kOneBox) != 0 && __all_sync(kAllLanes, token < p_.queries) ? kStepCells : 1;
    if (lane_id() * cells < kStepCells) {
      uint64_t* barrier = &channels_.message_barriers().full;
      Barrier::expect_transaction(barrier, cells * sizeof(CellTerms));
      cute::SM90_BULK_COPY_G2S::copy(from, barrier, &channels_.attachment(team_).terms[lane_id()],
                                     cells * sizeof(CellTerms));
    }
    __syncwarp();
  }

  const AttentionParams& params_;
  const TileSchedule& schedule_;
  const AttentionProblem& p_;
  Channels<Config> channels_;
  int team_;
};

}  // namespace brickwork::cuda::sm90
