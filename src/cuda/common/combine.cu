// Element-wise arithmetic into a sparse output, a patch per thread.
#include "cuda/backend.h"
#include "cuda/common/any_type.cuh"
#include "cuda/common/patches.cuh"
#include "cuda/common/prefetch.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = kPatchThreads / 2;

template <class T>
using Shape = PatchShape<Vector<T>::kSize>;

/// Narrow unsigned integers would be promoted to signed ones, whose products overflow.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, uint32_t, Accumulator<T>>;

template <class T>
__device__ __forceinline__ Wide<T> apply(Arithmetic arithmetic, T left, T right) {
  const auto x = static_cast<Wide<T>>(left);
  const auto y = static_cast<Wide<T>>(right);
  if (arithmetic == Arithmetic::kAdd) return x + y;
  if (arithmetic == Arithmetic::kSubtract) return x - y;
  if constexpr (!std::is_integral_v<T>) {
    if (arithmetic == Arithmetic::kDivide) return x / y;
  }
  return x * y;
}

/// Vectors travel as plain words, or the compiler would give each narrow element a register.
template <class T>
__device__ __forceinline__ uint4 apply_to_vectors(Arithmetic arithmetic, const uint4& left,
                                                  const uint4& right) {
  const auto x = bits_as<Vector<T>>(left);
  const auto y = bits_as<Vector<T>>(right);
  Wide<T> results[Vector<T>::kSize];
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) results[i] = apply(arithmetic, x.at[i], y.at[i]);
  if constexpr (kIsHalf<T>) {
    return round_vector<T>(results);
  } else {
    Vector<T> narrowed;
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) narrowed.at[i] = static_cast<T>(results[i]);
    return bits_as<uint4>(narrowed);
  }
}

template <class T>
__device__ const T* find_source(const Operand& x, const Patch& patch) {
  return patch.has_inside(x, 0, 0) ? x.locate<const T>(x.matrix(patch.batch), patch.row, patch.col) : nullptr;
}

/// With `kByVectors`, the operand has vector rows or a column stride of 0.
template <bool kByVectors, class T>
__device__ __forceinline__ void load_patch(uint4 (&rows)[Shape<T>::kHeight], const Operand& x,
                                           const T* from) {
  const auto load = [&](const auto& row_at) {
#pragma unroll
    for (int i = 0; i < Shape<T>::kHeight; ++i)
      rows[i] = row_at(from + i * Shape<T>::kRowStep * x.row_stride);
  };
  const auto is_aligned = [](const T* row) { return reinterpret_cast<uintptr_t>(row) % kVectorBytes == 0; };
  if (from == nullptr) {
    load([](const T*) { return uint4{}; });
  } else if (!kByVectors && (x.col_stride != 1 || !is_aligned(from) || !is_aligned(from + x.row_stride))) {
    load([&](const T* row) {
      Vector<T> elements;
#pragma unroll
      for (int i = 0; i < elements.kSize; ++i) elements.at[i] = row[i * x.col_stride];
      return bits_as<uint4>(elements);
    });
  } else if (x.col_stride == 0) {
    load([](const T* row) { return bits_as<uint4>(Vector<T>::all(*row)); });
  } else {
    load([](const T* row) { return *reinterpret_cast<const uint4*>(row); });
  }
}

template <class T, bool kByVectors>
__global__ void __launch_bounds__(kThreads, 8)
    combine_kernel(const __grid_constant__ CombineProblem p, const Tiling tiling, const uint4* in_order) {
  constexpr int kWidth = Shape<T>::kWidth;
  if (global_thread() >= tiling.patches) return;
  // Its values are then on their way during the look-ups.
  if (in_order != nullptr) prefetch_line(in_order + global_thread() * Shape<T>::kHeight);
  const Patch patch = find_patch<Shape<T>>(p.out, tiling, global_thread());
  T* to = static_cast<T*>(p.out.data) + patch.out_offset;
  const T* x = find_source<T>(p.x, patch);
  const T* y = find_source<T>(p.y, patch);

  if (!patch.ends_inside<Shape<T>>(p.out)) {
#pragma unroll 1
    for (int i = 0; i < Shape<T>::kHeight * kWidth; ++i) {
      const int down = i / kWidth * Shape<T>::kRowStep;
      const int across = i % kWidth;
      const auto read = [&](const Operand& operand, const T* from) {
        return from == nullptr ? T{} : from[down * operand.row_stride + across * operand.col_stride];
      };
      to[down * p.out.row_stride + across] =
          patch.has_inside(p.out, down, across)
              ? static_cast<T>(apply(p.arithmetic, read(p.x, x), read(p.y, y)))
              : T{};
    }
    return;
  }
  uint4 left[Shape<T>::kHeight];
  uint4 right[Shape<T>::kHeight];
  load_patch<kByVectors>(left, p.x, x);
  load_patch<kByVectors>(right, p.y, y);
  const auto store = [&](Arithmetic arithmetic) {
#pragma unroll
    for (int i = 0; i < Shape<T>::kHeight; ++i) {
      *reinterpret_cast<uint4*>(to + i * Shape<T>::kRowStep * p.out.row_stride) =
          apply_to_vectors<T>(arithmetic, left[i], right[i]);
    }
  };
  // One branch for the patch instead of one per element.
  if (p.arithmetic == Arithmetic::kAdd) store(Arithmetic::kAdd);
  if (p.arithmetic == Arithmetic::kSubtract) store(Arithmetic::kSubtract);
  if (p.arithmetic == Arithmetic::kMultiply) store(Arithmetic::kMultiply);
  if (p.arithmetic == Arithmetic::kDivide && !std::is_integral_v<T>) store(Arithmetic::kDivide);
}

/// Whether each thread block reads the same range of `x` that it writes of `out`.
bool is_read_in_order(const Operand& x, const Operand& out) {
  return x.sparse && x.index.rows.words == out.index.rows.words && x.index.nnz() == out.index.nnz() &&
         out.index.inner_repeats == 1 && !x.stored_by_col && x.block_shift == out.block_shift &&
         x.col_stride == 1 && x.row_stride == out.row_stride && x.block_stride == out.block_stride;
}

}  // namespace

void combine(const Queue& queue, const CombineProblem& p) {
  with_any_type<false>(p.dtype, [&]<class T>() {
    const auto has_vectors = [](const Operand& x) {
      return x.col_stride == 0 || has_vector_rows(x, Vector<T>::kSize);
    };
    const Tiling tiling = tile_output<Shape<T>>(p.out, 0);
    const Operand& sparse = p.x.sparse ? p.x : p.y;
    const auto run = [&]<bool kByVectors>() {
      launch<combine_kernel<T, kByVectors>>(
          queue, ceil_div(tiling.patches, kThreads), kThreads, 0, p, tiling,
          is_read_in_order(sparse, p.out) ? static_cast<const uint4*>(sparse.data) : nullptr);
    };
    has_vectors(p.x) && has_vectors(p.y) ? run.template operator()<true>() : run.template operator()<false>();
  });
}

}  // namespace brickwork::cuda
