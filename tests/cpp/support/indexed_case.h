// One index, used by gather, by scatter in every mode and by the layout of a scatter.
#pragma once

#include "support/elements.h"
#include "support/tiers.h"

namespace brickwork::test {

struct IndexedCase {
  /// Of the table, which is what is indexed.
  Dims shape;
  int axis = -1;
  /// If it differs from the table's.
  std::optional<Dims> index_shape;
  DType dtype = DType::kFloat32;
  DType index_dtype = DType::kInt32;
  Storage table;
  Storage index;
  /// Of the values in the layout of the index.
  Memory memory = Memory::kContiguous;
  /// Of sums and maxima.
  Draw draw = Draw::kSummable;
  /// Gives the index at a place. Without it, indices are uniform over the axis.
  std::function<int64_t(const Place&)> indices;
  /// With indices out of range, this decides whether IndexError is expected. The output is checked anyway.
  bool check_indices = true;
};

class IndexedTest : public OnTier {
 protected:
  void check(const IndexedCase& test);
  /// Scatters numbers whose sum depends on the order several times, with several numbers of threads.
  void check_reproducible(const IndexedCase& test);

  Random random;
};

}  // namespace brickwork::test
