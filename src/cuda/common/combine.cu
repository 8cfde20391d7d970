// Element-wise arithmetic into a sparse output, a patch per thread.
#include "cuda/backend.h"
#include "cuda/common/any_type.cuh"
#include "cuda/common/patches.cuh"

namespace brickwork::cuda {
namespace {

template <class T>
using Shape = PatchShape<Vector<T>::kSize>;

template <class T>
__device__ __forceinline__ T apply(Arithmetic arithmetic, T left, T right) {
  // Narrow unsigned integers would be promoted to signed ones, whose products overflow.
  using A = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, uint32_t, Accumulator<T>>;
  const auto x = static_cast<A>(left);
  const auto y = static_cast<A>(right);
  if (arithmetic == Arithmetic::kAdd) return static_cast<T>(x + y);
  if (arithmetic == Arithmetic::kSubtract) return static_cast<T>(x - y);
  if constexpr (!std::is_integral_v<T>) {
    if (arithmetic == Arithmetic::kDivide) return static_cast<T>(x / y);
  }
  return static_cast<T>(x * y);
}

template <class T>
__device__ const T* find_source(const Operand& x, const Patch& patch) {
  return patch.has_inside(x, 0, 0) ? x.locate<const T>(x.matrix(patch.batch), patch.row, patch.col) : nullptr;
}

/// From an operand that has vector rows or a column stride of 0.
template <class T>
__device__ __forceinline__ void load_patch(Vector<T> (&rows)[Shape<T>::kHeight], const Operand& x,
                                           const T* from) {
#pragma unroll
  for (int i = 0; i < Shape<T>::kHeight; ++i) {
    const T* row = from + i * Shape<T>::kRowStep * x.row_stride;
    if (from != nullptr && x.col_stride != 0) {
      rows[i] = *reinterpret_cast<const Vector<T>*>(row);
    } else {
      rows[i] = Vector<T>::all(from == nullptr ? T{} : *row);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads)
    combine_kernel(const __grid_constant__ CombineProblem p, const Tiling tiling, bool by_vectors) {
  constexpr int kWidth = Shape<T>::kWidth;
  if (global_thread() >= tiling.patches) return;
  const Patch patch = find_patch<Shape<T>>(p.out, tiling, global_thread());
  T* to = static_cast<T*>(p.out.data) + patch.out_offset;
  const T* x = find_source<T>(p.x, patch);
  const T* y = find_source<T>(p.y, patch);

  if (!by_vectors || !patch.ends_inside<Shape<T>>(p.out)) {
#pragma unroll 1
    for (int i = 0; i < Shape<T>::kHeight * kWidth; ++i) {
      const int down = i / kWidth * Shape<T>::kRowStep;
      const int across = i % kWidth;
      const auto read = [&](const Operand& operand, const T* from) {
        return from == nullptr ? T{} : from[down * operand.row_stride + across * operand.col_stride];
      };
      to[down * p.out.row_stride + across] =
          patch.has_inside(p.out, down, across) ? apply(p.arithmetic, read(p.x, x), read(p.y, y)) : T{};
    }
    return;
  }
  Vector<T> left[Shape<T>::kHeight];
  Vector<T> right[Shape<T>::kHeight];
  load_patch(left, p.x, x);
  load_patch(right, p.y, y);
  const auto store = [&](Arithmetic arithmetic) {
#pragma unroll
    for (int i = 0; i < Shape<T>::kHeight; ++i) {
      Vector<T> row;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) row.at[j] = apply(arithmetic, left[i].at[j], right[i].at[j]);
      *reinterpret_cast<Vector<T>*>(to + i * Shape<T>::kRowStep * p.out.row_stride) = row;
    }
  };
  // One branch for the patch instead of one per element.
  if (p.arithmetic == Arithmetic::kAdd) store(Arithmetic::kAdd);
  if (p.arithmetic == Arithmetic::kSubtract) store(Arithmetic::kSubtract);
  if (p.arithmetic == Arithmetic::kMultiply) store(Arithmetic::kMultiply);
  if (p.arithmetic == Arithmetic::kDivide && !std::is_integral_v<T>) store(Arithmetic::kDivide);
}

}  // namespace

void combine(const Queue& queue, const CombineProblem& p) {
  with_any_type<false>(p.dtype, [&]<class T>() {
    const auto has_vectors = [](const Operand& x) {
      return x.col_stride == 0 || has_vector_rows(x, Vector<T>::kSize);
    };
    const Tiling tiling = tile_output<Shape<T>>(p.out, 0);
    launch<combine_kernel<T>>(queue, tiling.thread_blocks(), kPatchThreads, 0, p, tiling,
                              has_vectors(p.x) && has_vectors(p.y));
  });
}

}  // namespace brickwork::cuda
