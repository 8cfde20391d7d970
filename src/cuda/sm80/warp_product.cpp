#include "cuda/sm80/warp_product.h"

#include <cmath>

#include "cuda/common/density.h"
#include "cuda/sm80/product.h"

namespace brickwork::cuda::sm80 {
namespace {

constexpr int kSmallestBlock = 16;
constexpr int kSwizzleBytes = 128;
/// In a thread block, if each has a tile of its own.
constexpr int kLoneWarps = 4;
constexpr int kResidentWarps = 16;
/// For a warp to pay for finding its tile.
constexpr double kFewestSteps = 4;

bool wide_side_is_b(const ProductProblem& p) {
  if (p.a.sparse != p.b.sparse) return p.a.sparse;
  return p.out.col_stride == 1;
}

int64_t count_tiles(const WarpProductParams& params, int64_t batches) {
  if (!params.out.sparse) return Dims{batches, params.order.rows, params.order.cols}.product();
  return Dims{params.groups, params.out.index.repeats, params.out.block_size() / params.tile_narrow}
      .product();
}

double mean_steps(const ProductProblem& p, int piece) {
  return density(p.b) * static_cast<double>(p.a.cols * p.terms) / piece;
}

/// A second round of warps costs less than waiting for the longest line.
int count_parts(const ProductProblem& p, const WarpProductParams& params, int piece,
                const DeviceFacts& device) {
  const double steps = mean_steps(p, piece);
  const int64_t resident = int64_t{kResidentWarps} * device.multiprocessors;
  int parts = 1;
  while (parts < kMaxWarpParts && steps >= 2 * parts * kFewestSteps &&
         2 * parts * params.warp_bytes <= device.shared_bytes_per_block &&
         params.tiles * 2 * parts <= (2 * parts > kLoneWarps ? resident / 2 : 4 * resident)) {
    parts *= 2;
  }
  return parts;
}

/// As many as are resident in one round, if they save more than the second launch costs.
int count_slices(const WarpProductParams& params, double steps, const DeviceFacts& device) {
  constexpr double kJoiningSteps = 16;
  if (params.parts == 1) return 1;
  const int64_t blocks_each = lesser(kResidentWarps / params.parts,
                                     device.shared_bytes_per_block / (params.parts * params.warp_bytes));
  const double own_steps = steps / params.parts;
  const int64_t room = blocks_each * device.multiprocessors / params.tiles;
  const double slices = lesser(static_cast<double>(room), std::floor(own_steps / kFewestSteps));
  return slices > 1 && own_steps - own_steps / slices > kJoiningSteps ? static_cast<int>(slices) : 1;
}

WarpProductParams make_params(const ProductProblem& p, const DeviceFacts& device) {
  const int element_bytes = element_size(p.dtype);
  const int narrow = 1 << p.block_shift == kSmallestBlock ? kSmallestBlock : 2 * kSmallestBlock;
  const int piece = piece_size(narrow, element_bytes);
  const auto pieces = static_cast<int>(ceil_div(lesser<int64_t>(p.out.rows, kWarpWide), piece));
  const int wide = pieces * piece;
  const auto rows = static_cast<uint32_t>(ceil_div(p.out.rows, wide));
  const int64_t together = ceil_div(device.l2_bytes / 4, p.a.cols * wide * element_bytes);
  const int stages_bytes = warp_stages(piece, element_bytes) * (narrow + wide) * piece * element_bytes;
  const int sums_bytes = pieces * narrow * (piece + kSumsPadding) * int{sizeof(float)};
  WarpProductParams params{
      .wide = p.a,
      .narrow = p.b.transposed(),
      .out = p.out,
      .bias = p.bias,
      .terms = p.terms,
      .block_shift = p.block_shift,
      .tile_narrow = narrow,
      .wide_pieces = pieces,
      .order = {rows, static_cast<uint32_t>(ceil_div(p.out.cols, narrow)),
                static_cast<uint32_t>(lesser<int64_t>(round_up(together, kLoneWarps), rows))},
      .groups = static_cast<uint32_t>(ceil_div(p.out.index.source_nnz << p.block_shift, wide)),
      .warp_bytes = static_cast<int>(round_up(greater(stages_bytes, sums_bytes), kSwizzleBytes))};
  params.tiles = count_tiles(params, p.batches);
  params.parts = count_parts(p, params, piece, device);
  params.warps = params.parts > 1 ? params.parts : kLoneWarps;
  params.slices = count_slices(params, mean_steps(p, piece), device);
  const int workers = params.slices * params.parts;
  params.cuts = static_cast<int>(greater<int64_t>(workers / p.terms, 1));
  params.term_groups = workers / params.cuts;
  return params;
}

/// The kernel counts rows in 31 bits, and a matrix's vectors and its tiles in 32.
bool fits_counters(const Operand& operand, int64_t batches) {
  constexpr int64_t kMaxSide = int64_t{1} << 30;
  constexpr double kMaxElements = 0x1p33;
  const auto times = [](int64_t x, int64_t y) { return static_cast<double>(x) * static_cast<double>(y); };
  const double elements =
      operand.sparse ? times(operand.index.nnz(), operand.block_stride)
                     : times(operand.rows, operand.row_stride) + times(operand.cols, operand.col_stride);
  return greater(operand.rows, operand.cols) <= kMaxSide && elements <= kMaxElements &&
         (operand.sparse || times(batches, ceil_div(operand.rows, kSmallestBlock) *
                                               ceil_div(operand.cols, kSmallestBlock)) <= kMaxSide);
}

/// Below this share of the dense product's work, warps beat whole tiles. Measured on an H100 and an H200.
double crossing_density(const ProductProblem& p) {
  const int block = 1 << p.block_shift;
  const bool is_smallest = block == kSmallestBlock;
  if (block >= kTile) return 0;
  if (p.dtype != DType::kFloat32) {
    if (block > 2 * kSmallestBlock) return 0.12;
    return is_smallest && (is_full(p.a) || is_full(p.b)) ? 0.2 : 0.3;
  }
  if (is_smallest) return p.allow_tf32 ? 0.35 : 0.6;
  if (p.out.sparse) return 0.5;
  if (block > 2 * kSmallestBlock) return p.allow_tf32 ? 0.05 : 0.12;
  return p.allow_tf32 ? 0.33 : 0.45;
}

}  // namespace

bool suits_warps(const ProductProblem& p, const DeviceFacts& device) {
  if (p.dtype == DType::kFloat64) return false;
  if (!fits_counters(p.a, 1) || !fits_counters(p.b, 1) || !fits_counters(p.out, p.batches)) return false;
  const bool is_thin = lesser(p.out.rows, p.out.cols) <= kTile / 4;
  const int64_t whole_tiles =
      Dims{p.batches, ceil_div(p.out.rows, kTile), ceil_div(p.out.cols, kTile)}.product();
  const double busy_tiles =
      static_cast<double>(whole_tiles) * (p.out.block_size() >= kTile ? density(p.out) : 1);
  // One tile of plain FMAs leaves its multiprocessor waiting for latencies.
  const bool is_exact = p.dtype == DType::kFloat32 && !p.allow_tf32;
  return is_thin || 2 * busy_tiles <= (is_exact ? 3 : 1) * device.multiprocessors ||
         density(p.a) * density(p.b) * density(p.out) < crossing_density(p);
}

bool has_few_long_sums(const ProductProblem& p) {
  // Fitted to an H200. Warps start sooner than a cluster, but load more for each sum.
  constexpr double kFewSums = 48e3;
  constexpr double kFewProducts = 1e8;
  const double depth = lesser(density(p.a), density(p.b)) * static_cast<double>(p.a.cols * p.terms);
  const auto sums = static_cast<double>(p.batches * p.out.rows * p.out.cols);
  if (p.out.sparse) return depth >= 32768 && sums <= kFewSums / 2;
  return depth >= 2048 && sums <= kFewSums + kFewProducts / depth;
}

void warp_product(const Queue& queue, const ProductProblem& problem) {
  WarpProductParams params =
      make_params(wide_side_is_b(problem) ? problem.transposed() : problem, device_facts(queue.device.index));
  const auto run = [&] {
    with_precision(problem.dtype, problem.allow_tf32, [&]<Precision kPrecision>() {
      if constexpr (kPrecision != Precision::kFloat64) launch_warp_product<kPrecision>(queue, params);
    });
  };
  if (params.slices == 1) return run();
  const Buffer sums =
      queue.allocate(params.tiles * params.slices * kWarpWide * params.tile_narrow * sizeof(float));
  params.slice_sums = sums.get();
  run();
  params.terms = 0;
  run();
}

}  // namespace brickwork::cuda::sm80
