// Elementwise arithmetic on one pair of operands.
#pragma once

#include "support/elements.h"
#include "support/tiers.h"

namespace brickwork::test {

struct CombineOperand {
  Storage storage;
  /// If it differs from that of the output.
  std::optional<Dims> shape;
};

struct CombineCase {
  Dims shape;
  DType dtype = DType::kFloat32;
  Arithmetic arithmetic = Arithmetic::kAdd;
  CombineOperand x;
  CombineOperand y;
  Storage out;
  /// Complex numbers ignore it.
  Draw draw = Draw::kSummable;
  /// `x` takes the very layout of the output, and only the memory of its own storage.
  bool x_shares_layout = false;
};

/// The arithmetic that a dtype has. Complex division is left out, as its result for a divisor of 0 is open.
std::vector<Arithmetic> arithmetic_of(DType dtype);

class CombineTest : public OnTier {
 protected:
  void check(const CombineCase& test);

  Random random;
};

}  // namespace brickwork::test
