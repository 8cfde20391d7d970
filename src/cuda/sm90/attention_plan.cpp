// Chooses how an attention pass is cut into tiles.
#include <algorithm>

#include "cuda/common/density.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {
namespace {

bool can_add_bias(const Queue& queue, const AttentionProblem& p) {
  const auto fits = [&](const Operand& operand) {
    return operand.row_stride >= 0 && operand.col_stride >= 0 && operand.block_stride >= 0 &&
           std::ranges::min(operand.batch.strides) >= 0 && span_of(p, operand) < ScoreMatrix::kNowhere;
  };
  const Operand& values = p.bias.values;
  const Operand& sums = p.bias.sums;
  if (!p.bias.present || !fits(values)) return !p.bias.present;
  if (!p.bias.wants_gradient) return true;
  if (queue.context.deterministic && (p.bias.batches_share_sums || p.bias.heads_share_sums)) return false;
  // A cell of a sparse bias has one offset for both.
  return fits(sums) &&
         (!values.sparse || (values.block_stride == sums.block_stride &&
                             values.row_stride == sums.row_stride && values.col_stride == sums.col_stride));
}

/// Whether that many neighbouring heads stream the same, and can be loaded together.
bool can_join_heads(const AttentionProblem& p, Pass pass, int heads) {
  const bool repeats = p.q.head_stride == 0 || (pass == Pass::kQueryGradient &&
                                                (p.grad_out.head_stride == 0 || p.out.head_stride == 0));
  return pass != Pass::kKeyGradients && !repeats && p.group() % heads == 0 &&
         p.kept.heads_per_matrix % heads == 0;
}

/// Two consumers share a tile if they then stream no more than apart: within one block row, or in two sets of
/// heads. The second way has no room for dropout's keys, and would leave multiprocessors idle if tiles are
/// few. With narrow heads it is slower, as loads do not bound them.
TileGrid choose_tiles(const AttentionProblem& p, Pass pass, int consumers, int multiprocessors) {
  const int32_t own_tokens = pass == Pass::kKeyGradients ? p.keys : p.queries;
  const bool may_share = consumers == 2 && !is_halved(p);
  if (may_share && p.kept.pattern.kept.block_size() > kUnit && own_tokens > kUnit)
    return {p, pass, 2 * kUnit};
  const int heads = heads_per_consumer(p, pass);
  const TileGrid apart(p, pass, kUnit / heads, heads);
  const bool shares = may_share && !has_extras(p) && !is_narrow(p) &&
                      apart.tiles >= 2 * int64_t{multiprocessors} && can_join_heads(p, pass, 2 * heads);
  return shares ? TileGrid(p, pass, kUnit / heads, 2 * heads) : apart;
}

/// Few tiles are cut evenly, to occupy every team in a single round. Returns 0 if some parts could then take
/// much longer than others, so that the lengths of the tiles must decide.
int count_even_parts(const TileGrid& grid, int64_t streamed_tokens, int64_t workers) {
  constexpr int kManyParts = 4;
  if (grid.tiles > workers) return 0;
  const int64_t parts =
      clamped<int64_t>(lesser(workers / grid.tiles, streamed_tokens / kShortestPart), 1, TileTask::kMaxParts);
  const bool is_even =
      streamed_tokens <= parts * kLongestWholeTile || (grid.tiles_per_head == 1 && parts >= kManyParts);
  return is_even ? static_cast<int>(parts) : 0;
}

/// The count of entries is read on the device, so that results are the same for layouts that lack one here.
float share_per_entry(const AttentionProblem& p, const TileGrid& grid, int64_t workers) {
  if (p.kept.lengths != nullptr) return 0;
  const Operand& layout = p.kept.pattern.kept;
  const double uses =
      static_cast<double>(p.batches) * p.heads / static_cast<double>(layout.index.source_batches);
  const double pairs =
      uses * layout.block_size() * layout.block_size() * (p.kept.diagonal < p.keys ? 0.5 : 1);
  return static_cast<float>(pairs / grid.rows() / static_cast<double>(workers));
}

/// Picks the lines of a tile so that the last round is as full as can be. The costs are fitted to an H200.
ScatteredPlan plan_scattered(const AttentionProblem& p, int multiprocessors) {
  // Tiles are dealt out by number, so a few heavy ones need some rounds to even out.
  constexpr int kFewestRounds = 3;
  constexpr int kFewestKeys = 2048;
  constexpr float kTypicalDensity = 0.15F;
  const bool is_plain = !has_extras(p) && !p.kept.has_partial && p.kept.lengths == nullptr;
  if (p.kept.pattern.kept.block_size() != kCellTokens || !is_plain || is_halved(p) || p.dim % 2 != 0 ||
      p.keys < kFewestKeys)
    return {};
  const auto all_lines = static_cast<float>(int64_t{p.batches} * p.heads * ceil_div(p.queries, kCellTokens));
  const int most_lines = most_scattered_lines(greater(p.dim, p.value_dim));
  ScatteredPlan best;
  for (int lines = most_lines; lines > most_lines * 3 / 4; --lines) {
    const TileGrid grid(p, Pass::kForward, lines * kCellTokens);
    const int64_t rounds = ceil_div(grid.tiles, multiprocessors);
    const float tiles_per_line = static_cast<float>(rounds * multiprocessors) / all_lines;
    const ScatteredPlan plan{grid, (is_narrow(p) ? 3.5F : 4.1F) * tiles_per_line,
                             1.35F * static_cast<float>(lines) * tiles_per_line};
    const float to_beat = best.is_possible() ? best.cost(1, kTypicalDensity) : 0.5F;
    if (rounds >= kFewestRounds && plan.cost(1, kTypicalDensity) < to_beat) best = plan;
  }
  return best;
}

}  // namespace

int heads_per_consumer(const AttentionProblem& p, Pass pass) {
  const int32_t tokens = lesser(p.kept.pattern.kept.block_size(), p.queries);
  int heads = kUnit / kCellTokens;
  while (heads > 1 && (heads * tokens > kUnit || !can_join_heads(p, pass, heads))) heads /= 2;
  return heads;
}

int64_t span_of(const AttentionProblem& p, const Operand& bias) {
  const int64_t last_row = bias.sparse ? bias.block_size() - 1 : p.queries - 1;
  const int64_t last_col = bias.sparse ? bias.block_size() - 1 : p.keys - 1;
  if (bias.sparse && bias.index.nnz() == 0) return 0;
  const int64_t last_start =
      bias.sparse ? (bias.index.nnz() - 1) * bias.block_stride : bias.batch(int64_t{p.batches} * p.heads - 1);
  return last_start + last_row * bias.row_stride + last_col * bias.col_stride + 1;
}

bool can_attend(const Queue& queue, const AttentionProblem& p) {
  constexpr double kScaleBound = 0x1p40;
  constexpr int64_t kMaxTiles = int64_t{1} << 30;
  const int64_t tiles = int64_t{p.batches} * p.heads * ceil_div(greater(p.queries, p.keys), kUnit);
  return element_size(p.dtype) == kElementBytes && lesser(p.dim, p.value_dim) > 0 &&
         greater(p.dim, p.value_dim) <= kMaxDim && p.keys > 0 && tiles < kMaxTiles &&
         p.scale > 1 / kScaleBound && p.scale < kScaleBound && p.dropout.factor != 0 &&
         can_add_bias(queue, p);
}

bool suits_one_pass(const Queue& queue, const AttentionProblem& p) {
  const Operand& layout = p.kept.pattern.kept;
  // NaN in keys past a length would reach the gradient of q, and every call would need a repair.
  const bool is_plain = !has_extras(p) && p.kept.lengths == nullptr;
  if (queue.context.deterministic || !is_plain || layout.block_size() <= kUnit || p.keys <= kUnit ||
      is_halved(p))
    return false;
  if (is_narrow(p)) return true;
  // The sums must be cleared and rounded, and stay in L2 beside q and grad_out for all heads of a group.
  constexpr double kFewestKeysOfQuery = 560;
  return density(layout) * p.keys >= kFewestKeysOfQuery &&
         (p.group() == 1 || int64_t{p.group()} * p.queries <= p.keys);
}

TileSchedule plan_attention(const AttentionProblem& p, Pass pass, int multiprocessors) {
  const int consumers = count_consumers(pass, greater(p.dim, p.value_dim));
  const TileGrid grid = choose_tiles(p, pass, consumers, multiprocessors);
  const int teams = grid.rows() > kUnit || is_halved(p) ? 1 : consumers;
  const int64_t streamed_tokens = tokens_to_cut(p, pass);
  const int64_t workers = int64_t{multiprocessors} * teams;
  if (const int parts = count_even_parts(grid, streamed_tokens, workers); parts > 0) {
    return {.teams = teams,
            .thread_blocks = static_cast<int>(lesser<int64_t>(grid.tiles * parts, multiprocessors)),
            .parts = {.grid = grid, .even_parts = parts}};
  }
  return {.teams = teams,
          .thread_blocks = multiprocessors,
          .parts = {.grid = grid},
          .is_ordered = true,
          .cuts = streamed_tokens > kLongestWholeTile,
          .share_per_entry = share_per_entry(p, grid, workers),
          .scattered = pass == Pass::kForward && grid.tile_heads == 1 ? plan_scattered(p, multiprocessors)
                                                                      : ScatteredPlan{}};
}

TileSchedule plan_for_bands(const AttentionProblem& p, const TileSchedule& usual) {
  // Less work would not make up for sampling the layout, and blocks of 16 gain nothing.
  constexpr int kFewestRounds = 3;
  constexpr int kFewestKeys = 4096;
  const Operand& layout = p.kept.pattern.kept;
  const TileGrid grid(p, Pass::kForward, 2 * kUnit);
  const int64_t fewest_tiles =
      greater<int64_t>(int64_t{kFewestRounds} * usual.thread_blocks, layout.index.rows.words_per_line);
  const bool has_own_tiles = usual.is_ordered && usual.teams == 2 && usual.parts.grid.tile_heads == 1;
  const bool has_middling_blocks = layout.block_size() > kCellTokens && layout.block_size() <= kUnit;
  if (!has_own_tiles || !has_middling_blocks || has_extras(p) || p.keys < kFewestKeys || p.queries <= kUnit ||
      grid.tiles < fewest_tiles) {
    return {};
  }
  TileSchedule banded = usual;
  banded.teams = 1;
  banded.parts.grid = grid;
  return banded;
}

}  // namespace brickwork::cuda::sm90
