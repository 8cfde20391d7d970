// Dispatch over every dtype, for the operations that add or compare more than floats.
#pragma once

#include <cuda/std/complex>

#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {

template <class T>
using Complex = ::cuda::std::complex<T>;

template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;

/// Calls `body.operator()<T>()`. Unless kSigned, integers come as unsigned ones, which wrap around.
template <bool kSigned, class Body>
void with_any_type(DType dtype, const Body& body) {
  const auto integer = [&]<class Signed>(DType signed_dtype, DType unsigned_dtype) {
    if (dtype == unsigned_dtype || (dtype == signed_dtype && !kSigned))
      body.template operator()<std::make_unsigned_t<Signed>>();
    if constexpr (kSigned) {
      if (dtype == signed_dtype) body.template operator()<Signed>();
    }
  };
  integer.template operator()<std::int8_t>(DType::kInt8, DType::kUInt8);
  integer.template operator()<std::int16_t>(DType::kInt16, DType::kUInt16);
  integer.template operator()<int32_t>(DType::kInt32, DType::kUInt32);
  integer.template operator()<int64_t>(DType::kInt64, DType::kUInt64);
  if (dtype == DType::kBool) body.template operator()<bool>();
  if (dtype == DType::kComplex64) body.template operator()<Complex<float>>();
  if (dtype == DType::kComplex128) body.template operator()<Complex<double>>();
  with_float_type(dtype, body);
}

}  // namespace brickwork::cuda
