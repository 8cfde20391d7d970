// Moves or sums whole blocks. A thread takes a few vectors of one output block.
#include "cuda/backend.h"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kUsualVectors = 4;

struct BlockOrder {
  /// The logarithm of the threads per block.
  int thread_shift;
  /// The output is swept in this many parts at once. Where it repeats its whole input, the copies of a block
  /// are then written together, and the input comes from DRAM once.
  int64_t parts;
  int64_t part_blocks;

  BlockOrder(const BlockMapProblem& p, int vectors)
      : thread_shift(lowest_bit(static_cast<uint32_t>(p.block_bytes / (vectors * kVectorBytes)))) {
    const CellMap& cells = p.source.cells;
    const bool repeats = cells.rank > 0 && cells.strides[cells.rank - 1] == 0;
    parts = repeats ? lesser(cells.sizes[cells.rank - 1], p.out.index.nnz()) : 1;
    part_blocks = ceil_div(p.out.index.nnz(), parts);
  }

  int64_t thread_blocks() const { return ceil_div(parts * part_blocks << thread_shift, kThreads); }

  /// This thread's block, or a number past the last.
  __device__ int64_t block() const {
    const int64_t turn = global_thread() >> thread_shift;
    return parts == 1 || turn >= parts * part_blocks ? turn : turn % parts * part_blocks + turn / parts;
  }
};

template <int kVectors>
struct Share {
  int64_t first_cell;
  int64_t position;
  /// In vectors: the size of a block, this thread's first in it, and the distance to its next.
  int64_t block_size;
  int64_t first;
  int step;

  __device__ Share(const BlockMapProblem& p, const BlockOrder& order)
      : block_size(p.block_bytes / kVectorBytes) {
    const StoredBlock block = p.out.stored_block(order.block());
    const int64_t in_block = global_thread() & ((int64_t{1} << order.thread_shift) - 1);
    first_cell = p.source.first_cell(block.batch, block.block_row, block.block_col);
    position = block.position;
    step = 1 << min(order.thread_shift, lowest_bit(kWarpSize));
    first = (in_block & -step) * kVectors + (in_block & (step - 1));
  }

  template <class V>
  __device__ V& at(void* values, int64_t block, int vector) const {
    return static_cast<V*>(values)[block * block_size + first + vector * step];
  }
};

template <int kVectors>
__global__ void __launch_bounds__(kThreads)
    move_kernel(const __grid_constant__ BlockMapProblem p, const BlockOrder order) {
  if (order.block() >= p.out.index.nnz()) return;
  const Share<kVectors> share(p, order);
  const int64_t from = p.source.find(share.first_cell);
  uint4 loaded[kVectors] = {};
  if (from != kAbsent) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded[i] = share.template at<uint4>(p.source.x.data, from, i);
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) share.template at<uint4>(p.out.data, share.position, i) = loaded[i];
}

template <class T, int kVectors>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ BlockMapProblem p, const BlockOrder order) {
  constexpr int kSize = Vector<T>::kSize;
  if (order.block() >= p.out.index.nnz()) return;
  const Share<kVectors> share(p, order);
  Accumulator<T> sums[kVectors][kSize] = {};
  for (int64_t term = 0; term < p.source.term_count; ++term) {
    const int64_t from = p.source.find(share.first_cell + p.source.terms(term));
    if (from == kAbsent) continue;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto loaded = share.template at<Vector<T>>(p.source.x.data, from, i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[i][j] += static_cast<Accumulator<T>>(loaded.at[j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    share.template at<uint4>(p.out.data, share.position, i) = round_vector<T>(sums[i]);
}

template <auto kKernel, int kVectors>
void launch_map(const Queue& queue, const BlockMapProblem& p) {
  const BlockOrder order(p, kVectors);
  launch<kKernel>(queue, order.thread_blocks(), kThreads, 0, p, order);
}

}  // namespace

void map_blocks(const Queue& queue, const BlockMapProblem& p) {
  constexpr int kLargestSmallBlock = 8 << 10;
  const int64_t read = p.source.x.index.nnz();
  if (p.source.term_count != 1) {
    with_float_type(p.dtype,
                    [&]<class T>() { launch_map<sum_kernel<T, kUsualVectors>, kUsualVectors>(queue, p); });
  } else if (p.out.index.nnz() >= (p.block_bytes <= kLargestSmallBlock ? read + 1 : 2 * read)) {
    // With more to write than to read, finding the blocks would set the pace.
    launch_map<move_kernel<2 * kUsualVectors>, 2 * kUsualVectors>(queue, p);
  } else {
    launch_map<move_kernel<kUsualVectors>, kUsualVectors>(queue, p);
  }
}

}  // namespace brickwork::cuda
