// Joins the parts of attention tiles.
#pragma once

#include "cuda/common/attention_parts.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {

/// Half types need no more than the fast functions give.
template <class T>
__device__ __forceinline__ float exp_for(float x) {
  return sizeof(T) == 2 ? __expf(x) : expf(x);
}

/// One vector of one row, summed over parts.
template <class T>
struct JoinedVector {
  float sums[Vector<T>::kSize] = {};
  /// Of the softmax, as in RowStatistics.
  float shift = std::numeric_limits<float>::lowest();
  float total = 0;

  template <bool kIsSoftmax>
  __device__ __forceinline__ void add_parts(const TileParts& parts, const TileTask& task, int result, int row,
                                            int column) {
    // Their loads do not wait for each other.
    constexpr int kTogether = 4;
    int first = 0;
#pragma unroll 1
    do {
      uint4 vectors[kTogether] = {};
      float2 statistics[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int slot = task.slot + first + i;
        const auto* vector =
            reinterpret_cast<const uint4*>(parts.results[result].row<T>(slot, 0, row) + column);
        const auto* pair = reinterpret_cast<const float2*>(parts.statistics) + slot * parts.grid.rows() + row;
        statistics[i] = {0, -INFINITY};
        if (first + i < task.parts) vectors[i] = __ldcg(vector);
        if (first + i < task.parts && kIsSoftmax) statistics[i] = __ldcg(pair);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) add<kIsSoftmax>(bits_as<Vector<T>>(vectors[i]), statistics[i]);
      first += kTogether;
    } while (first < task.parts);
  }

 private:
  template <bool kIsSoftmax>
  __device__ __forceinline__ void add(const Vector<T>& vector, const float2& statistics) {
    float fading = 1;
    float weight = 1;
    if constexpr (kIsSoftmax) {
      const float top = statistics.y == -INFINITY ? shift : fmaxf(shift, statistics.x);
      fading = exp_for<T>(shift - top);
      weight = exp_for<T>(statistics.x - top + statistics.y);
      shift = top;
      total = total * fading + weight;
    }
#pragma unroll
    for (int i = 0; i < vector.kSize; ++i)
      sums[i] = sums[i] * fading + weight * static_cast<float>(vector.at[i]);
  }
};

/// For a whole grid of any size, whose threads take a vector at a time. A rehearsal, of even parts, goes
/// through the same instructions once, but touches no memory.
template <class T, Pass kPass>
__device__ __forceinline__ void join_parts(const AttentionProblem& p, const TileParts& parts, uint32_t tiles,
                                           bool is_rehearsal = false) {
  constexpr int kWidth = Vector<T>::kSize;
  const TileGrid& grid = parts.grid;
  const int32_t tokens = kPass == Pass::kKeyGradients ? p.keys : p.queries;
  const uint32_t tile_tokens = min(grid.tile_tokens, tokens);
  const uint32_t vectors = static_cast<uint32_t>(parts.results[0].token_stride) / kWidth;
  const uint32_t tile_vectors = count_results(kPass) * grid.tile_heads * tile_tokens * vectors;
  const uint32_t items = min(tiles * tile_vectors, is_rehearsal ? gridDim.x * blockDim.x : UINT32_MAX);
  for (uint32_t item = blockIdx.x * blockDim.x + threadIdx.x; item < items; item += gridDim.x * blockDim.x) {
    const uint32_t number = item / tile_vectors;
    TileTask task = parts.even_parts > 1
                        ? parts.even_part(number * parts.even_parts)
                        : bits_as<TileTask>(__ldcg(reinterpret_cast<uint2*>(parts.cut_tiles) + number));
    if (is_rehearsal) task.parts = 0;
    const uint32_t place = item % tile_vectors;
    const int column = place % vectors * kWidth;
    const int result = place / vectors % count_results(kPass);
    const int token = place / vectors / count_results(kPass) % tile_tokens;
    const int head = place / vectors / count_results(kPass) / tile_tokens;
    const Tile tile = grid.at(task.tile);
    if (tile.first_token + token >= tokens || column >= result_width(p, kPass, result)) continue;

    JoinedVector<T> joined;
    joined.template add_parts<kPass == Pass::kForward>(parts, task, result, head * grid.tile_tokens + token,
                                                       column);
    if constexpr (kPass == Pass::kForward) {
      const float factor = joined.total == 0 ? 0 : __frcp_rn(joined.total);
#pragma unroll
      for (float& sum : joined.sums) sum *= factor;
      if (column == 0 && !is_rehearsal) {
        const float log_sum = sizeof(T) == 2 ? __logf(joined.total) : logf(joined.total);
        write_statistics<float>(p, tile.batch, tile.head + head, tile.first_token + token,
                                {joined.total == 0 ? 0 : joined.shift, log_sum});
      }
    }
    if (is_rehearsal) continue;
    *reinterpret_cast<uint4*>(result_of(p, kPass, result)
                                  .template at<T>(tile.batch, tile.head + head, tile.first_token + token,
                                                  column)) = round_vector<T>(joined.sums);
  }
}

/// For a whole thread block.
__device__ __forceinline__ bool needs_repair(const PassSequel& sequel, bool is_rehearsal = false) {
  // Their loads do not wait for each other.
  constexpr int kTogether = 3;
  uint32_t any = 0;
#pragma unroll 1
  for (int flag = threadIdx.x; flag < sequel.flag_count;) {
#pragma unroll
    for (int i = 0; i < kTogether; ++i, flag += blockDim.x)
      any |= flag < sequel.flag_count && !is_rehearsal ? __ldcg(sequel.repair_flags + flag) : 0;
  }
  return __syncthreads_or(any) != 0;
}

/// For a whole grid that was launched early. Returns whether the pass must be computed again.
template <class T, Pass kPass>
__device__ __forceinline__ bool follow_up(const AttentionProblem& p, const PassSequel& sequel) {
  allow_next_kernel();
  const auto count_cut_tiles = [](const TileParts& parts, bool is_rehearsal) {
    if (parts.cut_count != nullptr && !is_rehearsal) return __ldcg(parts.cut_count);
    return parts.even_parts > 1 ? static_cast<uint32_t>(parts.grid.tiles) : 0;
  };
  // Fetching the instructions takes microseconds, so a rehearsal does that while the pass still runs.
#pragma unroll 1
  for (int rehearsals = sequel.parts[0].even_parts > 1 ? 1 : 0; rehearsals >= 0; --rehearsals) {
    const bool is_rehearsal = rehearsals > 0;
    if (!is_rehearsal) wait_for_previous_kernel();
    const uint32_t second = kPass == Pass::kForward ? count_cut_tiles(sequel.parts[1], is_rehearsal) : 0;
    const uint32_t cut_tiles = count_cut_tiles(sequel.parts[0], is_rehearsal) + second;
    if (needs_repair(sequel, is_rehearsal)) return true;
    if (cut_tiles > 0) join_parts<T, kPass>(p, sequel.parts[second > 0], cut_tiles, is_rehearsal);
  }
  return false;
}

}  // namespace brickwork::cuda
