// The kinds of arithmetic that the sm80 kernels are compiled for.
#pragma once

#include "brickwork/types.h"

namespace brickwork::cuda::sm80 {

enum class Precision : std::uint8_t { kFloat16, kBFloat16, kTf32, kFloat32, kFloat64 };

/// Calls `body.operator()<kPrecision>()`.
template <class Body>
void with_precision(DType dtype, bool allow_tf32, const Body& body) {
  if (dtype == DType::kFloat16) {
    body.template operator()<Precision::kFloat16>();
  } else if (dtype == DType::kBFloat16) {
    body.template operator()<Precision::kBFloat16>();
  } else if (dtype == DType::kFloat64) {
    body.template operator()<Precision::kFloat64>();
  } else if (allow_tf32) {
    body.template operator()<Precision::kTf32>();
  } else {
    body.template operator()<Precision::kFloat32>();
  }
}

}  // namespace brickwork::cuda::sm80
