#include "support/softmax_case.h"

namespace brickwork::test {
namespace {

class Softmax : public SoftmaxTest {
 protected:
  void check_every_dtype(SoftmaxCase test) {
    for (const DType dtype : kFloatTypes) {
      test.dtype = dtype;
      check(test);
    }
  }
};

TEST_P(Softmax, WholeAndRaggedBlocks) {
  for (const int block : {16, 32, 64, 128, 256}) {
    for (const int cut : {0, 8, 13}) {
      check_every_dtype({.shape = {block < 128 ? 3 : 1, 2 * block - cut, (block < 256 ? 3 : 2) * block - cut},
                         .storage = {.block = block, .density = 0.6}});
    }
  }
}

TEST_P(Softmax, TinySizes) {
  for (const int block : {16, 128}) {
    for (const Dims& shape : {Dims{1, 1}, Dims{1, 35}, Dims{35, 1}, Dims{0, 16, 16}}) {
      check_every_dtype({.shape = shape, .storage = {.block = block}});
    }
  }
}

// Kernels keep a row in registers or in a cache while it fits.
TEST_P(Softmax, RowsOfEveryLength) {
  for (const int block : {16, 64}) {
    const Grid::Rule growing = [](int64_t, int64_t row, int64_t col) { return col < row * row; };
    const int64_t rows = block == 16 ? 14 : 6;
    check_every_dtype({.shape = {rows * block, (rows - 1) * (rows - 1) * block - 3},
                       .storage = {.block = block, .blocks = growing}});
  }
}

TEST_P(Softmax, VeryLongRows) {
  check_every_dtype({.shape = {19, 24'001}, .storage = {.block = 16, .density = 0.95}});
  check({.shape = {3, 70'000}, .dtype = DType::kBFloat16, .storage = {.block = 32, .density = 1}});
  check({.shape = {5, 20'480}, .dtype = DType::kFloat32, .storage = {.block = 128, .density = 1}});
  check({.shape = {18, 20'003},
         .storage = {.block = 32, .density = 1},
         .mask = Grid::random({18, 20'003}, 0.5, random)});
}

// On a GPU these have as few lanes as the others, and whole blocks a kernel of their own.
TEST_P(Softmax, AFewRowsFarAboveTheMean) {
  const Grid::Rule few_long = [](int64_t, int64_t row, int64_t col) {
    return col == row || (row % 16 == 1 && col < 100 + row);
  };
  for (const int64_t cols : {2560, 2555})
    check_every_dtype({.shape = {640, cols}, .storage = {.block = 16, .blocks = few_long}, .scale = -0.7});
  check_every_dtype({.shape = {640, 2560}, .storage = {.block = 16, .blocks = few_long}});
}

// A GPU gives them larger teams, of one warp or of several, in each copy of a matrix.
TEST_P(Softmax, RowsOfGlobalTokens) {
  const Grid::Rule global = [](int64_t matrix, int64_t row, int64_t col) {
    return col == row || (row == 1 + matrix && col % 20 != 3);
  };
  const int64_t scale = device().is_cuda() ? 8 : 1;
  for (const auto& [block, rows, cols] : {std::tuple{16, 80, 640}, {16, 40, 1600}, {64, 128, 800}}) {
    const Dims shape = {rows * scale, cols * scale};
    check_every_dtype({.shape = shape, .storage = {.block = block, .blocks = global}});
    // Some rows keep nothing near their start.
    const Grid mask(shape, [](int64_t, int64_t i, int64_t j) { return j >= 900 * (i % 4) && j % 301 != i; });
    check_every_dtype({.shape = shape, .storage = {.block = block, .blocks = global}, .mask = mask});
  }
  for (const Dims& batch : {Dims{2, 1}, Dims{2}}) {
    check({.shape = {2, 2, 80 * scale - 3, 640 * scale - 5},
           .storage = {.block = 16, .blocks = global, .source_batch = batch}});
  }
}

TEST_P(Softmax, AnyScale) {
  for (const double scale : {0.125, 0.3, 9.0, -0.7, -9.0, 0.0}) {
    const Dims shape = {40, 100};
    check_every_dtype({.shape = shape, .storage = {.block = 32, .density = 0.7}, .scale = scale});
    check_every_dtype(
        {.shape = shape, .storage = {.block = 16}, .scale = scale, .mask = Grid::random(shape, 0.7, random)});
  }
}

TEST_P(Softmax, EmptyRows) {
  const Grid::Rule gaps = [](int64_t matrix, int64_t row, int64_t) { return matrix != 1 && row != 1; };
  check_every_dtype({.shape = {3, 48, 40}, .storage = {.block = 16, .blocks = gaps}});
  check({.shape = {48, 40},
         .storage = {.block = 16, .blocks = [](int64_t, int64_t, int64_t) { return false; }}});
}

TEST_P(Softmax, Patterns) {
  const std::vector<Grid::Rule> rules = {
      [](int64_t, int64_t i, int64_t j) { return j <= i; },
      [](int64_t, int64_t i, int64_t j) { return std::abs(i - j) < 5; },
      [](int64_t, int64_t i, int64_t j) { return i % 3 != 0 && j % 7 != i % 7; },
      [](int64_t, int64_t, int64_t) { return false; },
  };
  for (const int block : {16, 32, 64, 128}) {
    const Dims shape = {2 * block - 5, 2 * block + 9};
    for (const Grid::Rule& rule : rules) {
      check_every_dtype(
          {.shape = shape, .storage = {.block = block, .density = 0.8}, .mask = Grid(shape, rule)});
    }
  }
}

TEST_P(Softmax, BatchesBroadcastAndExpand) {
  for (const Dims& source : {Dims{}, Dims{3}, Dims{2, 1}, Dims{2, 3}}) {
    for (const Dims& pattern : {Dims{}, Dims{3}, Dims{2, 1}, Dims{2, 3}}) {
      check({.shape = {2, 3, 40, 70},
             .storage = {.block = 16, .source_batch = source},
             .mask = Grid::random(with_matrix(pattern, 40, 70), 0.6, random)});
    }
    check_every_dtype({.shape = {2, 3, 40, 70}, .storage = {.block = 32, .source_batch = source}});
  }
}

TEST_P(Softmax, IrregularMemory) {
  for (const Memory memory :
       {Memory::kPitched, Memory::kMisaligned, Memory::kStrided, Memory::kColumnMajor, Memory::kReversed}) {
    check_every_dtype({.shape = {2, 40, 70}, .storage = {.block = 16, .memory = memory}});
  }
  for (const Memory memory : {Memory::kRepeated, Memory::kOneElement}) {
    check({.shape = {2, 32, 64}, .storage = {.block = 16, .memory = memory}});
  }
}

TEST_P(Softmax, ExtremeScores) {
  const Storage storage{.block = 32, .density = 0.8};
  for (const double score : {-262144.0, 262144.0}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      check({.shape = {40, 100}, .dtype = dtype, .storage = storage, .score = [=](const Place&) {
               return score;
             }});
    }
  }
  check_every_dtype({.shape = {40, 100}, .storage = storage, .score = [&](const Place&) {
                       return random.uniform(-900, 50);
                     }});
}

TEST_P(Softmax, ScoresThatAreNotFinite) {
  for (const int64_t cols : {75, 9000}) {
    const Dims shape = {20, cols};
    const auto score = [&](const Place& place) {
      if (place.row == 1 && place.col == 40) return kNaN;
      if (place.row == 2 && place.col == 70) return kInfinity;
      if (place.row == 3 || (place.row == 4 && place.col < cols - 2)) return -kInfinity;
      return place.row == 5 && place.col % 2 == 0 ? -kInfinity : random.uniform(-4, 4);
    };
    const Storage storage{.block = 16, .density = 1};
    const Grid mask(shape, [](int64_t, int64_t, int64_t col) { return col % 9 != 2; });
    check_every_dtype({.shape = shape, .storage = storage, .score = score});
    check({.shape = shape, .storage = storage, .mask = mask, .score = score});
  }
}

INSTANTIATE_TEST_SUITE_P(, Softmax, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
