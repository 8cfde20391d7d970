// What the host tells the Hopper attention kernels.
#pragma once

#include <cuda.h>

#include "core/queue.h"
#include "cuda/common/attention_tiles.h"
#include "cuda/sm90/hardware.h"

namespace brickwork::cuda::sm90 {

constexpr int kMaxDim = 128;

/// Consumer warpgroups in a thread block. Each owns kUnit tokens, and a step streams as many. At small head
/// dimensions the softmax outweighs the products, and registers allow a third to hide it.
constexpr int count_consumers(Pass pass, int dim) { return pass == Pass::kForward && dim <= kUnit ? 3 : 2; }
constexpr int kStepCells = kUnit / kCellTokens;

/// As listed in AttentionParams::own.
constexpr int own_tensors(Pass pass) {
  return pass == Pass::kForward ? 1 : pass == Pass::kQueryGradient ? 3 : 2;
}

struct TokenMap {
  CUtensorMap map;
  /// 0 if all heads, or all batches, are the same memory; else all ones.
  int32_t head_mask;
  int32_t batch_mask;
  /// A tensor in panels is mapped as one column of them. Panel p of a token has the coordinates
  /// (p * panel_columns, token * token_rows + p * panel_rows).
  int32_t panel_columns;
  int32_t token_rows;
  int32_t panel_rows;
};

/// What the gradients of scores need of one cell of queries. The keys' pass starts its two products from
/// them.
struct alignas(16) CellTerms {
  /// Minus the log-sum-exp, divided by the scale; -inf for an empty row.
  float score_offsets[kCellTokens];
  /// Minus delta, divided by dropout's factor, which the results get at the end.
  float gradient_offsets[kCellTokens];
};

/// How the tiles of a pass reach the teams.
struct TileSchedule {
  /// In a thread block. A team works on one tile: either each consumer has its own, or two share one and its
  /// loads.
  int teams;
  TileGrid grid;
  int thread_blocks;
  /// Hands out the tiles after the first round, as places in `order`.
  uint32_t* counter;
  uint32_t* order;
  /// Scratch, for each tile.
  float* weights;

  BW_HOST_DEVICE uint32_t workers() const { return thread_blocks * teams; }
};

TileSchedule plan_attention(const AttentionProblem& problem, Pass pass, int multiprocessors);

/// With several parts, the problem's results are scratch, in which each part has a run of batches.
struct AttentionParams {
  /// Forward: q. Gradient of q: q, grad_out and out. Gradients of k and v: those two.
  TokenMap own[3];
  /// The two streamed tensors, in boxes of a whole step and of one small block.
  TokenMap steps[2];
  TokenMap blocks[2];
  AttentionProblem problem;

  TileSchedule schedule;
  uint32_t* needs_repair;

  /// Times log2(e).
  float scale;
  float dropout_factor;
  /// [batch * heads, query_cells]
  CellTerms* terms;
  int32_t query_cells;
};

/// Sets the counters of one or two passes to 0, and writes the order of their tiles after the first round:
/// head by head, which keeps the streamed side in L2, but with each long tile early enough not to finish
/// last.
void order_tiles(const Queue& queue, const AttentionProblem& problem, const TileSchedule& by_queries,
                 const TileSchedule* by_keys, uint32_t* needs_repair);

/// One result of a pass that was cut into parts.
struct PartMerge {
  int32_t parts;
  int32_t batches;
  int32_t heads;
  int32_t tokens;
  int32_t width;
  HeadTensor result;
  /// [parts, rows, width rounded up to whole vectors]
  void* part_results;
  /// Forward only; gradients just add up.
  RowStatistics<float>* part_statistics;
  RowStatistics<float>* statistics;
  float* lse;

  int64_t rows() const { return int64_t{batches} * heads * tokens; }
};

void merge_parts(const Queue& queue, DType dtype, const PartMerge& merge);

template <DType kDType, int kDim>
void launch_attention(const Queue& queue, Pass pass, const AttentionParams& params);

}  // namespace brickwork::cuda::sm90
