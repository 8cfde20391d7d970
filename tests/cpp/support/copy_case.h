// One copy of random bytes, checked bit for bit.
#pragma once

#include <optional>

#include "support/elements.h"
#include "support/tiers.h"

namespace brickwork::test {

struct CopyCase {
  Dims shape;
  DType dtype = DType::kFloat32;
  Storage x;
  Storage out;
  bool has_fill = false;
  /// If it differs from that of the output.
  std::optional<Dims> x_batch;
};

std::ostream& operator<<(std::ostream& out, const CopyCase& test);

class CopyTest : public OnTier {
 protected:
  void check(const CopyCase& test);

  Random random;
};

}  // namespace brickwork::test
