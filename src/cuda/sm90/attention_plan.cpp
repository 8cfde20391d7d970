// Chooses how an attention pass is cut into tiles.
#include "cuda/sm90/attention.h"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {
namespace {

/// Heads that share their keys and their layout fill the rows that one small block, or a few queries, leave
/// idle.
int heads_per_tile(const AttentionProblem& p, Pass pass) {
  const bool repeats = p.q.head_stride == 0 || (pass == Pass::kQueryGradient &&
                                                (p.grad_out.head_stride == 0 || p.out.head_stride == 0));
  if (pass == Pass::kKeyGradients || repeats) return 1;
  const int32_t tokens = lesser(p.kept.pattern.kept.block_size(), p.queries);
  int heads = kUnit / kCellTokens;
  while (heads > 1 &&
         (heads * tokens > kUnit || p.group() % heads != 0 || p.kept.heads_per_matrix % heads != 0))
    heads /= 2;
  return heads;
}

/// A few long tiles are cut into enough parts to occupy every team, and very long ones to even out a few
/// rounds. The count of blocks plays no part, so that results are the same for layouts that lack one.
int count_parts(int32_t streamed_tokens, int64_t tiles, int64_t workers) {
  constexpr int64_t kMaxParts = 64;
  constexpr int64_t kShortestTokens = 512;
  constexpr int64_t kLongTokens = 8192;
  for (int64_t rounds = 3; rounds > 1; --rounds) {
    const int64_t parts = rounds * workers / tiles;
    if (parts > 1 && parts <= lesser(streamed_tokens / kLongTokens, kMaxParts))
      return static_cast<int>(parts);
  }
  return static_cast<int>(
      clamped<int64_t>(lesser(workers / tiles, streamed_tokens / kShortestTokens), 1, kMaxParts));
}

}  // namespace

bool can_attend(const AttentionProblem& p) {
  constexpr double kScaleBound = 0x1p40;
  constexpr int64_t kMaxTiles = int64_t{1} << 30;
  const int64_t tiles = int64_t{p.batches} * p.heads * ceil_div(greater(p.queries, p.keys), kUnit);
  return element_size(p.dtype) == kElementBytes && lesser(p.dim, p.value_dim) > 0 &&
         greater(p.dim, p.value_dim) <= kMaxDim && p.keys > 0 && tiles < kMaxTiles &&
         p.scale > 1 / kScaleBound && p.scale < kScaleBound && !p.bias.present && p.relative.count == 0 &&
         p.dropout.factor != 0;
}

TileSchedule plan_attention(const AttentionProblem& p, Pass pass, int multiprocessors) {
  const int32_t own_tokens = pass == Pass::kKeyGradients ? p.keys : p.queries;
  const int consumers = count_consumers(pass, greater(p.dim, p.value_dim));
  const int teams =
      consumers == 2 && p.kept.pattern.kept.block_size() > kUnit && own_tokens > kUnit ? 1 : consumers;
  const int heads = heads_per_tile(p, pass);
  const int tile_tokens = consumers / teams * kUnit / heads;
  const int parts =
      count_parts(pass == Pass::kKeyGradients ? p.queries : p.keys,
                  TileGrid(p, pass, tile_tokens, heads).tiles, int64_t{multiprocessors} * teams);
  const TileGrid grid(p, pass, tile_tokens, heads, parts);
  return {teams, grid, static_cast<int>(lesser<int64_t>(grid.tiles, multiprocessors))};
}

}  // namespace brickwork::cuda::sm90
