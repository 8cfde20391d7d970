#include "cuda/sm80/direct_product.h"

#include <bit>

#include "cuda/common/density.h"

namespace brickwork::cuda::sm80 {
namespace {

constexpr int kSmallSide = 16;
constexpr int kLargeSide = 32;
constexpr int kElementBytes = 2;

/// With a sparse factor on the left, or a sparse output whose values follow its rows.
ProductProblem turned_for_kernel(const ProductProblem& p) {
  return p.b.sparse || p.out.stored_by_col ? p.transposed() : p;
}

/// The kernel counts in 32 bits, and finds a matrix of a batch by one multiplication.
bool is_simple(const Operand& operand) {
  constexpr int64_t kMaxSide = int64_t{1} << 29;
  return greater(operand.rows, operand.cols) <= kMaxSide && operand.batch.rank <= 1;
}

bool can_compute(const ProductProblem& p) {
  // Loads are never cut.
  const auto has_whole_loads = [](const Operand& x) {
    return x.sparse || x.col_stride == 1 || x.rows % 4 == 0;
  };
  if (p.terms != 1 || p.b.sparse || (p.a.sparse && p.out.sparse) || p.a.cols % kRunDepth != 0) return false;
  if (p.out.index.repeats != 1 || (p.a.index.repeats != 1 && p.a.index.source_batches != 1)) return false;
  return is_simple(p.a) && is_simple(p.b) && is_simple(p.out) && has_whole_loads(p.a) &&
         has_whole_loads(p.b.transposed());
}

DirectMatrix describe(const Operand& operand) {
  const bool by_rows = operand.col_stride == 1;
  return {operand.data, operand.batch.strides[0], by_rows ? operand.row_stride : operand.col_stride,
          static_cast<int32_t>(operand.rows), by_rows};
}

double mean_depth(const ProductProblem& p) { return density(p.a) * static_cast<double>(p.a.cols); }

void cut_into_tiles(DirectProductParams& params, const ProductProblem& p, int tile_rows) {
  const int block = p.out.block_size();
  params.tile_rows = tile_rows;
  params.tiles_down = static_cast<uint32_t>(ceil_div(p.out.sparse ? block : p.out.rows, tile_rows));
  params.tiles_across = static_cast<uint32_t>(ceil_div(p.out.sparse ? block : p.out.cols, params.tile_cols));
  params.tiles =
      Dims{p.out.sparse ? p.out.index.nnz() : p.batches, params.tiles_down, params.tiles_across}.product();
}

/// As many as are resident in one round, if each then has two steps.
int count_warps(const DirectProductParams& params, double depth, int multiprocessors) {
  const int64_t resident =
      int64_t{resident_direct_warps(params.tile_rows, params.tile_cols)} * multiprocessors;
  const auto busy = static_cast<int64_t>(depth / (2 * kDirectStep));
  const int64_t wanted =
      clamped<int64_t>(lesser(resident / params.tiles, busy), busy >= 8 ? 4 : 2, kMaxDirectWarps);
  return static_cast<int>(std::bit_floor(static_cast<uint32_t>(wanted)));
}

DirectProductParams make_params(const ProductProblem& p, int multiprocessors) {
  const LayoutIndex& index = p.a.sparse ? p.a.index : p.out.index;
  DirectProductParams params{.left = describe(p.a),
                             .right = describe(p.b.transposed()),
                             .out = describe(p.out),
                             .bias = p.bias,
                             .offsets = p.a.sparse ? index.rows.offsets : nullptr,
                             .line_of = p.out.sparse ? index.rows.line_of : nullptr,
                             .cell_of = index.rows.cell_of,
                             .cross_entry = index.rows.cross_entry,
                             .lines = index.rows.lines,
                             .block_shift = p.block_shift,
                             .inner = static_cast<int32_t>(p.a.cols)};
  if (p.out.sparse) params.out.batch_stride = p.out.block_stride;
  if (p.a.sparse) {
    // So far the stride counts matrices of the layout.
    const int64_t step = params.left.batch_stride;
    params.lines_per_batch = index.repeats == 1 ? static_cast<int32_t>(step * index.rows.lines) : 0;
    params.left.batch_stride = index.repeats == 1 ? 0 : step * index.source_nnz * p.a.block_stride;
  }
  const bool has_small_blocks = 1 << p.block_shift == kSmallSide;
  params.tile_cols = p.out.cols <= kSmallSide || (p.out.sparse && has_small_blocks) ? kSmallSide : kLargeSide;
  cut_into_tiles(params, p, has_small_blocks ? kSmallSide : params.tile_cols);
  if (2 * params.tiles <= multiprocessors) cut_into_tiles(params, p, kSmallSide);
  params.warps = count_warps(params, mean_depth(p), multiprocessors);
  return params;
}

/// Whether it ends before a kernel with a pipeline is well under way. The costs are fitted to an H200.
bool is_brief(const DirectProductParams& params, const ProductProblem& p, int multiprocessors) {
  constexpr double kTileBytes = 12e3;
  // For each factor whose runs must be put together.
  constexpr double kTurningCost = 1.22;
  const double bytes = kTileBytes + mean_depth(p) * (params.tile_rows + params.tile_cols) * kElementBytes;
  const double factor = (params.left.by_rows ? 1 : kTurningCost) * (params.right.by_rows ? 1 : kTurningCost);
  // The other kernels are slowest with small blocks in the output, and fastest with large ones in a factor.
  const double most_bytes = p.out.block_size() == kSmallSide ? 60e6
                            : p.a.block_size() > kLargeSide  ? 30e6
                                                             : 40e6;
  return factor * bytes * static_cast<double>(greater<int64_t>(params.tiles, multiprocessors)) <= most_bytes;
}

/// Whether the dense factor is too thin for other kernels to gain from sharing its loads.
bool is_thin(const DirectProductParams& params, const ProductProblem& p, int multiprocessors) {
  constexpr int kShortestDepth = 256;
  if (!p.a.sparse || mean_depth(p) < kShortestDepth || params.tiles > INT32_MAX) return false;
  const int block = p.a.block_size();
  // Hopper's kernel cuts the long sums of large blocks among several thread blocks.
  if (block > kLargeSide && 2 * params.tiles < multiprocessors) return false;
  if (!params.left.by_rows || !params.right.by_rows) return p.out.cols <= (block == kSmallSide ? 32 : 16);
  return p.out.cols <= (block == kSmallSide ? 128 : block == kLargeSide ? 64 : 32);
}

}  // namespace

bool suits_direct_loads(const ProductProblem& problem, const DeviceFacts& device) {
  if (element_size(problem.dtype) != kElementBytes) return false;
  const ProductProblem p = turned_for_kernel(problem);
  if (!can_compute(p)) return false;
  const DirectProductParams params = make_params(p, device.multiprocessors);
  return is_brief(params, p, device.multiprocessors) || is_thin(params, p, device.multiprocessors);
}

void direct_product(const Queue& queue, const ProductProblem& problem) {
  const DirectProductParams params =
      make_params(turned_for_kernel(problem), device_facts(queue.device.index).multiprocessors);
  problem.dtype == DType::kFloat16 ? launch_direct_product<DType::kFloat16>(queue, params)
                                   : launch_direct_product<DType::kBFloat16>(queue, params);
}

}  // namespace brickwork::cuda::sm80
