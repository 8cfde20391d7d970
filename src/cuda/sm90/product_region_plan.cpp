// Sizes the regions of a sparse output. Costs are cycles of one multiprocessor for a step, fitted to an H100.
#include <algorithm>
#include <cmath>

#include "cuda/common/density.h"
#include "cuda/sm90/product_params.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr double kSquareElements = kSlice * kSlice;
/// For each square of the output, stored or not, in whole tiles.
constexpr double kCoveringCost = 5;
/// For each region, beside its steps.
constexpr double kFixedCost = 10000;

/// For each square, by the cheaper of covering and gathering, which is slow where it loads short runs.
/// Full layouts of 16 slow those two down more than they do regions.
double cost_without_regions(const ProductProblem& p) {
  const bool is_smallest = p.out.block_size() == kSlice;
  const double gathering_cost =
      p.a.col_stride == 1 && !p.a.sparse ? (is_smallest ? 34 : 19.5) : (is_smallest ? 170 : 24);
  return lesser((is_smallest && p.a.sparse ? 1.6 : 1) * kCoveringCost, density(p.out) * gathering_cost);
}

/// A step is bound by its latency, by the loads alone, or by shared memory.
double step_cost(const ProductPlan& plan, int block, double stored_blocks) {
  const double loaded_squares = static_cast<double>(plan.wide + plan.narrow) / kSlice;
  return std::max(
      {900.0, 23 * loaded_squares, 13 * loaded_squares + (block == kSlice ? 10 : 33) * stored_blocks});
}

}  // namespace

std::optional<RegionPlan> plan_regions(ProductPlan plan, const ProductProblem& p, int multiprocessors) {
  constexpr double kDeviations = 3.5;
  const int block = p.out.block_size();
  if (!p.out.sparse || !is_full(p.a) || !is_full(p.b) || block >= kUnit || multiprocessors < 2) return {};
  plan.schedule = Schedule::kRegions;
  // A round then covers about a square, which shares the most. The regions of a cluster lie in one group.
  plan.group = static_cast<int>(round_up(static_cast<int>(std::sqrt(multiprocessors)), 2));
  const auto steps = static_cast<double>(p.terms * ceil_div(p.a.cols, kRegionDepth));
  const double square_steps =
      static_cast<double>(p.batches * p.out.rows * p.out.cols) / kSquareElements * steps / multiprocessors;
  double least = cost_without_regions(p) * square_steps;
  std::optional<RegionPlan> best;
  if (least <= kFixedCost) return best;
  const double share = density(p.out);
  for (plan.narrow = kLongestRegionSide; plan.narrow > kUnit; plan.narrow -= kUnit) {
    for (plan.wide = plan.narrow; 2 * plan.wide >= plan.narrow; plan.wide -= kUnit) {
      // In a random layout, next to no region should need a second pass.
      const double stored = share * plan.wide * plan.narrow / (block * block);
      if (stored + kDeviations * std::sqrt(stored * (1 - share)) >
          region_warps(block) * blocks_per_region_warp(block))
        continue;
      const int64_t regions = count_tiles(p, plan);
      const double cost = static_cast<double>(ceil_div(regions, multiprocessors)) *
                          (steps * step_cost(plan, block, stored) + kFixedCost);
      if (cost >= least) continue;
      least = cost;
      best = {plan, cost / (kCoveringCost * square_steps)};
    }
  }
  return best;
}

}  // namespace brickwork::cuda::sm90
