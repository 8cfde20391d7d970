// Choosing the highest-scoring blocks of each block row.
#pragma once

#include "core/operand.h"

namespace brickwork {

/// Writes the bits of every word of `rows`: in each line, the `k` cells with the largest keys, the leftmost
/// among equals. `scores` is dense, of a float dtype, with any strides; `k` is from 0 to its columns.
struct TopkProblem {
  Operand scores;
  DType dtype = DType::kFloat32;
  int64_t batches = 1;
  int32_t k = 0;
  AxisIndex rows;

  BW_HOST_DEVICE int key_bits() const {
    if (dtype == DType::kFloat64) return 64;
    return dtype == DType::kFloat32 ? 32 : 16;
  }

  /// An integer of `key_bits()` bits that orders as the score at `offset` does, with NaN highest.
  BW_HOST_DEVICE uint64_t key(int64_t offset) const {
    uint64_t bits = 0;
    uint64_t infinity = dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
    if (dtype == DType::kFloat64) {
      bits = static_cast<const uint64_t*>(scores.data)[offset];
      infinity = 0x7ff0000000000000;
    } else if (dtype == DType::kFloat32) {
      bits = static_cast<const uint32_t*>(scores.data)[offset];
      infinity = 0x7f800000;
    } else {
      bits = static_cast<const uint16_t*>(scores.data)[offset];
    }
    const uint64_t sign = uint64_t{1} << (key_bits() - 1);
    const uint64_t magnitude = bits & (sign - 1);
    if (magnitude > infinity) return sign + infinity + 1;
    return (bits & sign) != 0 ? sign - magnitude : sign + magnitude;
  }
};

}  // namespace brickwork
