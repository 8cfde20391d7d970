#include <numeric>

#include "support/operand.h"
#include "support/tiers.h"

namespace brickwork::test {
namespace {

constexpr int kBlock = 16;
// Around one and two words of the bit mask.
constexpr std::array<int64_t, 8> kLengths = {1, 5, 31, 32, 33, 63, 64, 65};

/// Tests the index by using it: tags each block with its position, and reads the tags through a copy.
testing::AssertionResult finds_its_blocks(const LayoutView& layout, const Grid& grid) {
  const Tensor host({layout.nnz()}, DType::kInt32);
  std::iota(host.data<std::int32_t>(), host.data<std::int32_t>() + layout.nnz(), 1);
  const Tensor tags = host.to(layout.device);
  const BlockView tagged({tags.view().data, DType::kInt32, layout.device, layout.values_shape(), {1, 0, 0}},
                         layout);
  const Tensor dense(layout.shape, DType::kInt32, layout.device);
  copy(tagged, dense);

  const Tensor result = dense.to(Device::cpu());
  const int64_t matrices = layout.batch().product();
  Mismatches mismatches;
  std::int32_t position = 0;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t row = 0; row < layout.block_rows(); ++row) {
      for (int64_t col = 0; col < layout.block_cols(); ++col) {
        const std::int32_t expected = grid.at(matrix, row, col) ? ++position : 0;
        const int64_t corner = (matrix * layout.shape[-2] + row * layout.block_size) * layout.shape[-1] +
                               col * layout.block_size;
        const std::int32_t actual = result.data<std::int32_t>()[corner];
        if (actual != expected) mismatches.add({matrix, row, col}, actual, expected);
      }
    }
  }
  return mismatches.result(grid.shape().product());
}

testing::AssertionResult describes(const Layout& layout, const Grid& grid) {
  testing::AssertionResult result = same(Grid::of(layout), grid);
  if (!result) return result << "\nin the grid " << grid.shape();
  if (layout.nnz() != grid.count()) {
    return testing::AssertionFailure() << "nnz is " << layout.nnz() << ", expected " << grid.count();
  }
  result = finds_its_blocks(layout, grid);
  if (!result) return result << "\nin the block positions of " << grid.shape();
  return finds_its_blocks(layout.transposed(), grid.transposed())
         << "\nin the transposed block positions of " << grid.shape();
}

class Layouts : public OnTier {
 protected:
  Layout build(const Grid& grid) const {
    return Layout::from_grid(grid.tensor(device()), kBlock, {}, context);
  }

  Random random;
  Context context = poisoned_context();
};

TEST_P(Layouts, GridRoundTrip) {
  for (const int64_t rows : kLengths) {
    for (const int64_t cols : kLengths) {
      const Grid grid = Grid::random({rows, cols}, random.uniform(0.1, 0.9), random);
      ASSERT_TRUE(describes(build(grid), grid));
    }
  }
}

TEST_P(Layouts, BatchesAndExtremes) {
  for (const Dims& shape : {Dims{3, 33, 5}, Dims{2, 3, 4, 35}, Dims{1, 1025}, Dims{1025, 1}, Dims{0, 3},
                            Dims{3, 0}, Dims{0, 2, 2}}) {
    for (const double density : {0.0, 0.03, 0.5, 1.0}) {
      const Grid grid = Grid::random(shape, density, random);
      EXPECT_TRUE(describes(build(grid), grid));
    }
  }
}

TEST_P(Layouts, StridedGrid) {
  const Grid grid = Grid::random({2, 7, 35}, 0.5, random);
  const Tensor cells = grid.tensor(device());
  EXPECT_TRUE(describes(Layout::from_grid(cells.view().transposed(), kBlock), grid.transposed()));
}

TEST_P(Layouts, RaggedShape) {
  const Grid grid = Grid::random({2, 3, 4}, 0.5, random);
  const Layout layout = Layout::from_grid(grid.tensor(device()), 32, Dims{65, 127});
  EXPECT_EQ(layout.view().shape, (Dims{2, 65, 127}));
  EXPECT_EQ(layout.transposed().view().shape, (Dims{2, 127, 65}));
  EXPECT_EQ(layout.view().values_shape(), (Dims{grid.count(), 32, 32}));
  EXPECT_TRUE(describes(layout, grid));
}

TEST_P(Layouts, Full) {
  const Layout layout = Layout::full({2, 3, 33 * kBlock - 1, 20}, kBlock, device(), context);
  EXPECT_TRUE(describes(layout, Grid::random({2, 3, 33, 2}, 1, random)));
}

TEST_P(Layouts, SetAlgebra) {
  for (const int64_t cols : kLengths) {
    const Grid a = Grid::random({2, 1, 5, cols}, 0.4, random);
    const Grid b = Grid::random({3, 5, cols}, 0.6, random);
    const Layout turned_b = build(b.transposed()).transposed();
    EXPECT_TRUE(describes(unite(build(a), turned_b, context), a | b));
    EXPECT_TRUE(describes(intersect(build(a), turned_b, context), a & b));
    const Grid absent(b.shape(),
                      [&](int64_t matrix, int64_t row, int64_t col) { return !b.at(matrix, row, col); });
    EXPECT_TRUE(describes(complement(turned_b.expand({2, 3}), context), absent.expand({2, 3})));
  }
}

TEST_P(Layouts, StructuralProduct) {
  for (const int64_t inner : kLengths) {
    const Grid a = Grid::random({2, 1, 4, inner}, 0.15, random);
    const Grid b = Grid::random({3, inner, 34}, 0.15, random);
    const Grid expected({2, 3, 4, 34}, [&](int64_t matrix, int64_t row, int64_t col) {
      for (int64_t k = 0; k < inner; ++k) {
        if (a.at(matrix / 3, row, k) && b.at(matrix % 3, k, col)) return true;
      }
      return false;
    });
    EXPECT_TRUE(describes(structural_product(build(a), build(b), context), expected));
  }
}

TEST_P(Layouts, Expand) {
  const Dims batch = {2, 3, 4};
  for (const Dims& source :
       {Dims{}, Dims{4}, Dims{3, 4}, Dims{2, 1, 1}, Dims{2, 3, 1}, Dims{3, 1}, Dims{2, 1, 4}, batch}) {
    const Grid grid = Grid::random(with_matrix(source, 3, 5), 0.5, random);
    const Layout expanded = build(grid).expand(batch, context);
    EXPECT_TRUE(describes(expanded, grid.expand(batch))) << "from " << source;
    EXPECT_TRUE(describes(expanded.expand({2, 2, 3, 4}, context), grid.expand({2, 2, 3, 4})))
        << "from " << source;
    EXPECT_TRUE(equal(expanded, build(grid.expand(batch)), context)) << "from " << source;
  }
}

TEST_P(Layouts, EqualSeesOneMovedBlock) {
  const auto with_block_at = [&](int64_t place) {
    return build(Grid({2, 3, 70}, [=](int64_t matrix, int64_t row, int64_t col) {
      return col == (matrix + row == 3 ? place : 0);
    }));
  };
  EXPECT_TRUE(equal(with_block_at(69), with_block_at(69), context));
  EXPECT_FALSE(equal(with_block_at(69), with_block_at(68), context));
  const Layout upper = build(Grid({4, 4}, [](int64_t, int64_t row, int64_t col) { return row < col; }));
  EXPECT_FALSE(equal(upper, upper.transposed(), context));
  EXPECT_FALSE(equal(upper, upper.expand({1}), context));
}

TEST_P(Layouts, RandomIsTheSameOnEveryDevice) {
  const Dims shape = {3, 40 * kBlock, 70 * kBlock - 2};
  const Layout layout = Layout::random(shape, kBlock, 0.3, 7, device(), context);
  EXPECT_TRUE(describes(layout, Grid::of(Layout::random(shape, kBlock, 0.3, 7))));
  EXPECT_FALSE(equal(layout, Layout::random(shape, kBlock, 0.3, 8, device())));
  // Five standard deviations.
  EXPECT_NEAR(static_cast<double>(layout.nnz()), 0.3 * 8400, 210);
  EXPECT_EQ(Layout::random(shape, kBlock, 0, 7, device()).nnz(), 0);
  EXPECT_EQ(Layout::random(shape, kBlock, 1, 7, device()).nnz(), 8400);
}

TEST_P(Layouts, MovesBetweenDevices) {
  const Grid grid = Grid::random({3, 1, 9, 35}, 0.4, random);
  const Layout moved = Layout::from_grid(grid.tensor({}), kBlock).expand({3, 2}).transposed().to(device());
  EXPECT_TRUE(describes(moved, grid.expand({3, 2}).transposed()));
  EXPECT_TRUE(describes(build(grid).to(Device::cpu()), grid));
}

TEST_P(Layouts, FromDenseFindsSingleElements) {
  for (const DType dtype : kFloatTypes) {
    for (const Memory memory : {Memory::kContiguous, Memory::kColumnMajor, Memory::kStrided}) {
      for (const int block : {16, 64}) {
        const Dims shape = {2, 2 * block + 1, 600};
        std::vector<bool> marked(int64_t{2} * 3 * 600);
        const auto block_of = [](int64_t matrix, int64_t row, int64_t col) {
          return (matrix * 3 + row) * 600 + col;
        };
        Operand x(shape, dtype, {.memory = memory}, device(), random);
        x.fill([&](const Place& place) {
          if (!random.chance(0.7 / (block * block))) return random.chance(0.5) ? 0.0 : -0.0;
          marked[block_of(place.matrix, place.row / block, place.col / block)] = true;
          return random.chance(0.3) ? kNaN : -0x1p-20;
        });
        const Grid expected({2, 3, ceil_div(600, block)},
                            [&](int64_t matrix, int64_t row, int64_t col) -> bool {
                              return marked[block_of(matrix, row, col)];
                            });
        EXPECT_TRUE(describes(Layout::from_dense(x.view().values, block, context), expected)) << dtype;
      }
    }
  }
}

TEST_P(Layouts, FromDenseSeesEveryByte) {
  for (const DType dtype :
       {DType::kBool, DType::kInt16, DType::kInt32, DType::kInt64, DType::kComplex64, DType::kComplex128}) {
    const int64_t bytes = element_size(dtype);
    const Tensor x({1, 2 * bytes * kBlock}, dtype);
    std::memset(x.view().data, 0, 2 * bytes * kBlock * bytes);
    for (int64_t byte = 0; byte < bytes; ++byte) x.data<std::uint8_t>()[2 * byte * kBlock * bytes + byte] = 1;
    const Grid expected({1, 2 * bytes}, [](int64_t, int64_t, int64_t col) { return col % 2 == 0; });
    EXPECT_TRUE(describes(Layout::from_dense(x.to(device()), kBlock, context), expected)) << dtype;
  }
}

INSTANTIATE_TEST_SUITE_P(, Layouts, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
