// How attention is cut into work on a GPU.
//
// There are three passes of one shape. A tile owns some tokens of one head and keeps their sums in registers,
// while the other side's tokens stream by in steps. The forward pass and the gradient of q own queries; the
// gradients of k and v own keys, and see the scores transposed. No sum has two owners, so every run gives the
// same bits.
#pragma once

#include "core/attention_problem.h"

namespace brickwork::cuda {

enum class Pass : std::uint8_t { kForward, kQueryGradient, kKeyGradients };

/// Calls `body.operator()<kPass>()`.
template <class Body>
void with_pass(Pass pass, const Body& body) {
  if (pass == Pass::kForward) body.template operator()<Pass::kForward>();
  if (pass == Pass::kQueryGradient) body.template operator()<Pass::kQueryGradient>();
  if (pass == Pass::kKeyGradients) body.template operator()<Pass::kKeyGradients>();
}

/// Tiles and steps are made of cells of this many tokens, which never straddle a block.
constexpr int kCellTokens = 16;

struct Tile {
  int32_t batch;
  /// A key head if the tile owns keys.
  int32_t head;
  int32_t first_token;
};

/// Numbers the tiles of a pass, head by head.
struct TileGrid {
  int32_t heads;
  int32_t tiles_per_head;
  int32_t tile_tokens;
  int64_t tiles;

  TileGrid() = default;
  TileGrid(const AttentionProblem& p, Pass pass, int tile_tokens)
      : heads(pass == Pass::kKeyGradients ? p.key_heads : p.heads),
        tiles_per_head(
            static_cast<int32_t>(ceil_div(pass == Pass::kKeyGradients ? p.keys : p.queries, tile_tokens))),
        tile_tokens(tile_tokens),
        tiles(int64_t{p.batches} * heads * tiles_per_head) {}

  template <class Number>
  BW_HOST_DEVICE Tile at(Number number) const {
    const auto matrix = static_cast<uint32_t>(number / tiles_per_head);
    const auto index = static_cast<int32_t>(number - static_cast<Number>(matrix) * tiles_per_head);
    return {static_cast<int32_t>(matrix / heads), static_cast<int32_t>(matrix % heads), index * tile_tokens};
  }
};

}  // namespace brickwork::cuda
