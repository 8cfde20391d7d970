// Moves or sums whole blocks. A thread takes four vectors of one output block.
#include "cuda/backend.h"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 4;

struct Share {
  int64_t first_cell;
  int64_t position;
  /// In vectors: the size of a block, this thread's first in it, and the distance to its next.
  int64_t block_size;
  int64_t first;
  int step;

  __device__ Share(const BlockMapProblem& p, int thread_shift) : block_size(p.block_bytes / kVectorBytes) {
    const StoredBlock block = p.out.stored_block(global_thread() >> thread_shift);
    const int64_t in_block = global_thread() & ((int64_t{1} << thread_shift) - 1);
    first_cell = p.source.first_cell(block.batch, block.block_row, block.block_col);
    position = block.position;
    step = 1 << min(thread_shift, lowest_bit(kWarpSize));
    first = (in_block & -step) * kVectors + (in_block & (step - 1));
  }

  template <class V>
  __device__ V& at(void* values, int64_t block, int vector) const {
    return static_cast<V*>(values)[block * block_size + first + vector * step];
  }
};

__global__ void __launch_bounds__(kThreads)
    move_kernel(const __grid_constant__ BlockMapProblem p, int thread_shift) {
  if ((global_thread() >> thread_shift) >= p.out.index.nnz()) return;
  const Share share(p, thread_shift);
  const int64_t from = p.source.find(share.first_cell);
  uint4 loaded[kVectors] = {};
  if (from != kAbsent) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded[i] = share.at<uint4>(p.source.x.data, from, i);
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) share.at<uint4>(p.out.data, share.position, i) = loaded[i];
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ BlockMapProblem p, int thread_shift) {
  constexpr int kSize = Vector<T>::kSize;
  if ((global_thread() >> thread_shift) >= p.out.index.nnz()) return;
  const Share share(p, thread_shift);
  Accumulator<T> sums[kVectors][kSize] = {};
  for (int64_t term = 0; term < p.source.term_count; ++term) {
    const int64_t from = p.source.find(share.first_cell + p.source.terms(term));
    if (from == kAbsent) continue;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto loaded = share.at<Vector<T>>(p.source.x.data, from, i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[i][j] += static_cast<Accumulator<T>>(loaded.at[j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    share.at<uint4>(p.out.data, share.position, i) = round_vector<T>(sums[i]);
}

}  // namespace

void map_blocks(const Queue& queue, const BlockMapProblem& p) {
  const int thread_shift = lowest_bit(static_cast<uint32_t>(p.block_bytes / (kVectors * kVectorBytes)));
  const int64_t thread_blocks = ceil_div(p.out.index.nnz() << thread_shift, kThreads);
  if (p.source.term_count == 1)
    return launch<move_kernel>(queue, thread_blocks, kThreads, 0, p, thread_shift);
  with_float_type(
      p.dtype, [&]<class T>() { launch<sum_kernel<T>>(queue, thread_blocks, kThreads, 0, p, thread_shift); });
}

}  // namespace brickwork::cuda
