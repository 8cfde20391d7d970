#include "support/reduce_case.h"

namespace brickwork::test {
namespace {

class Reduce : public ReduceTest {
 protected:
  DType any_dtype() { return any_of(kFloatTypes, random); }

  void sweep(ReduceCase test) {
    for (const bool transposed : {false, true}) {
      test.x.transposed = transposed;
      check(test);
    }
  }
};

TEST_P(Reduce, EveryDtypeAndBlockSize) {
  for (const DType dtype : kFloatTypes) {
    for (const int block : {16, 32, 64, 128}) {
      const int across = block < 64 ? 5 : 3;
      sweep({.shape = {2 * block, across * block}, .dtype = dtype, .x = {.block = block}});
      sweep({.shape = {2, 2 * block - 5, 2 * block - 11}, .dtype = dtype, .x = {.block = block}});
    }
  }
}

TEST_P(Reduce, LargerBlocks) {
  sweep({.shape = {300, 512}, .dtype = DType::kBFloat16, .x = {.block = 256, .density = 0.8}});
  sweep({.shape = {130, 515}, .x = {.block = 512, .density = 1}});
}

TEST_P(Reduce, EveryRaggedEdge) {
  for (int size = 1; size <= 33; ++size)
    check({.shape = {size, 66 - size}, .dtype = any_dtype(), .x = {.block = 32, .density = 1}});
}

TEST_P(Reduce, AbsentBlocksAndPaddingAreNoZeros) {
  for (const DType dtype : kFloatTypes) {
    for (const int block : {16, 64})
      sweep({.shape = {2, 70, 135}, .dtype = dtype, .x = {.block = block}, .draw = Draw::kNegative});
  }
}

TEST_P(Reduce, NanAndInfinities) {
  for (const DType dtype : kFloatTypes) {
    for (const int block : {16, 32, 128})
      sweep({.shape = {135, 200}, .dtype = dtype, .x = {.block = block}, .draw = Draw::kSpecial});
  }
}

TEST_P(Reduce, EmptyLinesAndSizes) {
  const Grid::Rule corners = [](int64_t matrix, int64_t row, int64_t col) {
    return matrix != 1 && row != 1 && col != 1 && row + col < 4;
  };
  for (const DType dtype : kFloatTypes) {
    sweep({.shape = {3, 48, 45}, .dtype = dtype, .x = {.block = 16, .blocks = corners}});
    sweep(
        {.shape = {2, 40, 50}, .dtype = dtype, .x = {.block = 16, .blocks = [](auto...) { return false; }}});
  }
  for (const Dims& shape : {Dims{0, 20}, Dims{20, 0}, Dims{0, 20, 20}, Dims{1, 1}})
    sweep({.shape = shape, .x = {.block = 16}});
}

TEST_P(Reduce, LongLines) {
  for (const int block : {16, 64}) {
    sweep({.shape = {17, 1025 * 16}, .dtype = any_dtype(), .x = {.block = block, .density = 0.9}});
  }
  const Grid::Rule arrow = [](int64_t, int64_t row, int64_t col) {
    return row == 0 || col == 0 || row == col;
  };
  check({.shape = {1100, 1100}, .dtype = DType::kBFloat16, .x = {.block = 16, .blocks = arrow}});
}

// A GPU cuts them into slices. One block row is empty, and one short.
TEST_P(Reduce, FewVeryLongLines) {
  const Grid::Rule blocks = [](int64_t matrix, int64_t row, int64_t col) {
    return matrix == 0 || (row == 0 && col == 5);
  };
  for (const int block : {16, 64}) {
    for (const bool is_tall : {false, true}) {
      const int64_t lines = block + 3;
      const int64_t length = device().is_cuda() ? 60003 : 2003;
      sweep({.shape = {2, is_tall ? length : lines, is_tall ? lines : length},
             .dtype = any_dtype(),
             .x = {.block = block, .blocks = blocks}});
    }
  }
}

// As global tokens make them. A GPU cuts these alone, in each copy of a matrix.
TEST_P(Reduce, AFewLinesFarAboveTheMean) {
  const int64_t length = device().is_cuda() ? 8005 : 805;
  for (const bool is_tall : {false, true}) {
    const Grid::Rule blocks = [=](int64_t matrix, int64_t row, int64_t col) {
      if (is_tall) std::swap(row, col);
      return col == row || row == 1 + matrix || (row == 19 && col % 2 == 0) || (row == 7 && col < 60);
    };
    for (const Dims& batch : {Dims{2, 1}, Dims{2}}) {
      check({.shape = {2, 2, is_tall ? length : 315, is_tall ? 315 : length},
             .dtype = any_dtype(),
             .x = {.block = 16, .blocks = blocks, .source_batch = batch}});
    }
  }
}

TEST_P(Reduce, HalfSumsDoNotSaturate) {
  sweep({.shape = {1, 65'536},
         .dtype = DType::kBFloat16,
         .x = {.block = 16, .density = 1},
         .draw = Draw::kOnes});
  sweep({.shape = {1, 60'000},
         .dtype = DType::kFloat16,
         .x = {.block = 32, .density = 1},
         .draw = Draw::kOnes});
}

TEST_P(Reduce, HalfTypesIntoFloat32) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const int block : {16, 64})
      sweep({.shape = {2, 70, 135}, .dtype = dtype, .x = {.block = block}, .widens = true});
  }
}

TEST_P(Reduce, ExpandedBatches) {
  for (const Dims& batch : {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}, Dims{2, 3, 2}})
    sweep({.shape = {2, 3, 2, 40, 56}, .dtype = any_dtype(), .x = {.block = 16, .source_batch = batch}});
}

TEST_P(Reduce, IrregularMemory) {
  for (const Memory memory : kIrregularMemories) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32})
      sweep({.shape = {2, 64, 96},
             .dtype = dtype,
             .x = {.block = 32, .memory = memory},
             .misaligned_out = true});
  }
}

INSTANTIATE_TEST_SUITE_P(, Reduce, testing::ValuesIn(cpu_tiers_and_one_gpu_tier()), tier_name);

}  // namespace
}  // namespace brickwork::test
