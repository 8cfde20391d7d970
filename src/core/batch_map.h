// Broadcasting: from a problem's flat batch number to an offset in one operand.
#pragma once

#include "brickwork/types.h"
#include "core/arithmetic.h"

namespace brickwork {

struct BatchMap {
  static constexpr int kMaxRank = Dims::kMaxRank - 2;

  /// Axes run from the fastest to the slowest.
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  /// Adds a slower axis, merging it with the last where possible, so that most maps need no division.
  void add_axis(int64_t size, int64_t stride) {
    if (size == 1) return;
    if (rank > 0 && stride == sizes[rank - 1] * strides[rank - 1]) {
      sizes[rank - 1] *= size;
      return;
    }
    sizes[rank] = size;
    strides[rank++] = stride;
  }

  BW_HOST_DEVICE int64_t operator()(int64_t batch) const {
    if (rank <= 1) return batch * strides[0];
    int64_t offset = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t rest = batch / sizes[axis];
      offset += (batch - rest * sizes[axis]) * strides[axis];
      batch = rest;
    }
    return offset;
  }
};

}  // namespace brickwork
