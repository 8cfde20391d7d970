// Chooses how the Hopper kernel tiles a product. The thresholds are where measured rates cross, on random
// layouts of 8192 x 8192 on an H100 and an H200.
#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

#include "cuda/common/density.h"
#include "cuda/sm90/product_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int64_t kMaxCoordinate = int64_t{1} << 30;
/// An inner size such as attention's, where storing a tile costs more than computing it.
constexpr int kShortDepth = 128;
/// One past which finding a tile costs little.
constexpr int kLongDepth = 8 * kShortDepth;
constexpr int kShortestPart = 1024;

bool fits_coordinates(const Operand& operand) {
  return greater(greater(operand.rows, operand.cols), BatchAxis(operand).size) <= kMaxCoordinate;
}

bool wide_side_is_b(const ProductProblem& p) {
  const auto [shorter, longer] = std::minmax(p.out.rows, p.out.cols);
  // Along the short side of a slender output there is too little to gather.
  if (p.out.sparse && is_full(p.a) && is_full(p.b) && shorter < kPanelWide && longer >= 4 * shorter &&
      density(p.out) < (p.out.block_size() > kSlice ? 0.5 : 0.15)) {
    return p.out.cols == longer;
  }
  if (p.a.sparse && p.b.sparse) return density(p.b) >= density(p.a);
  if (p.a.sparse || p.b.sparse) return p.a.sparse;
  // Gathered pieces load as whole lines only if the inner axis is contiguous.
  if (p.out.sparse) return p.b.row_stride == 1 || p.a.col_stride != 1;
  return p.out.cols > p.out.rows;
}

// In the rest, `a` is the wide side.

/// Above this density of the output, computing whole tiles and dropping blocks beats gathering.
double covering_density(const ProductProblem& p) {
  const int block = 1 << p.block_shift;
  const bool is_short = p.a.cols * p.terms <= kShortDepth;
  if (block >= kMaxNarrow || (block == kUnit && (p.b.sparse || is_short))) return 0.9;
  if (block == kUnit) return 0.58;
  if (p.a.sparse && is_full(p.b)) return block == kSlice ? 0.18 : 0.42;
  // Against a sparse side or a short inner axis, whole tiles run well under the dense rate.
  const double rate_ratio = p.b.sparse || is_short ? 1.8 : 1;
  if (p.a.col_stride == 1) return rate_ratio * (block == kSlice ? 0.16 : 0.3);
  return rate_ratio * (block == kSlice ? 0.05 : 0.24);
}

/// Above this density of the narrow side, strips beat panels. L2 serves about as many requests of 32 bytes
/// as of 64, which halves the rate of panels whose wide side has only 16 contiguous elements per step.
double strip_density(const ProductProblem& p) {
  const int block = 1 << p.block_shift;
  if (block == kSlice) return p.a.col_stride == 1 || p.a.sparse ? 0.025 : 0.075;
  return block == kUnit ? 0.31 : 0.16;
}

/// The inner positions that a tile visits, on average.
double mean_depth(const ProductProblem& p) { return density(p.b) * static_cast<double>(p.a.cols * p.terms); }

/// Unlike count_tiles, without the numbers that stand for nothing.
double expected_tiles(const ProductProblem& p, const ProductPlan& plan) {
  if (plan.schedule != Schedule::kGathered) return static_cast<double>(count_tiles(p, plan));
  const LayoutIndex& index = p.out.index;
  const int64_t lines = lesser(index.source_nnz, index.source_batches * index.cols.lines);
  const double tiles =
      static_cast<double>(index.source_nnz << p.block_shift) / plan.wide + 0.5 * static_cast<double>(lines);
  const int pieces = p.out.block_size() / plan.narrow;
  return tiles * static_cast<double>(index.repeats * pieces);
}

ProductPlan as_strips(ProductPlan plan) {
  plan.schedule = Schedule::kStrips;
  plan.wide = kStripWide;
  plan.narrow = kStripNarrow;
  plan.producers = kMaxProducers;
  return plan;
}

bool fills_a_round(const ProductProblem& p, const ProductPlan& plan, int multiprocessors) {
  return 4 * count_tiles(p, plan) >= int64_t{3} * multiprocessors;
}

bool suits_lines(const ProductProblem& p) {
  return 1 << p.block_shift == kSlice && density(p.b) < 0.25 && p.terms == 1 && is_full(p.out);
}

/// A sparse output of a few large blocks, whose sums are too short to share among thread blocks.
bool is_tiny(const ProductProblem& p, int multiprocessors) {
  const double elements = static_cast<double>(p.batches * p.out.rows * p.out.cols);
  return p.out.block_size() >= kUnit && mean_depth(p) < 2 * kShortestPart &&
         2 * elements <= double{kMaxNarrow} * kMaxNarrow * multiprocessors && density(p.out) <= 0.25;
}

/// Whether the sm80 kernel's warps are faster at a sparse output. Gathering pays for each line, even an empty
/// one, and for each small block of a factor.
bool is_too_scattered(const ProductProblem& p) {
  const int block = p.out.block_size();
  const double share = density(p.out);
  if (block > kSlice && block < kMaxNarrow && share * static_cast<double>(p.out.rows) < 12) return true;
  if (block >= kUnit || !p.b.sparse) return false;
  if (is_full(p.b)) return share < (block == kSlice ? 0.07 : 0.05);
  return share * density(p.b) < (block == kSlice ? 0.07 : 0.01);
}

/// Takes fewer lines to a tile where that fills the last round.
ProductPlan as_lines(ProductPlan plan, const ProductProblem& p, int multiprocessors) {
  // Streaming the wide side takes as long as so many lines.
  constexpr int kStreamingLines = 22;
  plan.schedule = Schedule::kLines;
  const auto cost = [&](int lines) {
    plan.narrow = lines * kSlice;
    return ceil_div(count_tiles(p, plan), multiprocessors) * (kStreamingLines + lines);
  };
  const int best = std::ranges::min(std::views::iota(kFewestLines, kMostLines + 1), {}, cost);
  plan.narrow = best * kSlice;
  return plan;
}

/// The clusters that run at once. One of more than two must lie in a group of about 16 multiprocessors, and
/// the groups leave some over.
int resident_clusters(int size, int blocks_each, int multiprocessors) {
  constexpr int kGroup = 16;
  if (size <= 2) return blocks_each * multiprocessors / size;
  return blocks_each * kGroup / size * multiprocessors / (kGroup + 1);
}

/// With few tiles, long sums are cut into parts, and then the tiles shrink.
void fill_device(ProductPlan& plan, const ProductProblem& p, int multiprocessors) {
  const int blocks_each = plan.narrow == kMaxNarrow ? 1 : 2;
  while (plan.parts < kMaxParts && mean_depth(p) >= (plan.parts + 1) * kShortestPart &&
         expected_tiles(p, plan) <= resident_clusters(plan.parts + 1, blocks_each, multiprocessors))
    ++plan.parts;
  const auto has_room = [&] {
    return 2 * expected_tiles(p, plan) <= resident_clusters(plan.parts, 1, multiprocessors);
  };
  while (plan.narrow > 2 * kSlice && !p.b.sparse && plan.schedule == Schedule::kPanels && has_room())
    plan.narrow /= 2;
  if (plan.wide == kPanelWide && has_room()) plan.wide /= 2;
}

/// Empty if the sm80 kernels are faster. They alone can skip single blocks under kUnit on both sides, and cut
/// one line's few blocks among warps, as a tiny sparse output needs.
std::optional<ProductPlan> choose_tiles(ProductPlan plan, const ProductProblem& p, int multiprocessors,
                                        bool gathers) {
  const int block = 1 << p.block_shift;
  if (block < kUnit && !is_full(p.a)) {
    const bool is_dense_enough = density(p.a) >= 0.4 && density(p.b) >= 0.3 && density(p.out) >= 0.5;
    plan = as_strips(plan);
    plan.fills_zeros = true;
    if (is_dense_enough && fills_a_round(p, plan, multiprocessors)) return plan;
    return {};
  }
  // A short wide side leaves more room for stages.
  const auto whole_wide = static_cast<uint64_t>(round_up(p.a.rows, greater(block, kUnit)));
  plan.wide = static_cast<int>(lesser<uint64_t>(kPanelWide, std::bit_ceil(whole_wide)));
  plan.narrow = lesser(block, kMaxNarrow);
  if (gathers) {
    if (is_tiny(p, multiprocessors)) return {};
    plan.schedule = Schedule::kGathered;
  } else if (!p.b.sparse) {
    plan.narrow = static_cast<int>(
        std::bit_ceil(static_cast<uint32_t>(clamped<int64_t>(p.out.cols, kSlice, kMaxNarrow))));
  } else if (block < kMaxNarrow && is_full(p.a)) {
    if (block < kUnit && p.a.rows <= kUnit / 2 && (block > kSlice || density(p.b) < 0.3)) return {};
    if (block == kSlice && p.a.rows <= kStripWide && density(p.b) < 0.04) return {};
    ProductPlan strips = as_strips(plan);
    if (suits_lines(p) && p.a.rows > kUnit / 2) strips = as_lines(strips, p, multiprocessors);
    if (density(p.b) >= strip_density(p) && fills_a_round(p, strips, multiprocessors)) return strips;
    const int64_t tiles = count_tiles(p, plan);
    const int64_t thinnest = tiles <= 8 * multiprocessors ? kUnit : kSlice;
    if (block < kUnit && p.a.rows * block <= 32 * thinnest) return {};
    if (block == kUnit && tiles >= 8 * multiprocessors && p.a.rows >= 4 * kLongPanelWide &&
        mean_depth(p) > 4 * kShortDepth)
      plan.wide = kLongPanelWide;
  }
  fill_device(plan, p, multiprocessors);
  return plan;
}

/// Long, whole panels of kUnit are bound by L2 alone, and one deep ring draws more from it than two shallow
/// ones.
bool wants_deep_ring(const ProductPlan& plan, const ProductProblem& p) {
  return plan.schedule == Schedule::kPanels && plan.narrow == kUnit && p.b.sparse && is_full(p.a) &&
         plan.parts == 1 && p.a.rows >= kPanelWide && mean_depth(p) > 4 * kShortDepth;
}

/// With few steps per tile, finding the tiles is the bound, and more producers share that. They also hold
/// tiles back from idle thread blocks, so longer tiles get fewer.
int count_producers(const ProductPlan& plan, const ProductProblem& p, double rounds) {
  if (plan.schedule == Schedule::kStrips) return kMaxProducers;
  if (plan.parts > 1 || plan.schedule == Schedule::kLines) return 1;
  if (wants_deep_ring(plan, p)) return 2;
  const double depth = mean_depth(p);
  if (p.b.sparse && plan.narrow < kUnit) return 1;
  if (depth > kLongDepth) return plan.narrow >= kUnit && rounds > 4 ? 2 : 1;
  // Tiles of kUnit have no registers left for more than two.
  return plan.narrow != kUnit && depth <= kShortDepth ? kMaxProducers : 2;
}

/// Small tiles are bound by starting their loads, and want as many thread blocks as keep two stages.
int blocks_per_multiprocessor(const ProductPlan& plan, const ProductProblem& p) {
  if (plan.schedule == Schedule::kStrips || plan.schedule == Schedule::kLines ||
      plan.wide == kLongPanelWide || plan.narrow == kMaxNarrow || wants_deep_ring(plan, p))
    return 1;
  if (plan.narrow == kUnit || plan.producers > 1 || plan.parts > 1) return 2;
  const bool gathers_short_runs = plan.schedule == Schedule::kGathered && p.a.col_stride != 1;
  return plan.narrow == kSlice || p.b.sparse || gathers_short_runs ? 3 : 2;
}

/// Data that every multiprocessor reads is kept in both halves of L2, so under half of it is usable.
int panels_together(const ProductProblem& p, const ProductPlan& plan, int l2_bytes) {
  // A narrow side that stays in L2 is free to sweep again.
  const double narrow_bytes = density(p.b) * static_cast<double>(p.b.rows * p.b.cols) * kElementBytes;
  if (3 * narrow_bytes <= l2_bytes || plan.wide == kLongPanelWide) return 1;
  return static_cast<int>(
      clamped<int64_t>(ceil_div(l2_bytes / 4, p.a.cols * kPanelWide * kElementBytes), 2, 64));
}

/// A round of gathered tiles loads least if it covers a square of the output.
int count_zones(const ProductProblem& p, const ProductPlan& plan, int multiprocessors) {
  // Each zone looks at all tiles again.
  constexpr int kMostZones = 8;
  // With fewer for each multiprocessor, memory delivers the whole wide side in the time of a round.
  constexpr int kFewestRows = 96;
  // Pacing needs long tiles of one length. Blocks larger than a tile share their loads anyway.
  if (!is_full(p.a) || !is_full(p.b) || mean_depth(p) < 4 * kLongDepth || p.out.block_size() > plan.narrow ||
      p.out.rows < int64_t{kFewestRows} * multiprocessors) {
    return 1;
  }
  const int round_tiles = multiprocessors * plan.blocks_per_multiprocessor;
  const double area = round_tiles * plan.wide * plan.narrow / density(p.out);
  const double height = greater(std::sqrt(area), area / static_cast<double>(p.out.cols));
  const int64_t most = lesser<int64_t>(kMostZones, kMaxCoordinate / count_tiles(p, plan));
  return static_cast<int>(
      clamped<double>(static_cast<double>(p.out.rows) / height, 1, static_cast<double>(most)));
}

/// Completes the choice of tiles.
ProductPlan with_resources(ProductPlan plan, const ProductProblem& p, const DeviceFacts& device) {
  if (plan.schedule == Schedule::kRegions) return plan;
  const double rounds = std::ceil(expected_tiles(p, plan) * plan.parts / device.multiprocessors);
  plan.producers = count_producers(plan, p, rounds);
  const double depth = mean_depth(p);
  plan.takes_early = plan.producers == 1
                         ? depth <= kLongDepth
                         : plan.producers < kMaxProducers && !p.b.sparse && depth <= kShortDepth;
  plan.defers_short_tiles =
      plan.schedule == Schedule::kGathered && plan.narrow >= kUnit && depth > kLongDepth;
  plan.blocks_per_multiprocessor =
      static_cast<int>(lesser<double>(blocks_per_multiprocessor(plan, p), rounds));
  if (plan.defers_short_tiles) plan.zones = count_zones(p, plan, device.multiprocessors);
  plan.group = panels_together(p, plan, device.l2_bytes);
  return plan;
}

/// Bands and groups leave most whole tiles empty, and fill the others. `time` is that of the usual plan,
/// against the dense product's.
void offer_whole_tiles(ProductPlans& plans, const ProductProblem& p, const DeviceFacts& device, double time) {
  // The multiply-adds of about 100 microseconds, against which looking at the layout costs little.
  constexpr double kLeastWork = 3e10;
  // An empty tile takes as long as one of this depth, and the others end unevenly.
  constexpr double kSkippingDepth = 130;
  constexpr double kUnevenness = 1.25;
  // Even a band fills its tiles only in part.
  constexpr double kLeastExcess = 1.3;
  const double depth = mean_depth(p);
  const double most_tile_share = (time - kSkippingDepth / depth) / kUnevenness;
  if (!is_full(p.a) || !is_full(p.b) || most_tile_share < kLeastExcess * density(p.out) ||
      time * depth * static_cast<double>(p.batches * p.out.rows * p.out.cols) < kLeastWork) {
    return;
  }
  const auto tiles = choose_tiles({.transposed = plans.usual.transposed}, p, device.multiprocessors, false);
  if (!tiles || tiles->narrow < kMaxNarrow || count_tiles(p, *tiles) > kMaxCoordinate) return;
  plans.stand_in = with_resources(*tiles, p, device);
  plans.most_tile_share = most_tile_share;
}

}  // namespace

std::optional<ProductPlans> plan_product(const ProductProblem& problem, const DeviceFacts& device) {
  if (element_size(problem.dtype) != kElementBytes) return {};
  if (!fits_coordinates(problem.a) || !fits_coordinates(problem.b) || !fits_coordinates(problem.out))
    return {};

  const bool transposed = wide_side_is_b(problem);
  const ProductProblem p = transposed ? problem.transposed() : problem;
  const bool gathers = p.out.sparse && density(p.out) < covering_density(p);
  if (gathers && is_too_scattered(p)) return {};
  const auto regions = plan_regions({.transposed = transposed}, p, device.multiprocessors);
  const auto plan =
      regions ? regions->plan : choose_tiles({.transposed = transposed}, p, device.multiprocessors, gathers);
  if (!plan || count_tiles(p, *plan) > kMaxCoordinate) return {};
  ProductPlans plans{with_resources(*plan, p, device)};
  if (plan->schedule == Schedule::kLines) plans.stand_in = as_strips(plans.usual);
  if (regions || plan->schedule == Schedule::kGathered)
    offer_whole_tiles(plans, p, device, regions ? regions->time : density(p.out) / covering_density(p));
  return plans;
}

}  // namespace brickwork::cuda::sm90
