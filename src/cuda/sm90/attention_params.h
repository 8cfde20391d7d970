// What the host tells the Hopper attention kernels.
#pragma once

#include <cuda.h>

#include <cmath>

#include "core/queue.h"
#include "cuda/common/attention_parts.h"
#include "cuda/sm90/hardware.h"

namespace brickwork::cuda::sm90 {

constexpr int kMaxDim = 256;
/// The columns of a result that one consumer has registers for. With more, two consumers own the same tokens:
/// both find all their scores, and each sums half of the columns.
constexpr int kSummedDim = 128;

/// Consumer warpgroups in a thread block. Each owns kUnit tokens, and a step streams as many. At small head
/// dimensions the softmax outweighs the products, and registers allow a third to hide it.
constexpr int count_consumers(Pass pass, int dim) { return pass == Pass::kForward && dim <= kUnit ? 3 : 2; }
constexpr int kStepCells = kUnit / kCellTokens;

/// As listed in AttentionParams::own.
constexpr int own_tensors(Pass pass) {
  return pass == Pass::kForward ? 1 : pass == Pass::kQueryGradient ? 3 : 2;
}

/// Whether the kernels for head dimension kUnit will do.
inline bool is_narrow(const AttentionProblem& p) { return greater(p.dim, p.value_dim) <= kUnit; }
inline bool is_halved(const AttentionProblem& p) { return greater(p.dim, p.value_dim) > kSummedDim; }

BW_HOST_DEVICE bool has_terms(const AttentionProblem& p) { return p.bias.present || p.relative.count > 0; }
inline bool has_extras(const AttentionProblem& p) { return has_terms(p) || p.dropout.active; }

/// Calls `body.operator()<kDType, kDim>()` for the kernels that serve the problem, which go up to
/// kLargestDim.
template <int kLargestDim = kSummedDim, class Body>
void with_instance(const AttentionProblem& p, const Body& body) {
  const auto with_dim = [&]<DType kDType>() {
    if (is_halved(p)) return body.template operator()<kDType, kLargestDim>();
    is_narrow(p) ? body.template operator()<kDType, kUnit>() : body.template operator()<kDType, kSummedDim>();
  };
  p.dtype == DType::kFloat16 ? with_dim.template operator()<DType::kFloat16>()
                             : with_dim.template operator()<DType::kBFloat16>();
}

struct TokenMap {
  CUtensorMap map;
  /// 0 if all heads, or all batches, are the same memory; else all ones.
  int32_t head_mask;
  int32_t batch_mask;
  /// A tensor in panels is mapped as one column of them. Panel p of a token has the coordinates
  /// (panel_columns[p], token * token_rows + p * panel_rows).
  int32_t panel_columns[kMaxDim / kUnit];
  int32_t token_rows;
  int32_t panel_rows;
};

/// A bias, or the sums of its gradient. Unlike an Operand it counts in 32 bits, and needs no division.
struct ScoreMatrix {
  static constexpr uint32_t kNowhere = ~0U;

  void* data;
  /// If it is sparse, these lead to the batch of its layout.
  uint32_t batch_stride;
  uint32_t head_stride;
  uint32_t row_stride;
  uint32_t col_stride;
  /// Each even key and the next form an aligned vector.
  bool has_pairs;

  BW_HOST_DEVICE uint32_t matrix(int32_t batch, int32_t head) const {
    return batch * batch_stride + head * head_stride;
  }
  BW_HOST_DEVICE uint32_t offset(int32_t query, int32_t key) const {
    return query * row_stride + key * col_stride;
  }
};

/// The elements from the first of a bias, or of its sums, up to the last.
int64_t span_of(const AttentionProblem& problem, const Operand& bias);

/// What the gradients of scores need of one cell of queries. The keys' pass starts its two products from
/// them.
struct alignas(16) CellTerms {
  /// Minus the log-sum-exp, divided by the scale; -inf for an empty row.
  float score_offsets[kCellTokens];
  /// Minus delta, divided by dropout's factor, which the results get at the end.
  float gradient_offsets[kCellTokens];
};

/// The warps that registers allow in the kernel for scattered blocks, beside its loader.
constexpr int most_scattered_lines(int dim) { return dim <= kUnit ? 19 : 15; }

/// How that kernel would do the forward pass.
struct ScatteredPlan {
  TileGrid grid = {};
  /// For each cell that streams by and each that a line stores, in the time of one cell of a merged tile.
  float streaming_cost = 0;
  float multiplying_cost = 0;
  uint32_t* is_chosen = nullptr;

  BW_HOST_DEVICE bool is_possible() const { return grid.tiles > 0; }
  BW_HOST_DEVICE int lines() const { return grid.tile_tokens / kCellTokens; }

  /// The bound is either L2, or the warps, which also spend time on the cells that they let pass.
  BW_HOST_DEVICE float cost(float cells, float stored) const {
    return greater(streaming_cost * cells, fmaf(streaming_cost, cells / 2, multiplying_cost * stored));
  }
};

/// How the tiles of a pass reach the teams. The first round goes by number.
struct TileSchedule {
  /// In a thread block. A team works on one tile: either each consumer has its own, or two share one and its
  /// loads.
  int teams;
  int thread_blocks;
  /// There is a slot for each team of the grid.
  TileParts parts;

  /// Whether a kernel lists tasks while the first round runs. It gets the long tiles of that round too, if it
  /// `cuts`.
  bool is_ordered;
  bool cuts;
  /// Times the entries of the layout, it gives no more than the tokens that a team streams on average.
  float share_per_entry;
  TaskCounts* counts;
  TileTask* tasks;
  /// Scratch, for each tile.
  float* lengths;

  ScatteredPlan scattered;

  BW_HOST_DEVICE uint32_t workers() const { return thread_blocks * teams; }
};

/// What the device makes of a forward pass, once it has sampled the layout. Other passes take the usual
/// course.
enum Course : int { kUsualCourse, kBandedCourse, kScatteredCourse };

/// In streamed tokens. Cutting shorter tiles would not make up for waiting until they are ordered.
constexpr int kLongestWholeTile = 2048;
constexpr int kShortestPart = 512;

/// Heads that share their keys and their layout fill the rows that one small block, or a few queries, leave
/// idle.
int heads_per_consumer(const AttentionProblem& problem, Pass pass);

/// Whether the keys' pass should sum the gradient of q too.
bool suits_one_pass(const Queue& queue, const AttentionProblem& problem);

/// Without its pointers.
TileSchedule plan_attention(const AttentionProblem& problem, Pass pass, int multiprocessors);
/// For a forward pass whose `usual` plan gives each consumer a tile of its own: one that has them share, if
/// that may pay. Otherwise it has no teams.
TileSchedule plan_for_bands(const AttentionProblem& problem, const TileSchedule& usual);

struct AttentionParams {
  /// Forward: q. Gradient of q: q, grad_out and out. Gradients of k and v: those two.
  TokenMap own[3];
  /// The two streamed tensors, in boxes of a whole step and of one small block.
  TokenMap steps[2];
  TokenMap blocks[2];
  AttentionProblem problem;

  /// By Course. The second has no teams unless the device may choose it.
  TileSchedule schedules[2];
  /// The problem's results, and then the slots of each schedule's parts.
  HeadTensor results[3][2];
  /// One for each thread block.
  uint32_t* repair_flags;
  /// The kernel before this one only orders tiles.
  bool follows_ordering;
  /// For L2, on the streamed tensors.
  uint64_t streamed_hint;

  /// Times log2(e).
  float scale;
  float dropout_factor;
  /// [batch * heads, query_cells]
  CellTerms* terms;
  int32_t query_cells;
  /// [batch * heads, query_cells, kCellTokens * the kernel's head dimension], if the keys' pass is the only
  /// one.
  float* query_sums;

  ScoreMatrix bias;
  ScoreMatrix bias_sums;
};

/// Lists the tasks after the first round. It cuts the tiles that would outlast the others. It then goes head
/// by head, which keeps the streamed side in L2, but starts each long task early enough not to finish last.
/// `second` is that of the keys' pass if `backward`, and else the one for bands.
void order_tiles(const Queue& queue, const AttentionProblem& problem, const TileSchedule& by_queries,
                 const TileSchedule& second, bool backward);

/// Follows the usual kernel, and does the forward pass if that one has handed it over.
void attend_if_scattered(const Queue& queue, const AttentionParams& params);

/// Before a keys' pass that is the only one: writes the terms and clears the sums. After it: writes the
/// gradient.
void prepare_query_sums(const Queue& queue, const AttentionParams& params);
void round_query_sums(const Queue& queue, const AttentionParams& params);

/// Between a backward pass that adds to the gradients of its terms, and its sequels.
void clear_sums_for_repair(const Queue& queue, const AttentionProblem& problem, const PassSequel& sequel);

template <DType kDType, int kDim>
void launch_attention(const Queue& queue, Pass pass, const AttentionParams& params);
template <DType kDType, int kDim>
void launch_only_pass(const Queue& queue, const AttentionParams& params);

}  // namespace brickwork::cuda::sm90
