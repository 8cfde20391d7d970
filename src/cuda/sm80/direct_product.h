// The product for half types with a thin dense factor, or with so little work that starting a pipeline would
// take longest.
//
// Operands load straight into the registers that mma.sync reads. A thread block has one tile of the output,
// and its warps share the inner axis.
#pragma once

#include "core/problems.h"
#include "core/queue.h"
#include "cuda/common/runtime.h"

namespace brickwork::cuda::sm80 {

/// Along the inner axis: what a lane takes at a time, and what a warp does.
constexpr int kRunDepth = 8;
constexpr int kDirectStep = 4 * kRunDepth;
constexpr int kMaxDirectWarps = 16;

/// A tile is 16 x 16, 16 x 32 or 32 x 32. The smallest takes half the registers, so twice the warps are
/// resident.
constexpr int resident_direct_warps(int rows, int cols) { return rows + cols == 32 ? 32 : 16; }

/// Each has a stride of 1 along one axis.
struct DirectMatrix {
  void* data;
  /// From one matrix of the batch to the next; in a sparse output, from one block to the next.
  int64_t batch_stride;
  /// Along the other axis.
  int64_t pitch;
  int32_t rows;
  bool by_rows;
};

struct DirectProductParams {
  /// The columns of both are the inner axis. At most one of `left` and `out` is sparse.
  DirectMatrix left;
  DirectMatrix right;
  DirectMatrix out;
  ProductBias bias;
  /// Of the sparse one. `offsets` is null unless that is `left`, and `line_of` unless it is `out`.
  const int32_t* offsets;
  const int32_t* line_of;
  const int32_t* cell_of;
  const int32_t* cross_entry;
  int32_t lines;
  int block_shift;
  /// 0 if the whole batch shares one source matrix.
  int32_t lines_per_batch;
  int32_t inner;

  int tile_rows;
  int tile_cols;
  /// In a matrix of a dense output, or in a block of a sparse one.
  uint32_t tiles_down;
  uint32_t tiles_across;
  int64_t tiles;
  int warps;
};

template <DType kDType>
void launch_direct_product(const Queue& queue, const DirectProductParams& params);

/// Whether this kernel can compute the problem, and is faster at it than those of either tier.
bool suits_direct_loads(const ProductProblem& problem, const DeviceFacts& device);
void direct_product(const Queue& queue, const ProductProblem& problem);

}  // namespace brickwork::cuda::sm80
