// What products promise about particular numbers: rounding, long sums, NaN and reproducibility.
#include <omp.h>

#include "support/matmul_case.h"

namespace brickwork::test {
namespace {

class MatmulValues : public MatmulTest {
 protected:
  Operand operand(const Dims& shape, DType dtype, int block, double density = 1) {
    return {shape, dtype, {.block = block, .density = density}, device(), random};
  }

  static Expected exactly(const Values& values) { return {values, Values(values.size())}; }
};

TEST_P(MatmulValues, NaNDoesNotSpreadThroughAnAbsentBlock) {
  for (const int block : {16, 32, 64, 128}) {
    for (int sparse = 1; sparse < kArrangements; ++sparse) {
      MatmulCase test{
          .rows = 2 * block + 8, .inner = 2 * block + 8, .cols = block + 8, .precision = any_precision()};
      test.a_value = test.b_value = [&](const Place& place) {
        const bool is_marked = place.row == block + 1 && place.col == 2;
        return is_marked ? kNaN
               : place.row == 3 && place.col == block + 2
                   ? kInfinity
                   : random.uniform(0.25, 1) * (random.chance(0.5) ? 1 : -1);
      };
      test.a.blocks = test.b.blocks = [](int64_t, int64_t row, int64_t col) { return (row + col) % 2 == 0; };
      check(test.arrange(sparse, static_cast<int>(random.below(kArrangements)), block, 0.9));
    }
  }
}

TEST_P(MatmulValues, RoundsOnceToNearestEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // From `big` on the dtype holds even integers only. Row i adds i ones to it, each from a block of its
    // own.
    const double big = 1 / unit_roundoff(dtype);
    constexpr std::array<double, 8> kRounded = {0, 0, 2, 4, 4, 4, 6, 8};
    for (const int block : {0, 16, 64}) {
      Operand a = operand({8, 512}, dtype, block);
      Operand b = operand({512, 8}, dtype, 0);
      Operand out = operand({8, 8}, dtype, 0);
      a.fill([&](const Place& at) {
        return at.col == 0 ? big : at.col % 64 == 0 && at.col / 64 <= at.row ? 1 : 0;
      });
      b.fill([](const Place& at) { return at.col % 2 == 0 ? 1.0 : -1.0; });
      matmul(a.view(), b.view(), out.view());
      Values expected;
      for (int i = 0; i < 64; ++i) expected.push_back((big + kRounded[i / 8]) * (i % 2 == 0 ? 1 : -1));
      EXPECT_TRUE(out.holds(exactly(expected))) << dtype << " at block " << block;
    }
  }
}

TEST_P(MatmulValues, LongSumsDoNotSaturate) {
  for (const auto& [terms, inner] : {std::pair{1, 65'536}, {4096, 16}}) {
    for (const int block : {0, 16}) {
      Operand a = operand({terms, 2, inner}, DType::kBFloat16, block);
      Operand b = operand({terms, inner, 2}, DType::kBFloat16, 0);
      Operand out = operand({2, 2}, DType::kBFloat16, 16 - block);
      a.fill([](const Place&) { return 1.0; });
      b.fill([](const Place&) { return 1.0; });
      matmul(a.view(), b.view(), out.view());
      EXPECT_TRUE(out.holds(exactly(Values(4, 65'536)))) << terms << " terms, block " << block;
    }
  }
}

TEST_P(MatmulValues, KeepsEveryFloat16) {
  Operand a = operand({1 << 16, 1}, DType::kFloat16, 0);
  a.for_each(
      [](const Place& at, std::byte* address) { write_as(address, static_cast<std::uint16_t>(at.row)); });
  a.upload();
  Operand b = operand({1, 2}, DType::kFloat16, 16);
  b.fill([](const Place& at) { return at.col == 0 ? 1.0 : 2.0; });
  Operand out = operand({1 << 16, 2}, DType::kFloat16, 0);
  matmul(a.view(), b.view(), out.view());
  Values expected;
  for (const double value : a.values()) {
    expected.insert(expected.end(), {value, std::abs(value) >= 32'768 ? value * kInfinity : 2 * value});
  }
  EXPECT_TRUE(out.holds(exactly(expected)));
}

TEST_P(MatmulValues, SameBitsWithAnyNumberOfThreads) {
  const int usual_threads = omp_get_max_threads();
  for (int sparse = 0; sparse < kArrangements; ++sparse) {
    const DType dtype = sparse % 3 == 0 ? DType::kBFloat16 : DType::kFloat32;
    Operand a = operand({2, 200, 400}, dtype, (sparse & 1) != 0 ? 16 : 0, 0.5);
    Operand b = operand({400, 200}, dtype, (sparse & 2) != 0 ? 16 : 0, 0.5);
    const Operand blank = operand({200, 200}, dtype, (sparse & 4) != 0 ? 16 : 0, 0.5);
    for (Operand* factor : {&a, &b}) factor->fill([&](const Place&) { return random.uniform(-1, 1); });
    Values first;
    for (const int threads : {1, 2, 7}) {
      omp_set_num_threads(threads);
      Operand out = blank.alike(Memory::kContiguous);
      matmul(a.view(), b.view(), out.view(), poisoned_context());
      out.download();
      if (first.empty()) first = out.values();
      EXPECT_TRUE(out.holds(exactly(first))) << threads << " threads, sparse operands " << sparse;
    }
  }
  omp_set_num_threads(usual_threads);
}

INSTANTIATE_TEST_SUITE_P(, MatmulValues, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
