// Scalar arithmetic on every dtype that has a C++ type.
#pragma once

#include <cmath>

#include "brickwork/ops.h"
#include "core/arithmetic.h"

namespace brickwork::cpu {

/// Any byte but 0 is true.
enum class Bool : std::uint8_t {};

template <class Real>
struct Complex {
  Real real;
  Real imag;
};

/// Smith's method, in which no square can overflow.
template <class Real>
Complex<Real> divide(Complex<Real> x, Complex<Real> y) {
  if (y.imag == 0) return {x.real / y.real, x.imag / y.real};
  if (std::abs(y.real) < std::abs(y.imag)) {
    x = {x.imag, -x.real};
    y = {y.imag, -y.real};
  }
  const Real ratio = y.imag / y.real;
  const Real scale = y.real + y.imag * ratio;
  return {(x.real + x.imag * ratio) / scale, (x.imag - x.real * ratio) / scale};
}

/// Only complex numbers divide.
template <Arithmetic kArithmetic, class T>
BW_HOST_DEVICE T compute(T x, T y) {
  // Narrow unsigned integers would be promoted to int, whose overflow is undefined.
  using Wide = decltype(x + 0U);
  if constexpr (kArithmetic == Arithmetic::kAdd) return static_cast<T>(Wide{x} + y);
  if constexpr (kArithmetic == Arithmetic::kSubtract) return static_cast<T>(Wide{x} - y);
  return static_cast<T>(Wide{x} * y);
}

template <Arithmetic kArithmetic>
BW_HOST_DEVICE Bool compute(Bool x, Bool y) {
  const int count = static_cast<int>(x != Bool{}) + static_cast<int>(y != Bool{});
  return static_cast<Bool>(count >= (kArithmetic == Arithmetic::kAdd ? 1 : 2));
}

template <Arithmetic kArithmetic, class Real>
BW_HOST_DEVICE Complex<Real> compute(Complex<Real> x, Complex<Real> y) {
  if constexpr (kArithmetic == Arithmetic::kMultiply)
    return {x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real};
  if constexpr (kArithmetic == Arithmetic::kDivide) return divide(x, y);
  return {compute<kArithmetic>(x.real, y.real), compute<kArithmetic>(x.imag, y.imag)};
}

inline bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
inline bool is_float(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kFloat64; }

/// Returns `select.template operator()<T>()`, with a type of `bytes` bytes that is unsigned if possible.
template <class Select>
auto with_bits_type(int bytes, const Select& select) {
  if (bytes == 1) return select.template operator()<std::uint8_t>();
  if (bytes == 2) return select.template operator()<uint16_t>();
  if (bytes == 4) return select.template operator()<uint32_t>();
  if (bytes == 8) return select.template operator()<uint64_t>();
  return select.template operator()<Complex<double>>();
}

/// The same with the type that a dtype other than a float computes in. Unsigned integers wrap around, and
/// give the bits of the signed result.
template <class Select>
auto with_non_float_type(DType dtype, const Select& select) {
  if (dtype == DType::kBool) return select.template operator()<Bool>();
  if (dtype == DType::kComplex64) return select.template operator()<Complex<float>>();
  return with_bits_type(element_size(dtype), select);
}

}  // namespace brickwork::cpu
