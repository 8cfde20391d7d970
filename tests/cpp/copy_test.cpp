#include "support/copy_case.h"

namespace brickwork::test {
namespace {

class Copy : public CopyTest {
 protected:
  DType any_dtype() { return any_of(kOneTypePerSize, random); }

  /// Dense and sparse on each side, in every transposition.
  void sweep(CopyCase test, int block) {
    for (int mode = 0; mode < 16; ++mode) {
      test.x.block = (mode & 1) != 0 ? block : 0;
      test.out.block = (mode & 2) != 0 ? block : 0;
      test.x.transposed = (mode & 4) != 0;
      test.out.transposed = (mode & 8) != 0;
      test.has_fill = random.chance(0.5);
      check(test);
    }
  }
};

TEST_P(Copy, EveryElementAndBlockSize) {
  for (const DType dtype : kOneTypePerSize) {
    for (const int block : {16, 32, 64, 128}) {
      const int across = block < 64 ? 3 : 2;
      for (const int cut : {0, 8, 3}) {
        if (block == 128 && cut == 8) continue;
        sweep({.shape = {2 * block - cut, across * block - cut}, .dtype = dtype}, block);
      }
    }
  }
}

TEST_P(Copy, LargerBlocks) {
  sweep({.shape = {264, 512}, .dtype = DType::kFloat16}, 256);
  sweep({.shape = {130, 515}, .dtype = DType::kUInt8}, 512);
}

// Large enough for the CPU to write past its caches.
TEST_P(Copy, BlocksIntoALargeOutput) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    CopyCase test{.shape = {1100, 8192 / element_size(dtype)}, .dtype = dtype};
    for (const int block : {16, 128}) {
      test.out = {.block = block, .density = 0.97};
      check(test);
    }
  }
}

TEST_P(Copy, TransposedBlocksIntoALargeOutput) {
  // Copies have no tiers on a CPU, and these are slow to check.
  if (!device().is_cuda() && GetParam().name != "baseline") GTEST_SKIP();
  for (const DType dtype : kOneTypePerSize) {
    for (const int block : {16, 32, 64, 128}) {
      const Storage out{.block = block, .density = 1};
      const Storage x{.block = block, .transposed = true, .density = 0.9};
      check({.shape = {1030, 8192 / element_size(dtype)}, .dtype = dtype, .x = x, .out = out});
    }
  }
}

TEST_P(Copy, TinyAndEmptySizes) {
  for (const Dims& shape :
       {Dims{1, 1}, Dims{1, 37}, Dims{37, 1}, Dims{3, 5}, Dims{0, 20}, Dims{20, 0}, Dims{0, 20, 20}}) {
    for (const int block : {16, 64}) sweep({.shape = shape, .dtype = any_dtype()}, block);
  }
}

TEST_P(Copy, ManyBlocksInARow) {
  sweep({.shape = {20, 4200}, .dtype = DType::kFloat32}, 16);
  sweep({.shape = {2, 136, 1104}, .dtype = DType::kBFloat16}, 32);
}

TEST_P(Copy, BetweenBlockSizes) {
  for (const int from : {16, 32, 128, 256}) {
    for (const int to : {16, 64, 256}) {
      for (const bool transposed : {false, true}) {
        check({.shape = {275, 296},
               .dtype = any_dtype(),
               .x = {.block = from, .transposed = transposed},
               .out = {.block = to},
               .has_fill = random.chance(0.5)});
      }
    }
  }
}

// A CPU has a loop for each width of a block's rows, and another where it writes past its caches.
TEST_P(Copy, BlocksSplitAndJoinedAtEveryWidth) {
  if (!device().is_cuda() && GetParam().name != "baseline") GTEST_SKIP() << "copies have no tiers on a CPU";
  const auto both_ways = [&](const Dims& shape, DType dtype, int small, int large, double density) {
    for (const auto& [from, to] : {std::pair{small, large}, {large, small}}) {
      check({.shape = shape,
             .dtype = dtype,
             .x = {.block = from},
             .out = {.block = to, .density = density},
             .has_fill = random.chance(0.5)});
    }
  };
  for (const DType dtype : kOneTypePerSize) {
    both_ways({2, 70, 1100}, dtype, 16, 32, 0.7);
    both_ways({2, 130, 260}, dtype, 16, 128, 0.7);
    both_ways({260, 260}, dtype, 64, 128, 0.7);
  }
  both_ways({1100, 1024}, DType::kFloat64, 16, 32, 0.97);
}

TEST_P(Copy, LayoutWithoutBlocks) {
  const Storage empty{.blocks = [](int64_t, int64_t, int64_t) { return false; }};
  sweep({.shape = {2, 40, 50}, .x = empty}, 16);
  sweep({.shape = {2, 40, 50}, .out = empty}, 16);
}

TEST_P(Copy, BatchesBroadcastAndExpand) {
  const Dims shape = {2, 3, 2, 24, 40};
  for (const Dims& batch : {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}}) {
    sweep({.shape = shape, .dtype = any_dtype(), .x_batch = batch}, 16);
    sweep(
        {.shape = shape, .dtype = any_dtype(), .x = {.source_batch = batch}, .out = {.source_batch = batch}},
        16);
  }
}

// A GPU has a kernel of its own for these, if the matrices follow each other.
TEST_P(Copy, WholeBlocksOfADenseBatch) {
  for (const Dims& batch : {Dims{2, 3}, Dims{2, 1}, Dims{3}, Dims{}}) {
    for (const DType dtype : kOneTypePerSize) {
      const Storage out{.block = 16 << random.below(3)};
      check({.shape = {2, 3, 128, 64}, .dtype = dtype, .out = out, .x_batch = batch});
    }
  }
  for (const Memory memory : kIrregularMemories)
    check({.shape = {2, 64, 96}, .dtype = DType::kFloat32, .x = {.memory = memory}, .out = {.block = 32}});
}

TEST_P(Copy, IrregularMemory) {
  for (const Memory memory : kIrregularMemories) {
    for (const DType dtype : kOneTypePerSize) {
      sweep({.shape = {2, 48, 37}, .dtype = dtype, .x = {.memory = memory}}, 32);
      if (memory < Memory::kRepeated)
        sweep({.shape = {2, 37, 48}, .dtype = dtype, .out = {.memory = memory}}, 32);
    }
  }
}

TEST_P(Copy, BroadcastRowsAndColumnsAtEveryBlockSize) {
  for (const Memory memory : {Memory::kOneRow, Memory::kOneColumn}) {
    for (const int block : {16, 64, 128})
      sweep({.shape = {128, 128}, .dtype = any_dtype(), .x = {.memory = memory}}, block);
  }
}

INSTANTIATE_TEST_SUITE_P(, Copy, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
