// Batches of products: broadcasting, sums over batch axes and expanded layouts.
#include "support/matmul_case.h"

namespace brickwork::test {
namespace {

class MatmulBatch : public MatmulTest {
 protected:
  /// Every mix of sparse and dense at each block size, with any transposition and precision.
  void sample(MatmulCase test, std::initializer_list<int> blocks = {16, 32, 64, 128}) {
    for (const int block : blocks) {
      test.rows = block + 8;
      test.inner = block < 64 ? 2 * block + 8 : block + 8;
      test.cols = block + 24;
      for (int sparse = 0; sparse < kArrangements; ++sparse) {
        test.precision = any_precision();
        check(test.arrange(sparse, static_cast<int>(random.below(kArrangements)), block, 0.5));
      }
    }
  }
};

TEST_P(MatmulBatch, EqualBatches) { sample({.a_batch = {2, 2}, .b_batch = {2, 2}, .out_batch = {2, 2}}); }

TEST_P(MatmulBatch, Broadcasts) {
  sample({.a_batch = {}, .b_batch = {3}, .out_batch = {3}});
  sample({.a_batch = {3}, .b_batch = {1}, .out_batch = {3}});
  sample({.a_batch = {2, 1}, .b_batch = {3}, .out_batch = {2, 3}}, {16, 64});
  sample({.a_batch = {2, 1, 2}, .b_batch = {3, 1}, .out_batch = {2, 3, 2}}, {16, 32});
  sample({.a_batch = {}, .b_batch = {}, .out_batch = {2}}, {16, 64});
}

TEST_P(MatmulBatch, SumsOverAxesThatTheOutputLacks) {
  sample({.a_batch = {3}, .b_batch = {3}, .out_batch = {}});
  sample({.a_batch = {2, 3}, .b_batch = {2, 3}, .out_batch = {3}}, {16, 64});
  sample({.a_batch = {2, 3}, .b_batch = {3}, .out_batch = {2, 1}}, {16, 32});
  sample({.a_batch = {2, 3, 2}, .b_batch = {3, 1}, .out_batch = {2, 1, 2}}, {16, 32});
  sample({.a_batch = {2, 3, 2}, .b_batch = {2, 1, 2}, .out_batch = {3, 1}}, {16});
}

TEST_P(MatmulBatch, ExpandedLayouts) {
  const Dims batch = {2, 3, 2};
  for (const Dims& source : {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}}) {
    MatmulCase test{.a_batch = batch, .b_batch = batch, .out_batch = batch};
    for (Storage* storage : test.storages()) storage->source_batch = source;
    sample(test, {16, 32});
    test.out_batch = {3, 1};
    test.out.source_batch = Dims{};
    sample(test, {16});
  }
  MatmulCase test{.a_batch = {2, 2}, .b_batch = {2, 2}, .out_batch = {2, 2}};
  test.a.source_batch = Dims{2, 1};
  test.b.source_batch = Dims{2};
  test.out.source_batch = Dims{2, 1};
  sample(test, {64, 128});
}

TEST_P(MatmulBatch, SomeMatricesHaveNoBlock) {
  MatmulCase test{.a_batch = {4}, .b_batch = {4}, .out_batch = {4}};
  test.a.blocks = [](int64_t matrix, int64_t, int64_t) { return matrix != 0; };
  test.b.blocks = [](int64_t matrix, int64_t, int64_t) { return matrix != 3; };
  test.out.blocks = [](int64_t matrix, int64_t, int64_t) { return matrix != 1; };
  sample(test, {16, 64});
  test.out_batch = {};
  sample(test, {16, 64});
}

TEST_P(MatmulBatch, EmptyBatch) {
  sample({.a_batch = {0}, .b_batch = {0}, .out_batch = {0}}, {16});
  sample({.a_batch = {0}, .b_batch = {0}, .out_batch = {}}, {16});
}

TEST_P(MatmulBatch, IrregularMemory) {
  for (const Memory memory : {Memory::kPitched, Memory::kStrided, Memory::kReversed, Memory::kRepeated}) {
    MatmulCase test{.a_batch = {3, 2}, .b_batch = {3, 2}, .out_batch = {3, 2}};
    test.a.memory = test.b.memory = memory;
    if (memory != Memory::kRepeated) test.out.memory = memory;
    sample(test, {16, 32});
  }
}

// More tiles than a GPU has room for at once, so that a persistent thread block takes several.
TEST_P(MatmulBatch, ThousandsOfOutputTiles) {
  for (int sparse = 0; sparse < kArrangements; ++sparse) {
    for (const int block : {16, 64}) {
      MatmulCase test{.rows = 24, .inner = 72, .cols = 8, .precision = {DType::kBFloat16}};
      test.a_batch = test.b_batch = test.out_batch = {1100};
      check(test.arrange(sparse, static_cast<int>(random.below(kArrangements)), block, 0.7));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, MatmulBatch, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
