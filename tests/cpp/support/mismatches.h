// Sums up the wrong elements of a result in a few lines.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <sstream>

#include "support/numbers.h"

namespace brickwork::test {

/// An element of a batch of matrices. That of a sparse operand may lie in the padding.
struct Place {
  int64_t matrix;
  int64_t row;
  int64_t col;
};

inline std::ostream& operator<<(std::ostream& out, const Place& place) {
  return out << '(' << place.matrix << ", " << place.row << ", " << place.col << ')';
}

class Mismatches {
 public:
  void add(const Place& place, double actual, double expected) {
    constexpr int kShown = 4;
    if (count_ == 0) low_ = high_ = place;
    low_ = {std::min(low_.matrix, place.matrix), std::min(low_.row, place.row),
            std::min(low_.col, place.col)};
    high_ = {std::max(high_.matrix, place.matrix), std::max(high_.row, place.row),
             std::max(high_.col, place.col)};
    nans_ += std::isnan(actual) ? 1 : 0;
    if (count_++ >= kShown) return;
    examples_.precision(10);
    examples_ << "\n  " << place << " is " << actual << ", expected " << expected;
  }

  testing::AssertionResult result(int64_t total) const {
    if (count_ == 0) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << count_ << " of " << total << " elements are wrong (" << nans_
           << " are NaN), within (matrix, row, col) " << low_ << " to " << high_ << examples_.str();
  }

 private:
  int64_t count_ = 0;
  int64_t nans_ = 0;
  Place low_{};
  Place high_{};
  std::ostringstream examples_;
};

}  // namespace brickwork::test
