// Random numbers, and the float dtypes as doubles.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "brickwork/types.h"

namespace brickwork::test {

using std::int64_t;

inline constexpr std::array<DType, 4> kFloatTypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                                     DType::kFloat64};
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// SplitMix64: fast, and the same with every standard library.
class Random {
 public:
  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBU;
    return mixed ^ (mixed >> 31);
  }
  double uniform(double low, double high) {
    return low + (high - low) * 0x1p-53 * static_cast<double>(static_cast<int64_t>(bits() >> 11));
  }
  bool chance(double probability) { return uniform(0, 1) < probability; }
  int64_t below(int64_t limit) { return static_cast<int64_t>(bits() >> 1) % limit; }

 private:
  std::uint64_t state_ = 0;
};

/// The largest relative error of rounding to nearest.
inline double unit_roundoff(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1p-11;
  if (dtype == DType::kBFloat16) return 0x1p-8;
  return dtype == DType::kFloat32 ? 0x1p-24 : 0x1p-53;
}

/// That of the type in which kernels compute.
inline double working_roundoff(DType dtype) { return dtype == DType::kFloat64 ? 0x1p-53 : 0x1p-24; }

/// The largest error of storing `value`. Only float16 must keep its subnormal numbers.
inline double rounding_bound(DType dtype, double value) {
  const double underflow = dtype == DType::kFloat16   ? 0x1p-25
                           : dtype == DType::kFloat64 ? 0x1p-1021
                                                      : 0x1p-125;
  return unit_roundoff(dtype) * std::abs(value) + underflow;
}

template <class T>
T read_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void write_as(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

inline double decode(DType dtype, const std::byte* from) {
  if (dtype == DType::kFloat64) return read_as<double>(from);
  if (dtype == DType::kFloat32) return read_as<float>(from);
  const std::uint32_t bits = read_as<std::uint16_t>(from);
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(bits << 16);
  const std::uint32_t rebias = (bits & 0x7C00U) == 0x7C00U ? 0x7F800000U : 0;
  return 0x1p112 * std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13 | rebias);
}

/// Stores a number close to `value`, and `value` itself if the dtype has it.
inline void encode(DType dtype, double value, std::byte* to) {
  if (dtype == DType::kFloat64) {
    write_as(to, value);
  } else if (dtype == DType::kFloat32) {
    write_as(to, static_cast<float>(value));
  } else if (dtype == DType::kBFloat16) {
    write_as(to, static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16));
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value * 0x1p-112));
    write_as(to, static_cast<std::uint16_t>((bits >> 16 & 0x8000U) | (bits >> 13 & 0x7FFFU)));
  }
}

}  // namespace brickwork::test
