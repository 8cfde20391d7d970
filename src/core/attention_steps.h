// The steps around the attention kernels, for bias and relative terms.
#pragma once

#include <cmath>

#include "core/attention_problem.h"

namespace brickwork {

#ifdef __CUDACC__
__device__ inline float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline uint16_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#define BW_STEP __device__
#else
#ifdef __aarch64__
// GCC has _Float16 there only from version 13 on.
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif
inline float half_to_float(uint16_t bits) { return static_cast<float>(std::bit_cast<HostHalf>(bits)); }
inline uint16_t float_to_half(float value) { return std::bit_cast<uint16_t>(static_cast<HostHalf>(value)); }
#define BW_STEP
#endif

/// Numbers of a float dtype that is known at run time, by their flat index.
struct Floats {
  void* data;
  DType dtype;
  DigitMap<4> offset_of;

  BW_STEP double load(int64_t offset) const {
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[offset];
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
    const uint16_t bits = static_cast<const uint16_t*>(data)[offset];
    return dtype == DType::kFloat16 ? half_to_float(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
  }

  /// Adds the numbers at `offsets` plus `shift`. One branch on the dtype lets their loads overlap.
  template <int kCount>
  BW_STEP void add_to(double (&sums)[kCount], const int64_t (&offsets)[kCount], int64_t shift) const {
    const auto add_as = [&](DType known) {
      for (int i = 0; i < kCount; ++i) sums[i] += Floats{data, known}.load(offsets[i] + shift);
    };
    if (dtype == DType::kFloat64) add_as(DType::kFloat64);
    if (dtype == DType::kFloat32) add_as(DType::kFloat32);
    if (dtype == DType::kFloat16) add_as(DType::kFloat16);
    if (dtype == DType::kBFloat16) add_as(DType::kBFloat16);
  }

  BW_STEP void store(int64_t offset, double value) const {
    const auto single = static_cast<float>(value);
    if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[offset] = value;
    } else if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[offset] = single;
    } else {
      const auto bits = std::bit_cast<uint32_t>(single);
      const uint32_t bfloat = std::isnan(single) ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
      static_cast<uint16_t*>(data)[offset] =
          dtype == DType::kFloat16 ? float_to_half(single) : static_cast<uint16_t>(bfloat);
    }
  }
};

/// Each element of `to` becomes, or is increased by, the sum of `terms` elements of `from`.
struct SumFloats {
  /// The elements of an item, whose loads overlap on a GPU. They lie `items()` apart.
  static constexpr int kTogether = 4;

  Floats from;
  Floats to;
  int64_t elements;
  DigitMap<4> term_offset;
  int64_t terms;
  bool increases;

  BW_HOST_DEVICE int64_t items() const { return ceil_div(elements, kTogether); }

  BW_STEP void operator()(int64_t item) const {
    double sums[kTogether];
    int64_t firsts[kTogether];
    for (int i = 0; i < kTogether; ++i) {
      const int64_t element = lesser(item + i * items(), elements - 1);
      firsts[i] = from.offset_of(element);
      sums[i] = increases && element == item + i * items() ? to.load(to.offset_of(element)) : 0.0;
    }
    for (int64_t term = 0; term < terms; ++term) from.add_to(sums, firsts, term_offset(term));
    for (int i = 0; i < kTogether; ++i) {
      if (item + i * items() < elements) to.store(to.offset_of(item + i * items()), sums[i]);
    }
  }
};

/// One item per element of `rows`, which has `dim` contiguous ones for each query. Clears those of the
/// queries that attend to nothing, which may hold NaN.
struct ClearEmptyRows {
  Floats rows;
  Floats statistics;
  int64_t dim;

  BW_STEP void operator()(int64_t item) const {
    if (statistics.load(item / dim * 2 + 1) == -INFINITY) rows.store(item, 0.0);
  }
};

/// One item per element of `out`, which is RelativeScores' form of one term's positions.
struct WritePositions {
  /// Differences of positions within this bound cannot overflow.
  static constexpr int64_t kBound = (int64_t{1} << 62) - 1;

  const void* positions;
  bool are_int64;
  DigitMap<4> position_offset;
  /// May be null.
  const uint8_t* valid;
  DigitMap<4> valid_offset;
  int64_t* out;

  BW_STEP void operator()(int64_t item) const {
    const int64_t at = position_offset(item);
    const int64_t position =
        are_int64 ? static_cast<const int64_t*>(positions)[at] : static_cast<const int32_t*>(positions)[at];
    const bool is_valid = valid == nullptr || valid[valid_offset(item)] != 0;
    out[item] = is_valid ? clamped(position, -kBound, kBound) : RelativeScores::kInvalid;
  }
};

#undef BW_STEP

}  // namespace brickwork
