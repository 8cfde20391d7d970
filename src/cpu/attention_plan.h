// The tasks of attention, which simd/ defines once per tier, and the scratch that they need.
#pragma once

#include "core/attention_problem.h"
#include "cpu/tiers.h"

namespace brickwork::cpu {

/// The same queries of some heads, which share a key head and a block row.
struct QueryTile {
  static constexpr int kMaxRows = 128;

  int32_t batch;
  int32_t first_head;
  int32_t heads;
  int32_t first_query;
  int32_t queries;
};

/// Keys of one key head. `first` is a multiple of 16.
struct KeyRange {
  int32_t batch;
  int32_t key_head;
  int32_t first;
  int32_t end;
};

/// Everything is held in cells of 16 x 16 elements.
struct AttentionPlan {
  static constexpr int kSide = 16;
  static constexpr int kCell = kSide * kSide;
  /// The most cells of keys in a chunk.
  static constexpr int kChunk = 4;

  /// Divides the block size.
  int tile_rows;
  int64_t dim_cells;
  int64_t value_cells;
  int64_t cell_bytes;

  /// The running results of a tile: its outputs, maxima and sums.
  BW_HOST_DEVICE int64_t state_bytes() const { return cell_bytes * (tile_rows / kSide * value_cells + 1); }
  BW_HOST_DEVICE int64_t forward_bytes() const {
    const int64_t panels = tile_rows / kSide;
    return state_bytes() +
           cell_bytes * ((panels + 1) * dim_cells + (kChunk + 1) * value_cells + 2 * panels * kChunk);
  }
  /// For a task that sums the gradients of `keys` keys.
  BW_HOST_DEVICE int64_t backward_bytes(int64_t keys) const {
    const int64_t panels = tile_rows / kSide;
    return cell_bytes * ((2 * panels + kChunk + ceil_div(keys, kSide)) * (dim_cells + value_cells) +
                         (panels + kChunk) * dim_cells + 5 * panels * kChunk);
  }
};

template <CpuTier kTier>
void attention_task(const AttentionProblem& problem, const AttentionPlan& plan, const QueryTile& tile,
                    std::byte* scratch);

/// The same in two stages, for tiles too few to occupy the threads. The first fills one `state` for each
/// range of keys, and the second takes `count` consecutive ones.
template <CpuTier kTier>
void partial_attention_task(const AttentionProblem& problem, const AttentionPlan& plan, const QueryTile& tile,
                            int32_t first_key, int32_t end_key, std::byte* state, std::byte* scratch);
template <CpuTier kTier>
void merge_attention_task(const AttentionProblem& problem, const AttentionPlan& plan, const QueryTile& tile,
                          std::byte* states, int64_t count);

/// The gradient of q, and the sums of ds that belong to single queries.
template <CpuTier kTier>
void query_gradients_task(const AttentionProblem& problem, const AttentionPlan& plan, const QueryTile& tile,
                          std::byte* scratch);
/// The gradients of k and v, and the sums of a bias that all queries share. `with_queries` needs all keys in
/// the range, and adds the work of `query_gradients_task` for its heads, with the same bits.
template <CpuTier kTier>
void key_gradients_task(const AttentionProblem& problem, const AttentionPlan& plan, const KeyRange& keys,
                        bool with_queries, std::byte* scratch);

}  // namespace brickwork::cpu
