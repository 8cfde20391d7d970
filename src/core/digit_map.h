// From a flat number to an offset, digit by digit: what broadcasting and reshaping come down to.
#pragma once

#include "brickwork/types.h"
#include "core/arithmetic.h"

namespace brickwork {

template <int kMaxRank>
struct DigitMap {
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

  BW_HOST_DEVICE int64_t operator()(int64_t number) const {
    if (rank <= 1) return number * strides[0];
    int64_t offset = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t rest = number / sizes[axis];
      offset += (number - rest * sizes[axis]) * strides[axis];
      number = rest;
    }
    return offset;
  }
};

/// From a problem's batch number to an offset in one operand.
using BatchMap = DigitMap<Dims::kMaxRank - 2>;

}  // namespace brickwork
