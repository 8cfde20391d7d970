// What the consumer warpgroups of all attention passes do alike. They know nothing of layouts.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/attention_walk.cuh"
#include "cuda/sm90/attention_softmax.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace brickwork::cuda::sm90 {

/// A tile, narrowed to one warp's cell.
struct OwnCell {
  Tile tile;
  int32_t slot;
  int32_t live_end;

  /// For a cell that has kept nothing, whatever its tokens hold.
  __device__ OwnCell unless_unused(uint32_t present_bits) const {
    return {tile, slot, (present_bits & PresentCells::kAll) == 0 ? 0 : live_end};
  }
};

struct StepFlags {
  uint32_t bits;

  __device__ bool has(uint32_t flags) const { return (bits & flags) != 0; }
};

/// The scores of a step that dropout keeps. Each four have a bit in each byte, from the sign down.
struct Survivors {
  uint32_t bits = 0;

  __device__ static constexpr uint32_t bit_of(int score) { return 0x80U << (score % 4 * 8) >> (score / 4); }
  __device__ bool has(int score) const { return (bits & bit_of(score)) != 0; }

  __device__ __forceinline__ void add_if(bool condition, int score) {
    asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p add.u32 %0, %0, %2; }"
        : "+r"(bits)
        : "r"(int{condition}), "r"(bit_of(score)));
  }

  /// For a pair of rounded weights: spreads two signs over a half each.
  __device__ __forceinline__ uint32_t mask_of(int pair) const {
    uint32_t mask;
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(mask)
        : "r"(bits << (pair / 2)), "r"(pair % 2 == 0 ? 0x9988 : 0xbbaa));
    return mask;
  }
};

template <class Config>
class AttentionConsumer {
 public:
  using T = typename Config::T;
  static constexpr int kSlices = Config::kDim / kSlice;
  static constexpr int kScores = kStepCells * kSquareSums;
  static constexpr int kSums = Config::kColumns / kSlice * kSquareSums;
  /// kUnit own tokens by a step, and by the head dimension; each as sums and as a left factor.
  using Scores = float[kScores];
  using Weights = uint32_t[kStepCells * 4];
  using Sums = float[kSums];
  using OwnTokens = uint32_t[kSlices * 4];

  __device__ AttentionConsumer(const AttentionParams& params, int course, AttentionMemory<Config>& memory,
                               int warp)
      : params(params),
        course(course),
        channels(memory, schedule().teams, schedule().teams == 1 ? 0 : warp / kGroupWarps),
        group(warp / kGroupWarps),
        owner(Config::kIsHalved ? 0 : group),
        member(schedule().teams == 1 ? owner : 0),
        cell(warp % kGroupWarps),
        own_bit_(
            uniform((member * kGroupWarps + cell) & (schedule().parts.grid.tile_tokens / kCellTokens - 1))) {}

  __device__ const TileSchedule& schedule() const { return params.schedules[course]; }

  /// This warp's first among the rows of a tile.
  __device__ int first_row() const { return (member * kGroupWarps + cell) * kCellTokens; }

  __device__ int first_column() const { return Config::kIsHalved ? group * Config::kColumns : 0; }

  __device__ char* transit() const { return channels.memory().transit[group * kGroupWarps + cell]; }

  /// These read the current message.
  __device__ StepFlags flags() const { return {uniform(channels.message().flags)}; }
  __device__ PresentCells present() const { return {channels.message().present >> own_bit_}; }

  __device__ OwnCell own_cell() const {
    const Message& message = channels.message();
    OwnCell own{message.tile, message.slot, message.own_end};
    own.tile.first_token += own_bit_ * kCellTokens;
    if (schedule().parts.grid.tile_heads > 1)
      own.tile.head += first_row() >> lowest_bit(schedule().parts.grid.tile_tokens);
    return own;
  }

  /// Whether the step after this one starts while this one's last products run.
  __device__ static bool overlaps_next(StepFlags step) {
    return !Config::kHasExtras && !step.has(Message::kNextIsSpecial);
  }

  /// Passes the stages of the team's own queries, and waits for the one after them.
  template <class... Tokens>
  __device__ __forceinline__ void load_own_queries(Tokens&... tensors) {
    Channels<Config> reader = channels;
    int slot = member * Config::kPassingTensors;
    if (slot >= 2) reader.next_stage();
    uint32_t loaded = 0;
    const auto load = [&](OwnTokens& tokens) {
      reader.wait_for_stage();
      loaded ^= load_tokens(tokens, reader.slot(slot % 2));
      if (++slot % 2 == 0) reader.next_stage();
    };
    (load(tensors), ...);
    // A barrier does not wait for queued loads, so the lane that arrives twice is picked by what they return.
    const bool is_picked = lane_id() == __popc(__ballot_sync(kAllLanes, loaded == 0)) % kWarpSize;
#pragma unroll 1
    for (int stage = (Config::passing_slots(schedule().teams) + 1) / 2; stage > 0; --stage) {
      arrive_if(true, channels.stage_barriers().empty, is_picked ? 2 : 1);
      channels.next_stage();
      channels.wait_for_stage();
    }
  }

  /// Starts scores = own slot^T, or += if it `adds`. `own` is in registers, or is the address of a slot in
  /// steps of 16 bytes.
  template <class Own>
  __device__ __forceinline__ void start_scores(Scores& scores, Own& own, int side, bool adds) const {
    const uint64_t streamed = descriptor_of(channels.slot_steps(side));
    if (side == 0) pin(scores);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int steps = (slice / 4 * kPanelBytes + slice % 4 * kSlice * kElementBytes) >> 4;
      if constexpr (std::is_array_v<Own>) {
        wgmma<T, kUnit, Major::K>(scores, own + 4 * slice, moved(streamed, steps), adds || slice > 0);
      } else {
        wgmma<T, kUnit, Major::K, Major::K>(scores, moved(descriptor_of(own), steps), moved(streamed, steps),
                                            adds || slice > 0);
      }
    }
    cute::warpgroup_commit_batch();
  }

  /// The same with one of the owner's pair of slots.
  __device__ __forceinline__ void start_scores_from_pair(Scores& scores, int own_side, int side,
                                                         bool adds) const {
    const uint32_t own = cute::cast_smem_ptr_to_uint(channels.own_slot(owner, own_side)) >> 4;
    start_scores(scores, own, side, adds);
  }

  /// Starts sums = weights slot, or += if it `adds`.
  __device__ __forceinline__ void start_sums(Sums& sums, Weights& weights, uint32_t slot_steps,
                                             bool adds) const {
    const uint64_t streamed = descriptor_of(slot_steps + first_column() * (kPanelBytes / kUnit >> 4));
    pin(sums);
    pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kStepCells; ++slice) {
      wgmma<T, Config::kColumns, Major::MN>(
          sums, weights + 4 * slice, moved(streamed, slice * kSlice * kRowBytes >> 4), adds || slice > 0);
    }
    cute::warpgroup_commit_batch();
  }

  /// Sets the pairs that cut cells drop to -inf. That comes before the product, which then adds to the
  /// scores, as ptxas would copy them all to change some after it. Returns a bit for each of the others.
  __device__ __forceinline__ uint32_t drop_cuts(Scores& scores) const {
    uint32_t kept = 0;
    const PresentCells cut{channels.message().cut >> own_bit_};
#pragma unroll
    for (int streamed = 0; streamed < kStepCells; ++streamed) {
      const uint16_t* kept_keys =
          channels.attachment(Config::kByKeys ? owner : owner - member + own_bit_ / kGroupWarps)
              .kept_keys[own_bit_ % kGroupWarps * kStepCells + streamed];
      const uint32_t whole = cut.has(streamed) ? 0 : ~0U;
      kept |= drop_scores<Config::kByKeys>(scores + streamed * kSquareSums,
                                           [&](int query) { return kept_keys[query] | whole; })
              << (streamed * kSquareSums);
    }
    return kept;
  }

  __device__ bool drops_out() const { return Config::kHasExtras && params.problem.dropout.active; }
  __device__ bool adds_terms() const { return Config::kHasExtras && has_terms(params.problem); }

  /// For the current step.
  __device__ __forceinline__ Survivors survivors() const {
    if (!drops_out()) return {~0U};
    const Message& message = channels.message();
    const uint64_t key = message.dropout_keys[cell];
    const auto key_of = [&](bool of_key, int32_t token) {
      return of_key ? Dropout::key_key(key, token) : Dropout::query_key(key, token);
    };
    // A lane works out the keys of its two rows, and of two columns, which it shares with the other groups.
    const int32_t row = message.tile.first_token + own_bit_ * kCellTokens;
    const int32_t column = message.tokens[lane_group() / 2] + lane_group() % 2 * 8 + col_at(0);
    const uint32_t rows[] = {key_of(Config::kByKeys, row + row_at(0)),
                             key_of(Config::kByKeys, row + row_at(1))};
    const uint32_t columns[] = {key_of(!Config::kByKeys, column), key_of(!Config::kByKeys, column + 1)};
    Survivors survivors;
#pragma unroll
    for (int first = 0; first < kScores; first += 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t shared = __shfl_sync(kAllLanes, columns[i], first + lane_member());
        survivors.add_if(params.problem.dropout.keeps(rows[0], shared), first + i);
        survivors.add_if(params.problem.dropout.keeps(rows[1], shared), first + i + 2);
      }
    }
    return survivors;
  }

  /// Makes what follows wait for `weights`, by an arrival that never happens, as no weight is negative.
  /// Otherwise ptxas moves the next wait for the tensor cores ahead of the exponentials that should overlap
  /// them.
  template <int kCount>
  __device__ __forceinline__ void complete(const float (&weights)[kCount]) const {
    int32_t signs = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) signs |= __float_as_int(weights[i]);
    arrive_if(signs < 0, channels.memory().idle_barriers.empty);
  }

  __device__ __forceinline__ static void round(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kStepCells; ++i) round_square<T>(scores + i * kSquareSums, weights + 4 * i);
  }

  /// Writes each row times its factor, and zeros past the length.
  __device__ __forceinline__ void store(int result, const OwnCell& own, const Sums& sums,
                                        const float (&factors)[2]) const {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const int32_t first = own.tile.first_token;
    const int lane = unhoisted_lane();
    const int32_t rows_left =
        (Config::kByKeys ? params.problem.keys : params.problem.queries) - first - lane / 8;
    const int32_t live_rows_left = own.live_end - first - lane / 8;
    const bool is_part = own.slot != TileTask::kWhole;
    const HeadTensor& to = params.results[is_part ? 1 + course : 0][result];
    const int32_t width = result_width(params.problem, Config::kPass, result) - first_column();
    T* rows = to.at<T>(is_part ? own.slot : own.tile.batch, own.tile.head,
                       (is_part ? first_row() : first) + lane / 8, first_column() + lane % 8 * 8);
    const int64_t pitch = to.row_pitch();
    // Stays 0 while the row is finite.
    Pair poison[4] = {};
#pragma unroll
    for (int panel = 0; panel < Config::kColumns / kUnit; ++panel) {
      __syncwarp();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        float square[kSquareSums];
#pragma unroll
        for (int i = 0; i < kSquareSums; ++i)
          square[i] = sums[(4 * panel + slice) * kSquareSums + i] * factors[row_slot(i)];
        uint32_t q[4];
        round_square<T>(square, q);
#pragma unroll
        for (int i = 0; i < 4; ++i) poison[i] = __hfma2(bits_as<Pair>(q[i]), bits_as<Pair>(0U), poison[i]);
        cute::SM90_U32x4_STSM_N::copy(
            q[0], q[1], q[2], q[3],
            vector_at(transit() + lane % kCellTokens * kRowBytes, lane, 2 * slice + lane / kCellTokens));
      }
      __syncwarp();
      const bool is_inside = panel * kUnit + lane % 8 * 8 < width;
      T* target = rows + to.column_offset(panel * kUnit);
#pragma unroll
      for (int step = 0; step < kCellTokens; step += 4, target += 4 * pitch) {
        const int row = step + lane / 8;
        const uint4 vector = reinterpret_cast<uint4&>(vector_at(transit() + row * kRowBytes, row, lane % 8));
        store_if(is_inside && step < rows_left, target, step < live_rows_left ? vector : uint4{});
      }
    }
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bits |= first + row_at(i % 2) < own.live_end ? bits_as<uint32_t>(poison[i]) : 0;
    request_repair_if(bits != 0, params);
    // Otherwise ptxas keeps the addresses of all later steps out of the uniform registers.
    __syncwarp();
  }

  /// From the first panel at `slot` on. Returns a value that depends on every load.
  template <int kCount>
  __device__ __forceinline__ uint32_t load_tokens(uint32_t (&tokens)[kCount], char* slot) const {
    const uint32_t lane = unhoisted_lane();
    char* row = slot + (cell * kCellTokens + lane % kCellTokens) * kRowBytes;
    uint32_t mixed = 0;
#pragma unroll
    for (int slice = 0; slice < kCount / 4; ++slice) {
      uint32_t* to = tokens + 4 * slice;
      cute::SM75_U32x4_LDSM_N::copy(
          vector_at(row + slice / 4 * kPanelBytes, lane, slice % 4 * 2 + lane / kCellTokens), to[0], to[1],
          to[2], to[3]);
      mixed ^= to[3];
    }
    return mixed;
  }

  __device__ __forceinline__ static uint64_t descriptor_of(uint32_t slot_steps) {
    return moved(descriptor_bits(kUnit, kPanelBytes), slot_steps);
  }

  const AttentionParams& params;
  const int course;
  Channels<Config> channels;
  /// The warpgroup's number in the thread block; that of its tokens there and in its team; and the warp's in
  /// the warpgroup.
  const int group;
  const int owner;
  const int member;
  const int cell;

 private:
  /// This warp's cell among those of its head. As a shuffle's result, it is not worked out again in each
  /// step.
  const int own_bit_;

  /// Never a branch.
  __device__ __forceinline__ static void store_if(bool condition, T* to, uint4 vector) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                     int{condition}),
                 "l"(to), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w));
  }

  /// Keeps the addresses of code that runs once per tile from taking up registers throughout.
  __device__ __forceinline__ static uint32_t unhoisted_lane() {
    uint32_t lane = lane_id();
    asm volatile("" : "+r"(lane));
    return lane % kWarpSize;
  }
};

}  // namespace brickwork::cuda::sm90
