// The product for little reuse: low densities and thin operands, where the 128 x 128 tiles of the other sm80
// kernel would be mostly empty or too few.
//
// Each warp computes a tile of its own, up to kWarpWide by one block or part of it, and loads for itself.
#pragma once

#include "core/problems.h"
#include "core/queue.h"
#include "cuda/common/runtime.h"
#include "cuda/common/tile_order.h"
#include "cuda/sm80/precision.h"

namespace brickwork::cuda::sm80 {

constexpr int kWarpWide = 64;
constexpr int kMaxWarpParts = 8;
/// Between the rows of a tile's sums in shared memory.
constexpr int kSumsPadding = 4;

/// Operands load in square pieces, whose rows hold at most 64 bytes.
constexpr int piece_size(int narrow, int element_bytes) { return lesser(narrow, 64 / element_bytes); }
constexpr int warp_stages(int piece, int element_bytes) { return piece * element_bytes == 32 ? 4 : 3; }

struct WarpProductParams {
  /// The columns of both are the inner axis. If just one is sparse, it is the narrow one.
  Operand wide;
  Operand narrow;
  /// Wide by narrow. The wide pieces of a sparse one are gathered from its stored blocks.
  Operand out;
  ProductBias bias;
  int64_t terms;
  int block_shift;
  /// 16 or 32.
  int tile_narrow;
  int wide_pieces;
  /// For a dense output.
  TileOrder order;
  /// For a sparse one: the tiles that cover its source batch's blocks once along the wide axis.
  uint32_t groups;
  int64_t tiles;
  /// The warps that share the sums of a tile. If there are several, they make a thread block.
  int parts;
  /// The thread blocks that share a tile. If there are several they leave `slice_sums`, in float32, and a
  /// second launch, without any terms, joins those.
  int slices = 1;
  void* slice_sums = nullptr;
  /// A tile's warps take the terms in groups of so many, which cut each one's steps among themselves.
  int cuts;
  int term_groups;
  int warps;
  int warp_bytes;

  BW_HOST_DEVICE bool joins() const { return terms == 0; }
};

template <Precision kPrecision>
void launch_warp_product(const Queue& queue, const WarpProductParams& params);

/// Whether this kernel can compute the problem, and is faster at it than the other of the tier.
bool suits_warps(const ProductProblem& problem, const DeviceFacts& device);
/// Whether it also beats the Hopper kernels, which share a sum among no more than a cluster.
bool has_few_long_sums(const ProductProblem& problem);
void warp_product(const Queue& queue, const ProductProblem& problem);

}  // namespace brickwork::cuda::sm80
