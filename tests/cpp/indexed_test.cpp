#include <algorithm>

#include "support/indexed_case.h"

namespace brickwork::test {
namespace {

constexpr std::array kIndexTypes = {DType::kInt32, DType::kInt64};
constexpr std::array kCommonTypes = {DType::kBFloat16, DType::kFloat32, DType::kInt64};

class Indexed : public IndexedTest {
 protected:
  /// Along the last three axes, with the dtypes left to chance.
  void sweep(IndexedCase test) {
    for (const int axis : {-1, -2, -3}) {
      test.axis = axis;
      test.dtype = any_of(kCommonTypes, random);
      test.index_dtype = any_of(kIndexTypes, random);
      check(test);
    }
  }

  static Dims with_size(Dims shape, int axis, int64_t size) {
    shape[axis] = size;
    return shape;
  }
};

TEST_P(Indexed, EveryDtypeAndAxis) {
  const Storage most{.block = 16, .density = 0.7};
  for (const DType dtype : kAllTypes) {
    for (const int axis : {0, 1, 2}) {
      for (const DType index_dtype : kIndexTypes)
        check({.shape = {3, 21, 32},
               .axis = axis,
               .dtype = dtype,
               .index_dtype = index_dtype,
               .table = most,
               .index = most});
    }
  }
}

TEST_P(Indexed, EveryBlockSize) {
  for (const int block : {16, 32, 64, 128}) {
    const Storage storage{.block = block, .density = 0.6};
    sweep({.shape = {2, (block < 128 ? 2 : 1) * block, 2 * block}, .table = storage, .index = storage});
    sweep({.shape = {2, block + 3, block + 13}, .table = storage, .index = storage});
  }
  sweep({.shape = {2, 20, 270}, .table = {.block = 256}, .index = {.block = 256}});
}

TEST_P(Indexed, BetweenBlockSizes) {
  for (const auto& [table, index] : {std::pair{16, 32}, {32, 16}, {16, 128}, {128, 16}, {64, 32}})
    sweep({.shape = {2, 70, 140}, .table = {.block = table}, .index = {.block = index}});
}

TEST_P(Indexed, IndexOfAnotherShape) {
  const Dims shape = {3, 50, 70};
  for (const int axis : {0, 1, 2}) {
    for (const Dims& smaller :
         {Dims{2, 50, 70}, Dims{3, 20, 70}, Dims{3, 50, 32}, Dims{3, 49, 65}, Dims{1, 1, 1}}) {
      for (const int64_t length : {smaller[axis], 2 * shape[axis] + 1}) {
        check({.shape = shape,
               .axis = axis,
               .index_shape = with_size(smaller, axis, length),
               .dtype = any_of(kCommonTypes, random),
               .table = {.block = random.chance(0.5) ? 16 : 32, .density = 0.7},
               .index = {.block = 16}});
      }
    }
  }
}

TEST_P(Indexed, SeveralBatchAxes) {
  const Dims shape = {2, 3, 4, 5, 20};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    for (const Dims& index_shape :
         {shape, Dims{2, 2, 3, 5, 20}, Dims{1, 3, 1, 5, 20}, with_size(shape, axis, 7)})
      check({.shape = shape,
             .axis = axis,
             .index_shape = index_shape,
             .table = {.block = 16},
             .index = {.block = 16}});
  }
  for (const int axis : {0, 1})
    check({.shape = {40, 50}, .axis = axis, .table = {.block = 16}, .index = {.block = 16}});
  check({.shape = {2, 1, 3, 5, 20},
         .axis = 1,
         .index_shape = Dims{2, 4, 3, 5, 20},
         .table = {.block = 16},
         .index = {.block = 16}});
}

TEST_P(Indexed, ExpandedLayouts) {
  const std::array batches = {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}};
  for (const Dims& batch : batches) {
    for (int axis = 0; axis < 5; ++axis) {
      check({.shape = {2, 3, 2, 18, 20},
             .axis = axis,
             .table = {.block = 16, .source_batch = batch},
             .index = {.block = 16, .source_batch = any_of(batches, random)}});
    }
  }
}

TEST_P(Indexed, ManyDuplicates) {
  for (const DType dtype : {DType::kBool, DType::kInt8, DType::kInt16, DType::kFloat16, DType::kBFloat16,
                            DType::kFloat32, DType::kComplex128}) {
    for (const int axis : {-1, -2, -3}) {
      const Dims shape = {3, 17, 17};
      check({.shape = shape,
             .axis = axis,
             .index_shape = with_size(shape, axis, axis == -3 ? 40 : 300),
             .dtype = dtype,
             .table = {.block = 16, .density = 1},
             .index = {.block = 16, .density = 0.8},
             .indices = [&](const Place&) { return random.below(3); }});
    }
  }
}

TEST_P(Indexed, NegativeAndSpecialValues) {
  for (const DType dtype : kFloatTypes) {
    for (const Draw draw : {Draw::kNegative, Draw::kSpecial}) {
      for (const int axis : {-1, -2, -3})
        check({.shape = {3, 24, 40},
               .axis = axis,
               .dtype = dtype,
               .table = {.block = 16, .density = 0.8},
               .index = {.block = 16},
               .draw = draw});
    }
  }
}

TEST_P(Indexed, HalfSumsDoNotSaturate) {
  const Storage full{.block = 16, .density = 1};
  check({.shape = {1, 1},
         .index_shape = Dims{1, 65'536},
         .dtype = DType::kBFloat16,
         .table = full,
         .index = full,
         .draw = Draw::kOnes});
  check({.shape = {1, 1},
         .axis = 0,
         .index_shape = Dims{4096, 1},
         .dtype = DType::kFloat16,
         .table = full,
         .index = full,
         .draw = Draw::kOnes});
}

// Too long for any cache or shared memory.
TEST_P(Indexed, LongFibres) {
  const Storage most{.block = 16, .density = 0.9};
  check({.shape = {3, 70'000},
         .dtype = DType::kBFloat16,
         .table = most,
         .index = {.block = 16, .density = 0.2}});
  check({.shape = {9000, 33},
         .axis = 0,
         .index_shape = Dims{700, 33},
         .table = {.block = 32},
         .index = {.block = 32}});
  check({.shape = {600, 5, 33},
         .axis = 0,
         .index_shape = Dims{50, 5, 33},
         .dtype = DType::kFloat16,
         .table = {.block = 32},
         .index = {.block = 32}});
}

// A GPU gives shared memory to fibres of the usual length, and these have a few far longer ones.
TEST_P(Indexed, FibresOfVeryDifferentLengths) {
  for (const int axis : {-1, -2}) {
    const Grid::Rule one_full = [=](int64_t, int64_t row, int64_t col) {
      return (axis == -1 ? row : col) == 1 || (row + col) % 50 == 0;
    };
    const Storage storage{.block = 16, .blocks = one_full};
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      check({.shape = with_size({125, 125}, axis, axis == -1 ? 4499 : 1499),
             .axis = axis,
             .dtype = dtype,
             .table = storage,
             .index = storage});
    }
  }
}

// Along a batch axis, a GPU shares its threads equally among the matrices.
TEST_P(Indexed, MatricesOfVeryDifferentSizes) {
  const Grid::Rule one_full = [](int64_t matrix, int64_t row, int64_t col) {
    return matrix == 1 || (matrix != 3 && row + col == 2);
  };
  check({.shape = {5, 160, 160},
         .axis = 0,
         .table = {.block = 16},
         .index = {.block = 16, .blocks = one_full}});
}

// On a GPU, a warp or half of one looks up that many matrices at a time, up to a limit.
TEST_P(Indexed, LongBatchAxes) {
  for (const auto& [table, index] : {std::pair{16, 16}, {32, 16}, {16, 32}, {32, 64}, {64, 32}}) {
    for (const int64_t matrices : {33, 129, 257}) {
      check({.shape = {matrices, 35, 70},
             .axis = 0,
             .index_shape = Dims{3, 35, 70},
             .table = {.block = table},
             .index = {.block = index}});
    }
  }
}

// As relative positions are: neighbours mostly share their target.
TEST_P(Indexed, ClampedDistances) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    for (const int axis : {-1, -2}) {
      check({.shape = with_size({2, 200, 200}, axis, 40),
             .axis = axis,
             .index_shape = Dims{2, 200, 200},
             .dtype = dtype,
             .table = {.block = 32, .density = 0.9},
             .index = {.block = 32, .density = 0.8},
             .indices = [](const Place& at) { return std::clamp<int64_t>(at.row - at.col, 0, 39); }});
    }
  }
}

TEST_P(Indexed, NothingToMove) {
  const Storage empty{.block = 16, .blocks = [](auto...) { return false; }};
  const Storage some{.block = 16};
  sweep({.shape = {2, 20, 40}, .table = empty, .index = some});
  sweep({.shape = {2, 20, 40}, .table = some, .index = empty});
  sweep({.shape = {1, 1, 1}, .table = some, .index = some});
  for (const int axis : {0, 1, 2}) {
    const Dims shape = {2, 20, 40};
    sweep({.shape = shape, .index_shape = with_size(shape, axis, 0), .table = some, .index = some});
    for (const bool check_indices : {true, false}) {
      check({.shape = with_size(shape, axis, 0),
             .axis = axis,
             .index_shape = shape,
             .table = some,
             .index = some,
             .indices = [](const Place&) { return 0; },
             .check_indices = check_indices});
    }
  }
}

TEST_P(Indexed, IndicesOutOfRange) {
  const Dims shape = {3, 21, 40};
  for (const int axis : {0, 1, 2}) {
    const int64_t size = shape[axis];
    for (const DType index_dtype : kIndexTypes) {
      std::vector<int64_t> bad = {size, -1, size + 16, std::numeric_limits<std::int32_t>::min(),
                                  std::numeric_limits<std::int32_t>::max()};
      // These are in range once cut to 32 bits.
      if (index_dtype == DType::kInt64)
        bad.insert(bad.end(), {int64_t{1} << 32, std::numeric_limits<int64_t>::min()});
      IndexedCase test{.shape = shape,
                       .axis = axis,
                       .index_dtype = index_dtype,
                       .table = {.block = 16},
                       .index = {.block = 16}};
      for (const int64_t value : bad) {
        test.indices = [&](const Place& at) {
          return at.matrix == 2 && at.row == 20 && at.col == 39 ? value : random.below(size);
        };
        check(test);
      }
      test.indices = [&](const Place&) {
        return random.chance(0.3) ? any_of(bad, random) : random.below(size);
      };
      for (const bool check_indices : {true, false}) {
        test.dtype = any_of(kCommonTypes, random);
        test.check_indices = check_indices;
        check(test);
      }
    }
  }
}

TEST_P(Indexed, IrregularMemory) {
  for (const Memory memory : kIrregularMemories) {
    const Storage storage{.block = 16, .memory = memory};
    sweep({.shape = {2, 21, 40}, .table = storage, .index = storage, .memory = memory});
  }
}

TEST_P(Indexed, DeterministicSumsRepeatBitForBit) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kFloat64, DType::kComplex64}) {
    for (const int axis : {-1, -2, -3}) {
      check_reproducible({.shape = {10, 96, 96},
                          .axis = axis,
                          .dtype = dtype,
                          .table = {.block = 32, .density = 1},
                          .index = {.block = 32, .density = 0.9},
                          .indices = [&](const Place&) { return random.below(2); }});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Indexed, testing::ValuesIn(fastest_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
