// One softmax and its gradient, checked against plain float64 loops.
#pragma once

#include <functional>
#include <optional>

#include "support/operand.h"
#include "support/tiers.h"

namespace brickwork::test {

struct SoftmaxCase {
  Dims shape;
  DType dtype = DType::kFloat32;
  /// Sparse, and not transposed.
  Storage storage;
  double scale = 1;
  /// The pairs that the pattern keeps. The scores of the others are NaN.
  std::optional<Grid> mask;
  /// Replaces the random scores.
  std::function<double(const Place&)> score;
};

std::ostream& operator<<(std::ostream& out, const SoftmaxCase& test);

class SoftmaxTest : public OnTier {
 protected:
  void check(const SoftmaxCase& test);

  Random random;
};

}  // namespace brickwork::test
