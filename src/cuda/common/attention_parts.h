// Tiles that are cut along the streamed side, so that several workers share them.
//
// Each part writes its rows to a slot of scratch, and a later kernel joins the slots of a tile in a fixed
// order.
#pragma once

#include "cuda/common/attention_tiles.h"
#include "cuda/common/carver.h"

namespace brickwork::cuda {

/// A tile, or one part of it.
struct alignas(8) TileTask {
  static constexpr int kWhole = -1;
  static constexpr int kMaxParts = 64;

  uint32_t tile;
  /// The parts of a tile have slots that follow each other.
  std::int16_t slot = kWhole;
  std::uint8_t part = 0;
  std::uint8_t parts = 1;
};

/// What the kernel that orders tiles leaves for a pass.
struct TaskCounts {
  /// On Hopper, it hands out the tasks after the first round.
  uint32_t taken;
  uint32_t listed;
  uint32_t cut_tiles;
};

struct TileParts {
  TileGrid grid;
  /// If above 1, every tile has this many parts.
  int32_t even_parts = 1;
  /// Otherwise these list the first part of each tile that is cut. They are null if none can be.
  uint32_t* cut_count = nullptr;
  TileTask* cut_tiles = nullptr;

  /// As in `result_of`, with a batch for each slot and a token for each row of a tile.
  HeadTensor results[2];
  /// [slots, rows of a tile], for the forward pass. Gradients just add up.
  RowStatistics<float>* statistics = nullptr;

  /// Part `number` of all tiles' even parts.
  BW_HOST_DEVICE TileTask even_part(uint32_t number) const {
    if (even_parts == 1) return {number};
    return {number / even_parts, static_cast<std::int16_t>(number),
            static_cast<std::uint8_t>(number % even_parts), static_cast<std::uint8_t>(even_parts)};
  }

  void carve_slots(Carver& carver, const AttentionProblem& p, Pass pass, int64_t slots) {
    constexpr int kAlignment = 16;
    const int bytes = element_size(p.dtype);
    const int64_t rows = slots * grid.rows();
    const int64_t pitch = round_up(greater(p.dim, p.value_dim), kAlignment / bytes);
    for (int result = 0; result < count_results(pass); ++result)
      results[result] = {carver.take<char>(rows * pitch * bytes), grid.rows() * pitch, 0, pitch};
    if (pass == Pass::kForward) statistics = carver.take<RowStatistics<float>>(rows);
  }
};

/// The most that a tile streams. It is 0 if the pass adds many pairs of a tile to one number in memory, in an
/// order that parts would not keep.
inline int64_t tokens_to_cut(const AttentionProblem& p, Pass pass) {
  if (pass != Pass::kKeyGradients) return pass == Pass::kQueryGradient && p.relative.count > 0 ? 0 : p.keys;
  return p.bias.wants_gradient && p.bias.sums.row_stride == 0 ? 0 : int64_t{p.queries} * p.group();
}

/// What a pass of the Hopper kernels leaves to the general kernel that is queued behind it.
struct PassSequel {
  /// If any is not 0, the pass must be computed again, with more care. Otherwise its parts must be joined.
  const uint32_t* repair_flags = nullptr;
  int32_t flag_count = 0;
  /// The second is for a schedule that the device may have chosen instead. At most one has any.
  TileParts parts[2];
};

/// For the passes of one direction, in their order.
struct Sequels {
  PassSequel passes[2];
  Buffer scratch;
};

}  // namespace brickwork::cuda
