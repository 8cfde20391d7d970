// Products of single matrices: every mix of operands, at every size that changes how kernels tile them.
#include "support/matmul_case.h"

namespace brickwork::test {
namespace {

class MatmulModes : public MatmulTest {
 protected:
  /// Two or three blocks on each axis, the last cut to a multiple of `step`.
  MatmulCase few_blocks(int block, int64_t step) {
    const auto size = [&] {
      return int64_t{block} * (block < 128 ? 1 + random.below(2) : 1) +
             step * (1 + random.below(block / step));
    };
    return {.rows = size(), .inner = size(), .cols = size()};
  }

  /// Every mix of sparse and dense, with every transposition and precision.
  void sweep(int block, int64_t step, std::initializer_list<double> densities) {
    for (const Precision precision : precisions_of(device())) {
      for (int sparse = 0; sparse < kArrangements; ++sparse) {
        for (int transposed = 0; transposed < kArrangements; ++transposed) {
          for (const double density : densities) {
            MatmulCase test = few_blocks(block, step);
            test.precision = precision;
            check(test.arrange(sparse, transposed, block, density));
          }
        }
      }
    }
  }

  /// Every mix of sparse and dense, each with `rounds` of the transpositions and any precision.
  void sample(MatmulCase test, int block, double density, int rounds) {
    for (int sparse = 0; sparse < kArrangements; ++sparse) {
      const auto first = static_cast<int>(random.below(kArrangements));
      for (int round = 0; round < rounds; ++round) {
        test.precision = any_precision();
        check(test.arrange(sparse, (first + 3 * round) % kArrangements, block, density));
      }
    }
  }
};

TEST_P(MatmulModes, Block16) { sweep(16, 8, {0.3, 0.9}); }
TEST_P(MatmulModes, Block32) { sweep(32, 8, {0.3, 0.9}); }
TEST_P(MatmulModes, Block64) { sweep(64, 8, {0.3, 0.9}); }
TEST_P(MatmulModes, Block128) { sweep(128, 8, {0.6}); }

TEST_P(MatmulModes, LargerBlocks) {
  sample({.rows = 328, .inner = 512, .cols = 296}, 256, 0.6, 4);
  sample({.rows = 520, .inner = 40, .cols = 72}, 512, 0.6, 1);
}

TEST_P(MatmulModes, WholeBlocks) {
  for (const int block : {16, 32, 64, 128}) sample({.rows = 256, .inner = 384, .cols = 128}, block, 0.5, 2);
}

TEST_P(MatmulModes, OddSizes) {
  sweep(16, 1, {0.7});
  sweep(32, 1, {0.7});
  sample({.rows = 131, .inner = 67, .cols = 149}, 64, 0.7, kArrangements);
  sample({.rows = 129, .inner = 191, .cols = 145}, 128, 0.7, kArrangements);
}

TEST_P(MatmulModes, OddSizesWithAlignedRows) {
  MatmulCase test{.rows = 133, .inner = 141, .cols = 139};
  for (Storage* storage : test.storages()) storage->memory = Memory::kPitched;
  for (const int block : {16, 32, 64, 128}) sample(test, block, 0.7, 3);
}

TEST_P(MatmulModes, TinySizes) {
  for (const int block : {16, 128}) {
    for (const auto& [rows, inner, cols] :
         {std::array{1, 1, 1}, {1, 40, 24}, {24, 1, 40}, {40, 24, 1}, {3, 5, 7}, {8, 8, 8}, {16, 16, 16}}) {
      sample({.rows = rows, .inner = inner, .cols = cols}, block, 0.8, 4);
    }
  }
}

TEST_P(MatmulModes, SeveralWideTiles) {
  for (const int block : {16, 32, 64, 128}) {
    sample({.rows = 536, .inner = 200, .cols = 584}, block, 0.15, 1);
    sample({.rows = 296, .inner = 560, .cols = 280}, block, 0.85, 1);
  }
}

TEST_P(MatmulModes, ManyBlocksOnOneAxis) {
  for (const int block : {16, 32, 64, 128}) {
    const int64_t length = std::max(35 * block, 2200) - 8;
    for (const double density : {0.1, 0.9}) {
      sample({.rows = length, .inner = 24, .cols = 40}, block, density, 1);
      sample({.rows = 40, .inner = length, .cols = 24}, block, density, 1);
      sample({.rows = 24, .inner = 40, .cols = length}, block, density, 1);
    }
  }
}

TEST_P(MatmulModes, EmptyRowsAndColumns) {
  MatmulCase test{.rows = 200, .inner = 264, .cols = 328};
  for (Storage* storage : test.storages()) {
    storage->blocks = [](int64_t, int64_t row, int64_t col) { return row % 3 != 1 && col % 4 != 0; };
  }
  for (const int block : {16, 64}) sample(test, block, 0, 2);
}

TEST_P(MatmulModes, SkewedLayouts) {
  MatmulCase test{.rows = 520, .inner = 520, .cols = 520};
  for (Storage* storage : test.storages()) {
    storage->blocks = [](int64_t, int64_t row, int64_t col) { return row == 0 || col == 0 || row == col; };
  }
  sample(test, 16, 0, 1);
}

TEST_P(MatmulModes, NoBlockInOneOperand) {
  for (int empty = 0; empty < 3; ++empty) {
    MatmulCase test{.rows = 40, .inner = 48, .cols = 56};
    test.storages()[empty]->blocks = [](int64_t, int64_t, int64_t) { return false; };
    sample(test, 16, 0.7, 1);
  }
}

TEST_P(MatmulModes, AxesOfSizeZero) {
  sample({.rows = 0, .inner = 24, .cols = 24}, 16, 0.7, 1);
  sample({.rows = 24, .inner = 0, .cols = 24}, 16, 0.7, 1);
  sample({.rows = 24, .inner = 24, .cols = 0}, 16, 0.7, 1);
}

TEST_P(MatmulModes, IrregularMemory) {
  for (const Memory memory : {Memory::kPitched, Memory::kMisaligned, Memory::kStrided, Memory::kColumnMajor,
                              Memory::kReversed, Memory::kRepeated, Memory::kOneElement}) {
    for (int operand = 0; operand < (memory < Memory::kRepeated ? 3 : 2); ++operand) {
      MatmulCase test{.rows = 72, .inner = 40, .cols = 56};
      test.storages()[operand]->memory = memory;
      sample(test, 32, 0.7, 2);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, MatmulModes, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
