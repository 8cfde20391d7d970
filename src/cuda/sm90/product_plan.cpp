// Chooses how the Hopper kernel tiles a product. The thresholds are where measured rates cross, on random
// layouts of 8192 x 8192 on an H100 and an H200.
#include <bit>

#include "cuda/sm90/product_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int64_t kMaxCoordinate = int64_t{1} << 30;
/// An inner size such as attention's, where storing a tile costs more than computing it.
constexpr int kShortDepth = 128;

bool fits_coordinates(const Operand& operand) {
  return greater(greater(operand.rows, operand.cols), BatchAxis(operand).size) <= kMaxCoordinate;
}

double density(const Operand& operand) {
  if (!operand.sparse) return 1;
  const LayoutIndex& index = operand.index;
  return static_cast<double>(index.source_nnz) / static_cast<double>(index.source_batches) /
         index.rows.lines / index.cols.lines;
}

/// Dense, or with a full layout: no row of a wgmma then has to be skipped.
bool is_full(const Operand& operand) { return density(operand) == 1; }

bool wide_side_is_b(const ProductProblem& p) {
  if (p.a.sparse && p.b.sparse) return is_full(p.b) || !is_full(p.a);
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
  if (block == kSlice) return p.a.col_stride == 1 || p.a.sparse ? 0.045 : 0.09;
  return block == kUnit ? 0.3 : 0.16;
}

void choose_tiles(ProductPlan& plan, const ProductProblem& p, int multiprocessors) {
  plan.narrow = lesser(1 << p.block_shift, kMaxNarrow);
  if (p.out.sparse && density(p.out) < covering_density(p)) {
    plan.schedule = Schedule::kGathered;
  } else if (!p.b.sparse) {
    plan.narrow = static_cast<int>(
        std::bit_ceil(static_cast<uint32_t>(clamped<int64_t>(p.out.cols, kSlice, kMaxNarrow))));
    while (plan.narrow > 2 * kSlice && 2 * count_tiles(p, plan) <= multiprocessors) plan.narrow /= 2;
  } else if (is_full(p.a) && plan.narrow < kMaxNarrow && density(p.b) >= strip_density(p)) {
    plan.schedule = Schedule::kStrips;
    if (4 * count_tiles(p, plan) < int64_t{3} * multiprocessors) plan.schedule = Schedule::kPanels;
  }
}

/// The inner positions that a tile visits, on average.
double mean_depth(const ProductProblem& p) { return density(p.b) * static_cast<double>(p.a.cols * p.terms); }

/// Long, whole panels of kUnit are bound by L2 alone, and one deep ring draws more from it than two shallow
/// ones.
bool wants_deep_ring(const ProductPlan& plan, const ProductProblem& p) {
  return plan.schedule == Schedule::kPanels && plan.narrow == kUnit && p.b.sparse && !p.a.sparse &&
         p.a.rows >= kPanelWide && mean_depth(p) > 4 * kShortDepth;
}

/// With few steps per tile, finding the tiles is the bound, and more producers share that. They also hold
/// tiles back from idle thread blocks, so longer tiles get fewer.
int count_producers(const ProductPlan& plan, const ProductProblem& p) {
  if (plan.schedule == Schedule::kStrips) return kMaxProducers;
  if (wants_deep_ring(plan, p)) return 2;
  const double depth = mean_depth(p);
  if (depth > 8 * kShortDepth || (p.b.sparse && plan.narrow < kUnit)) return 1;
  const bool has_small_blocks = p.out.sparse && p.out.block_size() < plan.narrow;
  // Tiles of kUnit have no registers left for more than two.
  return plan.narrow != kUnit && depth <= kShortDepth && (plan.narrow < kUnit || has_small_blocks)
             ? kMaxProducers
             : 2;
}

/// Small tiles are bound by starting their loads, and want as many thread blocks as keep two stages.
int blocks_per_multiprocessor(const ProductPlan& plan, const ProductProblem& p) {
  if (plan.schedule == Schedule::kStrips || plan.narrow == kMaxNarrow || wants_deep_ring(plan, p)) return 1;
  if (plan.narrow == kUnit || plan.producers > 1) return 2;
  const bool gathers_short_runs = plan.schedule == Schedule::kGathered && p.a.col_stride != 1;
  return plan.narrow == kSlice || p.b.sparse || gathers_short_runs ? 3 : 2;
}

/// Data that every multiprocessor reads is kept in both halves of L2, so under half of it is usable.
int panels_together(const ProductProblem& p, int l2_bytes) {
  // A narrow side that stays in L2 is free to sweep again.
  const double narrow_bytes = density(p.b) * static_cast<double>(p.b.rows * p.b.cols) * kElementBytes;
  if (3 * narrow_bytes <= l2_bytes) return 1;
  return static_cast<int>(
      clamped<int64_t>(ceil_div(l2_bytes / 4, p.a.cols * kPanelWide * kElementBytes), 2, 64));
}

}  // namespace

std::optional<ProductPlan> plan_product(const ProductProblem& problem, const DeviceFacts& device) {
  if (element_size(problem.dtype) != kElementBytes) return {};
  if (!is_full(problem.a) && !is_full(problem.b) && (1 << problem.block_shift) < kUnit) return {};
  if (!fits_coordinates(problem.a) || !fits_coordinates(problem.b) || !fits_coordinates(problem.out))
    return {};

  ProductPlan plan{.transposed = wide_side_is_b(problem)};
  const ProductProblem p = plan.transposed ? problem.transposed() : problem;
  choose_tiles(plan, p, device.multiprocessors);
  if (count_tiles(p, plan) > kMaxCoordinate) return {};
  plan.producers = count_producers(plan, p);
  plan.blocks_per_multiprocessor = blocks_per_multiprocessor(plan, p);
  plan.group = panels_together(p, device.l2_bytes);
  return plan;
}

}  // namespace brickwork::cuda::sm90
