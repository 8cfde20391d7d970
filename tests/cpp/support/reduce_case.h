// The sums and maxima of one operand, along both axes.
#pragma once

#include "support/elements.h"
#include "support/tiers.h"

namespace brickwork::test {

struct ReduceCase {
  Dims shape;
  DType dtype = DType::kFloat32;
  Storage x;
  Draw draw = Draw::kSummable;
  bool misaligned_out = false;
  /// Whether the results are float32.
  bool widens = false;
};

class ReduceTest : public OnTier {
 protected:
  void check(const ReduceCase& test);

  Random random;
};

}  // namespace brickwork::test
