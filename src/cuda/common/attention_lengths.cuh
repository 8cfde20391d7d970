// How long attention tiles are, which only the device knows.
#pragma once

#include "cuda/common/attention_walk.cuh"

namespace brickwork::cuda {

/// The tokens that a tile streams, going by the `blocks` of its longest line.
template <bool kByKeys>
__device__ __forceinline__ float length_of(const AttentionProblem& p, int32_t blocks) {
  return __fmul_rn(static_cast<float>(blocks << p.kept.pattern.kept.block_shift),
                   static_cast<float>(kByKeys ? p.group() : 1));
}

/// The length of tile `number`, for a single thread.
template <bool kByKeys>
__device__ float measure(const AttentionProblem& p, const TileGrid& grid, uint32_t number) {
  constexpr int kMostLines = 4;
  const Tile tile = grid.at(number);
  const TileRange<kByKeys> range(p, tile, grid.tile_tokens);
  if (range.is_empty()) return 0;
  const int32_t first = range.first_line(p, tile);
  int32_t blocks = range.entries_of(p, first).count;
  if (range.lines(p) > 1) {
#pragma unroll
    for (int line = 1; line < kMostLines; ++line)
      blocks = max(blocks, range.entries_of(p, first + min(line, range.lines(p) - 1)).count);
  }
  return length_of<kByKeys>(p, blocks);
}

/// For a whole warp. The range must not be empty.
template <bool kByKeys>
__device__ __forceinline__ EntryRun longest_line(const AttentionProblem& p, const Tile& tile,
                                                 const TileRange<kByKeys>& range) {
  const EntryRun own = range.entries_of(p, range.first_line(p, tile) + min(lane_id(), range.lines(p) - 1));
  const int32_t blocks = __reduce_max_sync(kAllLanes, own.count);
  return {__reduce_max_sync(kAllLanes, own.count == blocks ? own.first : 0), blocks};
}

}  // namespace brickwork::cuda
