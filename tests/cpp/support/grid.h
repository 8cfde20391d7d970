// Plain batches of boolean matrices: the reference for layouts (one cell per block) and for patterns (one per
// pair of tokens).
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "brickwork/brickwork.h"
#include "support/numbers.h"

namespace brickwork::test {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline Dims batch_of(const Dims& shape) { return {shape.begin(), shape.end() - 2}; }
Dims with_matrix(Dims batch, int64_t rows, int64_t cols);
Dims broadcast(const Dims& a, const Dims& b);
/// Which matrix of `own` serves matrix `index` of `batch`, to which `own` broadcasts.
int64_t broadcast_index(const Dims& own, const Dims& batch, int64_t index);

class Grid {
 public:
  using Rule = std::function<bool(int64_t matrix, int64_t row, int64_t col)>;

  Grid(const Dims& shape, const Rule& rule);
  static Grid random(const Dims& shape, double density, Random& random);
  static Grid of(const LayoutView& layout);
  static Grid mask_of(const PatternView& pattern);

  const Dims& shape() const { return shape_; }
  bool at(int64_t matrix, int64_t row, int64_t col) const {
    return cells_[(matrix * rows_ + row) * cols_ + col] != 0;
  }
  int64_t count() const;

  Grid transposed() const;
  Grid expand(const Dims& batch) const;
  /// These two broadcast.
  Grid operator|(const Grid& other) const;
  Grid operator&(const Grid& other) const;

  Tensor tensor(Device device) const;

 private:
  static Grid read(const Dims& shape, Device device, const std::function<void(const TensorView&)>& write);

  Dims shape_;
  int64_t rows_;
  int64_t cols_;
  std::vector<std::uint8_t> cells_;
};

testing::AssertionResult same(const Grid& actual, const Grid& expected);

}  // namespace brickwork::test
