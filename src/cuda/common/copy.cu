// Copies between block views, a patch per thread.
#include "cuda/backend.h"
#include "cuda/common/patches.cuh"
#include "cuda/common/pick_blocks.h"

namespace brickwork::cuda {
namespace {

template <class Shape, class E>
__device__ void copy_edge_patch(const CopyProblem& p, const Patch& patch, const E* from, E* to) {
#pragma unroll 1
  for (int i = 0; i < Shape::kHeight * Shape::kWidth; ++i) {
    const int down = i / Shape::kWidth * Shape::kRowStep;
    const int across = i % Shape::kWidth;
    E value{};
    if (patch.has_inside(p.out, down, across)) {
      const bool stored = from != nullptr && patch.has_inside(p.x, down, across);
      value = stored ? from[down * p.x.row_stride + across * p.x.col_stride]
                     : *reinterpret_cast<const E*>(p.fill);
    } else if (!p.out.sparse) {
      continue;
    }
    to[down * p.out.row_stride + across * p.out.col_stride] = value;
  }
}

template <class E, class Shape, bool kReadsVectors>
__global__ void __launch_bounds__(2 * kPatchThreads)
    copy_kernel(const __grid_constant__ CopyProblem p, const Tiling tiling) {
  using Row = Vector<E, Shape::kWidth>;
  if (global_thread() >= tiling.patches) return;
  const Patch patch = find_patch<Shape>(p.out, tiling, global_thread());
  E* to = static_cast<E*>(p.out.data) + patch.out_offset;
  const E* from = patch.has_inside(p.x, 0, 0)
                      ? p.x.locate<const E>(p.x.matrix(patch.batch), patch.row, patch.col)
                      : nullptr;
  if (!patch.ends_inside<Shape>(p.out) || (from != nullptr && !patch.ends_inside<Shape>(p.x))) {
    copy_edge_patch<Shape>(p, patch, from, to);
    return;
  }

  const int64_t to_step = Shape::kRowStep * p.out.row_stride;
  if (from == nullptr) {
    const Row fill = *reinterpret_cast<const Row*>(p.fill);
#pragma unroll
    for (int i = 0; i < Shape::kHeight; ++i) *reinterpret_cast<Row*>(to + i * to_step) = fill;
    return;
  }
  const int64_t from_step = Shape::kTransposing ? p.x.col_stride : Shape::kRowStep * p.x.row_stride;
  if (!Shape::kTransposing && p.x.col_stride == 0) {
#pragma unroll
    for (int i = 0; i < Shape::kHeight; ++i)
      *reinterpret_cast<Row*>(to + i * to_step) = Row::all(from[i * from_step]);
    return;
  }
  Row loaded[Shape::kHeight];
#pragma unroll
  for (int i = 0; i < Shape::kHeight; ++i) {
    if constexpr (kReadsVectors) {
      loaded[i] = *reinterpret_cast<const Row*>(from + i * from_step);
    } else {
#pragma unroll
      for (int j = 0; j < Shape::kWidth; ++j) loaded[i].at[j] = from[i * from_step + j];
    }
  }
#pragma unroll
  for (int i = 0; i < Shape::kHeight; ++i) {
    Row row = loaded[i];
    if constexpr (Shape::kTransposing) {
#pragma unroll
      for (int j = 0; j < Shape::kWidth; ++j) row.at[j] = loaded[j].at[i];
    }
    *reinterpret_cast<Row*>(to + i * to_step) = row;
  }
}

template <class E, class Shape, bool kReadsVectors = true>
void launch_copy(const Queue& queue, const CopyProblem& p) {
  const Tiling tiling = tile_output<Shape>(p.out, p.batches);
  // Narrow blocks read fragments of each row, and DRAM does better if it is asked for more of them at once.
  const bool reads_fragments = !p.x.sparse && p.out.sparse && p.out.block_size() * sizeof(E) <= 64;
  const bool prefers_few = !p.out.sparse || (Shape::kTransposing && p.out.block_size() <= 2 * kCell);
  const int threads = reads_fragments ? 2 * kPatchThreads : prefers_few ? kPatchThreads / 2 : kPatchThreads;
  launch<copy_kernel<E, Shape, kReadsVectors>>(queue, ceil_div(tiling.patches, threads), threads, 0, p,
                                               tiling);
}

}  // namespace

void copy(const Queue& queue, const CopyProblem& p) {
  if (pick_whole_blocks(queue, p)) return;
  with_word_type(p.element_bytes, [&]<class E>() {
    constexpr int kWidth = Vector<E>::kSize;
    if constexpr (kWidth > 1) {
      if (has_vector_rows(p.out, kWidth)) {
        if (p.x.col_stride == 0 || has_vector_rows(p.x, kWidth)) {
          // Two look-ups in small blocks take so long that a thread must bring more bytes for them.
          if (p.x.sparse && p.x.block_size() == kCell && p.out.sparse)
            return launch_copy<E, PatchShape<kWidth, false, 8>>(queue, p);
          return launch_copy<E, PatchShape<kWidth>>(queue, p);
        }
        if (p.x.col_stride == 1) return launch_copy<E, PatchShape<kWidth>, false>(queue, p);
        // A square of bytes would not fit the registers.
        constexpr int kSide = lesser(kWidth, 8);
        if (has_vector_rows(p.x.transposed(), kSide))
          return launch_copy<E, PatchShape<kSide, true>>(queue, p);
      }
    }
    launch_copy<E, PatchShape<1, false, sizeof(E) <= 4 ? kCell : 4>>(queue, p);
  });
}

}  // namespace brickwork::cuda
