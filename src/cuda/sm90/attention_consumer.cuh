// What the consumer warpgroups of all attention passes do alike. They know nothing of layouts.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/attention_extras.cuh"
#include "cuda/sm90/attention_channels.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace brickwork::cuda::sm90 {

/// A tile, narrowed to one warp's cell.
struct OwnCell {
  Tile tile;
  int32_t live_end;

  /// Where its results go.
  __device__ Tile result(const AttentionProblem& p) const {
    return {tile.part * p.batches + tile.batch, tile.head, tile.first_token};
  }

  /// For a cell that has kept nothing, whatever its tokens hold.
  __device__ OwnCell unless_unused(uint32_t present_bits) const {
    return {tile, (present_bits & 0x01010101U) == 0 ? 0 : live_end};
  }
};

struct StepFlags {
  uint32_t bits;

  __device__ bool has(uint32_t flags) const { return (bits & flags) != 0; }
};

/// The cells of a step that a warp keeps. Dropping the others takes no branch and next to no time.
struct PresentCells {
  uint32_t bits;

  __device__ bool has(int cell) const { return (bits >> (8 * cell) & 1U) != 0; }
  /// What to add to the exponent of a score.
  __device__ float or_dropped(int score, float offset) const {
    return has(score / kSquareSums) ? offset : -INFINITY;
  }
};

template <class Config>
class AttentionConsumer {
 public:
  using T = typename Config::T;
  static constexpr int kSlices = Config::kDim / kSlice;
  static constexpr int kScores = kStepCells * kSquareSums;
  /// kUnit own tokens by a step, and by the head dimension; each as sums and as a left factor.
  using Scores = float[kScores];
  using Weights = uint32_t[kStepCells * 4];
  using Sums = float[kSlices * kSquareSums];
  using OwnTokens = uint32_t[kSlices * 4];

  __device__ AttentionConsumer(const AttentionParams& params, AttentionMemory<Config>& memory, int warp)
      : params(params),
        channels(memory, params.schedule.teams, params.schedule.teams == 1 ? 0 : warp / kGroupWarps),
        group(warp / kGroupWarps),
        member(params.schedule.teams == 1 ? group : 0),
        cell(warp % kGroupWarps) {}

  /// These read the current message.
  __device__ StepFlags flags() const { return {uniform(channels.message().flags)}; }
  __device__ PresentCells present() const { return {channels.message().present >> own_bit()}; }

  __device__ OwnCell own_cell() const {
    const Message& message = channels.message();
    OwnCell own{message.tile, message.own_end};
    own.tile.first_token += own_bit() * kCellTokens;
    if (params.schedule.grid.tile_heads > 1)
      own.tile.head += cell * params.schedule.grid.tile_heads / kGroupWarps;
    return own;
  }

  /// Passes the stages of the team's own queries, and waits for the one after them.
  template <class... Tokens>
  __device__ __forceinline__ void load_own_queries(Tokens&... tensors) {
    Channels<Config> reader = channels;
    int slot = member * Config::kOwnTensors;
    if (slot >= 2) reader.next_stage();
    uint32_t loaded = 0;
    const auto load = [&](OwnTokens& tokens) {
      reader.wait_for_stage();
      loaded ^= load_tokens(tokens, reader.slot(slot % 2));
      if (++slot % 2 == 0) reader.next_stage();
    };
    (load(tensors), ...);
    // A barrier does not wait for queued loads, so the lane that arrives is picked by what they return.
    const bool arrives = lane_id() == __popc(__ballot_sync(kAllLanes, loaded == 0)) % kWarpSize;
#pragma unroll 1
    for (int stage = Config::own_stages(params.schedule.teams); stage > 0; --stage) {
      arrive_if(arrives, channels.stage_barriers().empty);
      channels.next_stage();
      channels.wait_for_stage();
    }
  }

  /// Starts scores = own slot^T, or += if it `adds`. `own` is in registers, or is the address of a slot.
  template <class Own>
  __device__ __forceinline__ void start_scores(Scores& scores, Own& own, int side, bool adds) const {
    const uint64_t streamed = descriptor_of(channels.slot(side));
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

  /// Starts sums = weights slot, or += if it `adds`.
  __device__ __forceinline__ void start_sums(Sums& sums, Weights& weights, int side, bool adds) const {
    const uint64_t streamed = descriptor_of(channels.slot(side));
    pin(sums);
    pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kStepCells; ++slice) {
      wgmma<T, Config::kDim, Major::MN>(sums, weights + 4 * slice,
                                        moved(streamed, slice * kSlice * kRowBytes >> 4), adds || slice > 0);
    }
    cute::warpgroup_commit_batch();
  }

  /// Sets the pairs that cut cells drop to -inf. That comes before the product, which then adds to the
  /// scores, as ptxas would copy them all to change some after it.
  __device__ __forceinline__ void drop_cuts(Scores& scores) const {
    const PresentCells cut{channels.message().cut >> own_bit()};
#pragma unroll
    for (int streamed = 0; streamed < kStepCells; ++streamed) {
      const uint16_t* kept_keys =
          channels.attachment(group).kept_keys[own_bit() % kGroupWarps * kStepCells + streamed];
      const uint32_t whole = cut.has(streamed) ? 0 : ~0U;
      drop_scores<Config::kByKeys>(scores + streamed * kSquareSums,
                                   [&](int query) { return kept_keys[query] | whole; });
    }
  }

  /// Bit i is set if dropout keeps score i of the current step.
  __device__ __forceinline__ uint32_t survivors() const {
    const AttentionProblem& p = params.problem;
    const Message& message = channels.message();
    const Tile own = own_cell().tile;
    const int32_t matrix = own.batch * p.heads + (Config::kByKeys ? message.streamed_head : own.head);
    const uint64_t key = p.dropout.matrix_key(matrix);
    uint32_t bits = 0;
#pragma unroll
    for (int streamed = 0; streamed < kStepCells; ++streamed) {
      const int32_t token = message.tokens[streamed];
      const CellExtras<T, Config::kByKeys> extras(p, matrix, Config::kByKeys ? token : own.first_token,
                                                  Config::kByKeys ? own.first_token : token);
      bits |= extras.survivors(key) << (streamed * kSquareSums);
    }
    return bits;
  }

  /// Makes what follows wait for `weights`, by an arrival that never happens, as no weight is negative.
  /// Otherwise ptxas moves the next wait for the tensor cores ahead of the exponentials that should overlap
  /// them.
  template <int kCount>
  __device__ __forceinline__ void complete(const float (&weights)[kCount]) const {
    int32_t signs = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) signs |= __float_as_int(weights[i]);
    arrive_if(signs < 0, channels.memory().mending_barriers[0].empty);
  }

  __device__ __forceinline__ static void round(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kStepCells; ++i) round_square<T>(scores + i * kSquareSums, weights + 4 * i);
  }

  /// Writes each row times its factor, and zeros past the length.
  __device__ __forceinline__ void store(const HeadTensor& to, int32_t width, const OwnCell& own,
                                        const Sums& sums, const float (&factors)[2]) const {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const int32_t first = own.tile.first_token;
    const int lane = unhoisted_lane();
    const int32_t rows_left =
        (Config::kByKeys ? params.problem.keys : params.problem.queries) - first - lane / 8;
    const int32_t live_rows_left = own.live_end - first - lane / 8;
    char* transit = channels.memory().transit[group * kGroupWarps + cell];
    T* rows = to.at<T>(own.result(params.problem).batch, own.tile.head, first + lane / 8, lane % 8 * 8);
    const int64_t pitch = to.row_pitch();
    // Stays 0 while the row is finite.
    Pair poison[4] = {};
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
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
            vector_at(transit + lane % kCellTokens * kRowBytes, lane, 2 * slice + lane / kCellTokens));
      }
      __syncwarp();
      const bool is_inside = panel * kUnit + lane % 8 * 8 < width;
      T* target = rows + to.column_offset(panel * kUnit);
#pragma unroll
      for (int step = 0; step < kCellTokens; step += 4, target += 4 * pitch) {
        const int row = step + lane / 8;
        const uint4 vector = reinterpret_cast<uint4&>(vector_at(transit + row * kRowBytes, row, lane % 8));
        store_if(is_inside && step < rows_left, target, step < live_rows_left ? vector : uint4{});
      }
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const uint32_t bits = bits_as<uint32_t>(poison[slot]) | bits_as<uint32_t>(poison[slot + 2]);
      if (bits != 0 && first + row_at(slot) < own.live_end) request_repair(params);
    }
  }

  const AttentionParams& params;
  Channels<Config> channels;
  /// The warpgroup's number in the thread block and in its team, and the warp's in the warpgroup.
  const int group;
  const int member;
  const int cell;

 private:
  /// This warp's cell among those of its head.
  __device__ int own_bit() const {
    return (member * kGroupWarps + cell) & (params.schedule.grid.tile_tokens / kCellTokens - 1);
  }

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

  /// Returns a value that depends on every load.
  __device__ __forceinline__ uint32_t load_tokens(OwnTokens& tokens, char* slot) const {
    const uint32_t lane = unhoisted_lane();
    char* row = slot + (cell * kCellTokens + lane % kCellTokens) * kRowBytes;
    uint32_t mixed = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      uint32_t* to = tokens + 4 * slice;
      cute::SM75_U32x4_LDSM_N::copy(
          vector_at(row + slice / 4 * kPanelBytes, lane, slice % 4 * 2 + lane / kCellTokens), to[0], to[1],
          to[2], to[3]);
      mixed ^= to[3];
    }
    return mixed;
  }

  __device__ __forceinline__ static uint64_t descriptor_of(const char* slot) {
    return moved(descriptor_bits(kUnit, kPanelBytes), cute::cast_smem_ptr_to_uint(slot) >> 4);
  }
};

}  // namespace brickwork::cuda::sm90
