// Arithmetic on shapes.
#pragma once

#include <optional>

#include "brickwork/types.h"
#include "core/arithmetic.h"

namespace brickwork {

/// All but the last two axes.
inline Dims batch_of(const Dims& shape) { return {shape.begin(), shape.end() - 2}; }

inline Dims with_matrix(Dims batch, int64_t rows, int64_t cols) {
  batch.push_back(rows);
  batch.push_back(cols);
  return batch;
}

inline Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= greater<int64_t>(shape[axis], 1);
  }
  return strides;
}

/// `shape` with ones in front, up to `rank` axes.
inline Dims padded_to(const Dims& shape, int rank) {
  Dims result;
  for (int axis = shape.rank(); axis < rank; ++axis) result.push_back(1);
  for (const int64_t size : shape) result.push_back(size);
  return result;
}

/// The common shape under NumPy's rules, if there is one.
inline std::optional<Dims> broadcast(const Dims& a, const Dims& b) {
  Dims result = padded_to(a, b.rank());
  for (int axis = -1; axis >= -b.rank(); --axis) {
    if (result[axis] == 1) result[axis] = b[axis];
    if (b[axis] != 1 && b[axis] != result[axis]) return std::nullopt;
  }
  return result;
}

inline bool broadcasts_to(const Dims& from, const Dims& to) { return broadcast(from, to) == to; }

}  // namespace brickwork
