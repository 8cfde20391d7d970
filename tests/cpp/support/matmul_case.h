// One product, checked against plain float64 loops.
#pragma once

#include <array>
#include <functional>

#include "support/operand.h"
#include "support/tiers.h"

namespace brickwork::test {

struct Precision {
  DType dtype = DType::kFloat32;
  bool allow_tf32 = false;
};

/// Every float dtype, and TF32 on a GPU.
std::vector<Precision> precisions_of(Device device);

struct MatmulCase {
  int64_t rows = 0;
  int64_t inner = 0;
  int64_t cols = 0;
  Precision precision;
  Storage a;
  Storage b;
  Storage out;
  Dims a_batch;
  Dims b_batch;
  Dims out_batch;
  /// How a bias lies in memory, if there is one.
  std::optional<Memory> bias;
  /// Replace the random elements, which lie between -1 and 1.
  std::function<double(const Place&)> a_value;
  std::function<double(const Place&)> b_value;

  /// Bits 0 to 2 of `sparse` and of `transposed` stand for a, b and out.
  MatmulCase& arrange(int sparse, int transposed, int block, double density);
  std::array<Storage*, 3> storages() { return {&a, &b, &out}; }
};

/// Values of `sparse` and of `transposed`.
constexpr int kArrangements = 8;

std::ostream& operator<<(std::ostream& out, const MatmulCase& test);

class MatmulTest : public OnTier {
 protected:
  void check(const MatmulCase& test);
  /// Drawn at random, for sweeps that are too slow to cross with every precision.
  Precision any_precision();

  Random random;

 private:
  void check_once(const MatmulCase& test);
};

}  // namespace brickwork::test
