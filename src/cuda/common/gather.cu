#include "cuda/backend.h"
#include "cuda/common/indexed_patch.cuh"

namespace brickwork::cuda {
namespace {

template <class E, bool kAlongBatch>
__global__ void __launch_bounds__(kPatchThreads, sizeof(E) <= 8 ? 3 : 1)
    gather_kernel(const __grid_constant__ IndexedProblem p, const Tiling tiling) {
  if (global_thread() >= tiling.patches) return;
  const IndexedPatch<kAlongBatch> patch(p, tiling);
  Vector<E, IndexedShape::kWidth> rows[IndexedShape::kHeight] = {};
#pragma unroll
  for (int i = 0; i < IndexedShape::kHeight; ++i) {
#pragma unroll
    for (int j = 0; j < IndexedShape::kWidth; ++j) {
      if (patch.targets[i][j] >= 0) rows[i].at[j] = static_cast<const E*>(p.table.data)[patch.targets[i][j]];
    }
  }
#pragma unroll
  for (int i = 0; i < IndexedShape::kHeight; ++i) patch.template row_in<E>(p.elements, i) = rows[i];
}

}  // namespace

void gather(const Queue& queue, const IndexedProblem& p) {
  with_indexed_patches(p, [&]<bool kAlongBatch>(const Tiling& tiling) {
    with_word_type(element_size(p.dtype), [&]<class E>() {
      launch<gather_kernel<E, kAlongBatch>>(queue, tiling.thread_blocks(), kPatchThreads, 0, p, tiling);
    });
  });
}

}  // namespace brickwork::cuda
