// The steps of building a layout, for grids so small that one thread block can take each through several.
#include <cub/block/block_scan.cuh>

#include "cuda/backend.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = SmallGrid::kMostWords / kThreads;

template <class Step>
__device__ void run_step(int64_t count, const Step& step) {
  for (int item = static_cast<int>(threadIdx.x); item < count; item += kThreads) step(item);
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ SmallGrids grids) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan_storage;
  const SmallGrid& grid = grids.at[blockIdx.x];
  if (threadIdx.x == 0) grid.source.report->not_binary = 0;
  __syncthreads();
  run_step(row_words(grid.index), WriteRowWords<const BinaryGridSource&>{grid.index, grid.source});
  run_step(word_squares(grid.index), TransposeWords{grid.index, grid.prefix});

  const int first = static_cast<int>(threadIdx.x) * kWordsPerThread;
  const auto own_words = static_cast<int>(all_words(grid.index)) - first;
  int counts[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    counts[i] = i < own_words ? static_cast<int>(grid.prefix[first + i]) : 0;
  int both_axes = 0;
  Scan(scan_storage).ExclusiveSum(counts, counts, both_axes);
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (i < own_words) grid.prefix[first + i] = counts[i];
  }
  if (threadIdx.x == 0) grid.source.report->nnz = both_axes / 2;
}

__global__ void __launch_bounds__(kThreads) index_kernel(const __grid_constant__ SmallGrids grids) {
  const SmallGrid& grid = grids.at[blockIdx.x];
  run_step(all_words(grid.index), WriteEntries{grid.index, grid.prefix});
}

}  // namespace

void count_small_grids(const Queue& queue, const SmallGrids& grids) {
  launch<count_kernel>(queue, grids.count, kThreads, 0, grids);
}

void index_small_grids(const Queue& queue, const SmallGrids& grids) {
  launch<index_kernel>(queue, grids.count, kThreads, 0, grids);
}

}  // namespace brickwork::cuda
