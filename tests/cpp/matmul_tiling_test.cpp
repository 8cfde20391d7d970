// Products large enough, through their batch, to reach every way in which a GPU tiles them: the choice
// depends on the densities and on whether the tiles fill the device.
#include "support/matmul_case.h"

namespace brickwork::test {
namespace {

constexpr int kSparseA = 1;
constexpr int kSparseB = 2;
constexpr int kSparseOut = 4;

class MatmulTiling : public MatmulTest {
 protected:
  MatmulCase batch_of(int64_t matrices, int64_t rows, int64_t inner, int64_t cols) {
    MatmulCase test{.rows = rows, .inner = inner, .cols = cols};
    test.precision = {random.below(2) == 0 ? DType::kFloat16 : DType::kBFloat16};
    test.a_batch = test.b_batch = test.out_batch = {matrices};
    return test;
  }
};

// Dense enough that one load of the dense operand serves many block rows.
TEST_P(MatmulTiling, ManyBlockRowsPerTile) {
  for (const int block : {16, 32, 64}) {
    for (int transposed = 0; transposed < kArrangements; ++transposed) {
      check(batch_of(30, 264, 72, 136).arrange(kSparseA, transposed, block, 0.5));
    }
    check(batch_of(110, 8, 1064, 40).arrange(kSparseB, 0, block, 0.5));
    check(batch_of(30, 131, 77, 259).arrange(kSparseB | kSparseOut, kSparseB, block, 0.95));

    MatmulCase summed = batch_of(110, 40, 72, 72);
    summed.a_batch = summed.b_batch = {2, 110};
    check(summed.arrange(kSparseA, 0, block, 0.5));
  }
}

// Strips, and the three tiles of brief products, in both half types. The sizes suit NVIDIA's sanitizers.
TEST_P(MatmulTiling, EveryKernelForStripsAndBriefProducts) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const auto check_as = [&](MatmulCase test) {
      test.precision = {dtype};
      check(test);
    };
    for (const int block : {16, 32, 64})
      check_as(batch_of(30, 264, 76, 136).arrange(kSparseA, 0, block, 0.6));
    for (int transposed = 0; transposed < 4; ++transposed) {
      check_as(batch_of(1, 40, 200, 12).arrange(kSparseA, transposed, 16, 0.6));
      check_as(batch_of(1, 40, 200, 40).arrange(kSparseA, transposed, 16, 0.6));
      check_as(batch_of(20, 40, 200, 40).arrange(kSparseA, transposed, 32, 0.6));
    }
  }
}

// A factor with a full layout takes the place of a dense one.
TEST_P(MatmulTiling, FullLayouts) {
  for (const int block : {16, 32, 64}) {
    for (int transposed = 0; transposed < kArrangements; ++transposed) {
      const int sparse = kSparseA | kSparseB | (random.below(2) == 0 ? kSparseOut : 0);
      for (const int64_t matrices : {1, 30}) {
        MatmulCase test = batch_of(matrices, 264, 72, 264);
        test.arrange(sparse, transposed, block, matrices == 1 ? 0.2 : 0.7);
        (random.below(2) == 0 ? test.a : test.b).blocks = [](int64_t, int64_t, int64_t) { return true; };
        check(test);
      }
    }
  }
}

TEST_P(MatmulTiling, SparseOutputsOfEveryDensity) {
  for (const int block : {16, 32, 64}) {
    for (const double density : {0.04, 0.4, 0.95}) {
      const int transposed = static_cast<int>(random.below(kArrangements));
      check(batch_of(14, 523, 24, 141).arrange(kSparseOut, transposed, block, density));
    }
  }
}

// Dense enough for whole tiles rather than a warp for each line.
TEST_P(MatmulTiling, SmallBlocksInFloat32) {
  for (int transposed = 0; transposed < kArrangements; ++transposed) {
    for (const bool allow_tf32 : {false, true}) {
      MatmulCase test = batch_of(200, 40, 40, 56);
      test.precision = {DType::kFloat32, allow_tf32};
      check(test.arrange(transposed % 2 == 0 ? kSparseA : kSparseOut, transposed, 16, 0.8));
    }
  }
}

// Several thread blocks share each sum, by steps and by terms.
TEST_P(MatmulTiling, FewLongSums) {
  for (const int sparse : {0, kSparseA, kSparseOut}) {
    for (const auto& [terms, inner] : {std::pair{1, 40001}, {300, 130}}) {
      MatmulCase test = batch_of(terms, 40, inner, 35);
      test.out_batch = {};
      check(test.arrange(sparse, static_cast<int>(random.below(kArrangements)), 16 << random.below(2), 0.7));
    }
  }
}

TEST_P(MatmulTiling, DenseProductsOfEveryWidth) {
  for (const int cols : {16, 24, 64, 136}) {
    check(batch_of(40, 264, 24, cols).arrange(0, static_cast<int>(random.below(kArrangements)), 16, 1));
  }
}

INSTANTIATE_TEST_SUITE_P(, MatmulTiling, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
