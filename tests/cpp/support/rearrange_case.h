// One rearrangement: its layout, its values and, for dtypes that have one, its gradient.
#pragma once

#include "support/elements.h"
#include "support/tiers.h"

namespace brickwork::test {

struct RearrangeCase {
  Rearrangement how;
  /// Of the input.
  Dims shape;
  DType dtype = DType::kFloat32;
  Storage x;
  /// Without it the output has the layout that the library derives, and contiguous values.
  std::optional<Storage> target;
  Draw gradient = Draw::kSummable;
};

class RearrangeTest : public OnTier {
 protected:
  void check(const RearrangeCase& test);

  Random random;
};

}  // namespace brickwork::test
