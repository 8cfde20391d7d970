// The product for Hopper, in half types.
//
// A tile is wide along one axis of the output and narrow along the other. The wide side fills the 64 rows of
// wgmma and the narrow side is its N, so a sparse operand of any block size can be the narrow one.
#pragma once

#include <optional>

#include "core/problems.h"
#include "core/queue.h"
#include "cuda/common/runtime.h"

namespace brickwork::cuda::sm90 {

enum class Schedule : std::uint8_t {
  /// One block narrow: a step per stored block of the narrow side.
  kPanels,
  /// The same, but the wide side gathers the output's stored blocks along one line.
  kGathered,
  /// 128 wide by 256: each load of the wide side serves several lines of a sparse narrow side.
  kStrips,
  /// The same for blocks of 16 at low densities, with a warp for each line.
  kLines,
  /// Up to 512 x 512 of a sparse output with small blocks, of which only the stored ones have sums.
  kRegions,
};

struct ProductPlan {
  Schedule schedule = Schedule::kPanels;
  /// The wide side is b rather than a.
  bool transposed = false;
  /// A tile's size.
  int wide = 256;
  int narrow = 128;
  /// The sums of a tile are cut into this many, for as many thread blocks.
  int parts = 1;
  /// The wide side lacks blocks, which load as zeros. Those turn an infinity into NaN.
  bool fills_zeros = false;
  int blocks_per_multiprocessor = 1;
  /// Wide panels that run together.
  int group = 4;
  /// Warps per thread block that find and load tiles.
  int producers = 1;
  /// A producer of panels asks for its next tile before it loads this one. That hides the wait for the
  /// answer, but keeps the tile from thread blocks that are done sooner.
  bool takes_early = false;
  /// Gathered tiles with less work come after all the others. Those then stay in step along the inner axis,
  /// and meet in L2.
  bool defers_short_tiles = false;
  /// The other gathered tiles run in so many zones of the wide axis, one after another, so that a round
  /// covers about a square of the output. With several zones, the rounds are also paced.
  int zones = 1;
};

struct ProductPlans {
  ProductPlan usual;
  /// Runs instead if the device finds that it suits the layout better. For lines that is strips, if a few
  /// lines are long or the blocks lie close together. For a sparse output it is whole tiles, if less than
  /// `most_tile_share` of them hold a block.
  std::optional<ProductPlan> stand_in;
  double most_tile_share = 0;
};

/// A pure function of its arguments. Empty where the sm80 kernels must serve, as for other dtypes and sizes
/// past the 32-bit coordinates of TMA, or are faster.
std::optional<ProductPlans> plan_product(const ProductProblem& problem, const DeviceFacts& device);

struct RegionPlan {
  ProductPlan plan;
  /// Against that of the dense product.
  double time;
};

/// For a turned problem. Empty unless regions beat both gathering and whole tiles.
std::optional<RegionPlan> plan_regions(ProductPlan plan, const ProductProblem& problem, int multiprocessors);

/// For a problem that is already turned so that `a` is the wide side.
int64_t count_tiles(const ProductProblem& problem, const ProductPlan& plan);

void product(const Queue& queue, const ProductProblem& problem, const ProductPlans& plans);

}  // namespace brickwork::cuda::sm90
