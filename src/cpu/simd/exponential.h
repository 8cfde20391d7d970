// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2 and a Taylor polynomial for e^r.
#pragma once

#include "cpu/simd/elements.h"

namespace brickwork::cpu::BRICKWORK_TIER {

template <class Real>
struct ExpConstants;

// The degree leaves a truncation error below half an ulp. The high part of ln(2) ends in enough zeros for its
// product with n to be exact.
template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  static constexpr int kMantissaBits = 23;
  static constexpr int kBias = 127;
  static constexpr int kDegree = 7;
  static constexpr float kLowest = -87.3F;
  static constexpr float kLn2High = 0.693359375F;
  static constexpr float kLn2Low = -2.12194440e-4F;
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr int kMantissaBits = 52;
  static constexpr int kBias = 1023;
  static constexpr int kDegree = 13;
  static constexpr double kLowest = -708.3;
  static constexpr double kLn2High = 6.93147180369123816490e-01;
  static constexpr double kLn2Low = 1.90821492927058770002e-10;
};

constexpr double inverse_factorial(int n) {
  double factorial = 1;
  for (int i = 2; i <= n; ++i) factorial *= i;
  return 1 / factorial;
}

/// Every second term from r^kPower on, divided by r^kPower. Two such chains halve the latency.
template <class Real, int kPower>
BW_HOST_DEVICE Simd<Real> alternate_terms(Simd<Real> r_squared) {
  constexpr auto kCoefficient = static_cast<Real>(inverse_factorial(kPower));
  if constexpr (kPower + 2 > ExpConstants<Real>::kDegree) {
    return splat(kCoefficient);
  } else {
    return alternate_terms<Real, kPower + 2>(r_squared) * r_squared + kCoefficient;
  }
}

/// Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
template <class Real, class Constants = ExpConstants<Real>>
constexpr auto kRounder =
    static_cast<Real>((typename Constants::Bits{3} << (Constants::kMantissaBits - 1)) + Constants::kBias);

/// 2^n, from n + kRounder.
template <class Real, class Constants = ExpConstants<Real>>
BW_HOST_DEVICE Simd<Real> power_of_two(Simd<Real> shifted) {
  return bits_as<Simd<Real>>(bits_as<Simd<typename Constants::Bits>>(shifted) << Constants::kMantissaBits);
}

/// NaN stays NaN. Results that would be subnormal are 0.
template <class Real>
BW_HOST_DEVICE Simd<Real> exp_of_nonpositive(Simd<Real> x) {
  using Constants = ExpConstants<Real>;
  constexpr auto kLog2E = static_cast<Real>(1.4426950408889634074);
  const Simd<Real> shifted = x * kLog2E + kRounder<Real>;
  const Simd<Real> n = shifted - kRounder<Real>;
  const Simd<Real> r = x - n * Constants::kLn2High - n * Constants::kLn2Low;
  const Simd<Real> series = alternate_terms<Real, 0>(r * r) + r * alternate_terms<Real, 1>(r * r);
  return x < Constants::kLowest ? Simd<Real>{} : series * power_of_two<Real>(shifted);
}

}  // namespace brickwork::cpu::BRICKWORK_TIER
