// Attention for every GPU from Ampere on, every dtype, every head dimension and every feature.
#pragma once

#include "core/queue.h"
#include "cuda/common/attention_parts.h"
#include "cuda/sm80/precision.h"

namespace brickwork::cuda::sm80 {

constexpr int kAttentionWarps = 4;
constexpr int kOwnTokens = kAttentionWarps * kCellTokens;

/// The sizes that registers allow.
constexpr int step_cells(Pass pass, int element_bytes) {
  return pass == Pass::kForward && element_bytes == 2 ? 4 : 2;
}
constexpr int summed_columns(int element_bytes) { return element_bytes == 8 ? 64 : 128; }

/// What the query gradient's pass leaves for the keys'.
template <class Wide>
struct alignas(16) RowTerms {
  Wide shift;
  /// +inf for an empty row.
  Wide log_sum;
  Wide delta;
};

/// Where things lie in shared memory. Offsets count bytes, and pitches elements.
struct AttentionMemory {
  /// Rows fit whole, so own tokens are loaded once and the next step is loaded ahead. Otherwise the scores
  /// are summed over slices of `depth` columns, each loaded when it is needed.
  bool resident;
  int depth;
  int own_pitch;
  int other_pitch;
  int own_bytes;
  int other_offset;
  int other_bytes;
  int row_terms_offset;
  int factors_offset;
  int bytes;
};

/// The tasks of a pass in the order in which they start, with long tiles cut into parts.
struct TaskList {
  /// For parts. If there are none, there is no list either, and the tiles go by number.
  int32_t slots = 0;
  /// In streamed tokens.
  float shortest_part = 0;
  TileParts parts;
  TaskCounts* counts = nullptr;
  TileTask* tasks = nullptr;
  /// Scratch, for each tile.
  float* lengths = nullptr;
};

struct AttentionParams {
  AttentionProblem problem;
  AttentionMemory memory;
  /// Of the batches and heads from `first_batch` and `first_head` on.
  TileGrid grid;
  int32_t first_batch = 0;
  int32_t first_head = 0;
  /// A tile is computed once for each run of `summed_columns` in its results.
  int32_t column_runs = 1;
  /// RowTerms [batch * heads, queries rounded up to whole cells].
  void* row_terms = nullptr;
  /// If it has flags, the kernel follows a pass that most likely needs no repair.
  PassSequel sequel;
  TaskList list;

  /// The most that a list can hold.
  BW_HOST_DEVICE int64_t items() const { return (list.slots + grid.tiles) * column_runs; }
};

/// These come before and after a pass with a list.
void make_task_list(const Queue& queue, Pass pass, const AttentionParams& params);
void join_cut_tiles(const Queue& queue, Pass pass, const AttentionParams& params);

template <Precision kPrecision>
void launch_attention(const Queue& queue, Pass pass, const AttentionParams& params);

/// By default these follow no other kernels.
void attention(const Queue& queue, const AttentionProblem& problem, const Sequels& sequels = {});
void attention_backward(const Queue& queue, const AttentionProblem& problem, const Sequels& sequels = {});

}  // namespace brickwork::cuda::sm80
