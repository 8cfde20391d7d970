// DRAM does best if the loads under way lie close together. That takes few of them for each thread, and so
// leaves no time for the arithmetic of a patch.
#include "cuda/common/pick_blocks.h"

#include "cuda/common/patches.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kThreadVectors = 2;
/// Narrower blocks are faster in patches.
constexpr int kNarrowestBytes = 64;

/// Sizes count vectors.
struct Picking {
  const uint4* from;
  uint4* to;
  const int32_t* line_of;
  const int32_t* cell_of;
  int64_t row_stride;
  /// A multiple of what a warp takes.
  int64_t vectors;
  int height_shift;
  int width_shift;
};

__global__ void __launch_bounds__(kThreads) pick_kernel(const Picking p) {
  const int64_t first = (global_thread() - lane_id()) * kThreadVectors + lane_id();
  if (first >= p.vectors) return;
  const int64_t block = first >> (p.height_shift + p.width_shift);
  const uint4* corner = p.from + (int64_t{p.line_of[block]} << p.height_shift) * p.row_stride +
                        (int64_t{p.cell_of[block]} << p.width_shift);
  uint4 loaded[kThreadVectors];
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    const auto vector = static_cast<uint32_t>(first) + i * kWarpSize;
    loaded[i] = corner[(vector >> p.width_shift & low_bits(p.height_shift)) * p.row_stride +
                       (vector & low_bits(p.width_shift))];
  }
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) p.to[first + i * kWarpSize] = loaded[i];
}

}  // namespace

bool pick_whole_blocks(const Queue& queue, const CopyProblem& p) {
  const Operand& x = p.x;
  const Operand& out = p.out;
  const int block = out.block_size();
  const int width = kVectorBytes / p.element_bytes;
  if (x.sparse || !out.sparse || out.stored_by_col || out.index.repeats != 1 ||
      block * p.element_bytes < kNarrowestBytes) {
    return false;
  }
  const bool is_whole = x.rows == out.rows && x.cols == out.cols && (x.rows | x.cols) % block == 0;
  const bool is_even = p.batches == 1 || (x.batch.rank == 1 && x.batch.strides[0] == x.rows * x.row_stride);
  const bool is_contiguous = out.row_stride == block && out.block_stride == int64_t{block} * block;
  if (!is_whole || !is_even || !is_contiguous || !has_vector_rows(x, width) || !has_vector_rows(out, width))
    return false;
  const Picking picking{static_cast<const uint4*>(x.data),
                        static_cast<uint4*>(out.data),
                        out.index.rows.line_of,
                        out.index.rows.cell_of,
                        x.row_stride / width,
                        out.index.nnz() * out.block_stride / width,
                        out.block_shift,
                        lowest_bit(block / width)};
  launch<pick_kernel>(queue, ceil_div(picking.vectors, kThreads * kThreadVectors), kThreads, 0, picking);
  return true;
}

}  // namespace brickwork::cuda
