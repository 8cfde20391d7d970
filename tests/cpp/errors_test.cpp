// Bad arguments raise an error that names the operation and the fault.
#include <functional>

#include "support/grid.h"
#include "support/tiers.h"

namespace brickwork::test {
namespace {

testing::AssertionResult refuses(const std::function<void()>& call, std::string_view op,
                                 std::string_view fault) {
  try {
    call();
  } catch (const ArgumentError& error) {
    const std::string_view message = error.what();
    if (message.starts_with(op) && message.find(fault) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class Errors : public OnTier {
 protected:
  static Tensor dense(const Dims& shape, DType dtype = DType::kFloat32) { return {shape, dtype, device()}; }
  static Layout full(const Dims& shape, int block = 16) { return Layout::full(shape, block, device()); }

  Tensor square = dense({32, 32});
  Layout layout = full({32, 32});
  Tensor values = dense({4, 16, 16});
};

TEST_P(Errors, Layouts) {
  const Tensor grid = dense({2, 2}, DType::kBool);
  for (const int block : {0, 8, 24, -16, 1 << 16}) {
    EXPECT_TRUE(refuses([&] { Layout::from_grid(grid, block); }, "Layout", "expected 16, 32, 64, 128"));
  }
  EXPECT_TRUE(refuses([&] { Layout::from_grid(square, 16); }, "Layout", "expected bool"));
  EXPECT_TRUE(refuses([&] { Layout::from_grid(dense({4}, DType::kBool), 16); }, "Layout", "at least 2"));
  EXPECT_TRUE(refuses([&] { Layout::from_grid(grid, 16, Dims{33, 32}); }, "Layout", "(33, 32)"));
  EXPECT_TRUE(refuses([&] { Layout::from_grid(grid, 16, Dims{32, 16}); }, "Layout", "(32, 16)"));
  EXPECT_TRUE(refuses([&] { full({-1, 32}); }, "Layout.full", "negative"));
  EXPECT_TRUE(refuses([&] { full({int64_t{1} << 40, 32}); }, "Layout.full", "block rows"));
  EXPECT_TRUE(refuses([&] { Layout::random({32, 32}, 16, 1.5, 0, device()); }, "Layout.random", "density"));
  EXPECT_TRUE(refuses([&] { Layout::random({32, 32}, 16, kNaN, 0, device()); }, "Layout.random", "density"));
  EXPECT_TRUE(refuses([&] { full({2, 32, 32}).expand({3}); }, "Layout.expand", "broadcasts"));
  EXPECT_TRUE(refuses([&] { unite(layout, full({32, 48})); }, "layout union", "matrix shape"));
  EXPECT_TRUE(refuses([&] { intersect(layout, full({32, 32}, 32)); }, "layout intersection", "block size"));
  EXPECT_TRUE(refuses([&] { structural_product(layout, full({48, 32})); }, "layout product", "48 rows"));
  EXPECT_TRUE(refuses([&] { write_grid(layout, dense({2, 3}, DType::kBool)); }, "write_grid", "shape"));
}

TEST_P(Errors, Patterns) {
  EXPECT_TRUE(refuses([&] { Pattern::causal(-1, 16, device()); }, "patterns.causal", "-1"));
  EXPECT_TRUE(refuses([&] { Pattern::causal(48, 24, device()); }, "patterns.causal", "block_size is 24"));
  EXPECT_TRUE(refuses([&] { Pattern::window(32, 16, -2, device()); }, "patterns.window", "size is -2"));
  EXPECT_TRUE(refuses([&] { Pattern::global_tokens(32, 16, -2, device()); }, "patterns.global", "count"));
  EXPECT_TRUE(refuses([&] { Pattern::from_mask(square, 16); }, "patterns.from_mask", "expected bool"));
  EXPECT_TRUE(refuses([&] { unite(Pattern::causal(32, 16, device()), Pattern::causal(33, 16, device())); },
                      "pattern union", "matrix shape"));
}

TEST_P(Errors, Matmul) {
  const Tensor out = dense({32, 32});
  const Tensor integers = dense({32, 32}, DType::kInt32);
  const auto fails = [](const BlockView& a, const BlockView& b, const BlockView& result, const char* fault) {
    return refuses([&] { matmul(a, b, result); }, "matmul: ", fault);
  };
  EXPECT_TRUE(fails(square, dense({48, 32}), out, "48 rows"));
  EXPECT_TRUE(fails(square, square, dense({32, 31}), "matrix shape"));
  EXPECT_TRUE(fails(dense({32}), square, out, "at least 2"));
  EXPECT_TRUE(fails(dense({4, 32, 32}), dense({8, 32, 32}), out, "batch shape"));
  EXPECT_TRUE(fails(dense({4, 32, 32}), square, dense({3, 32, 32}), "batch shape"));
  EXPECT_TRUE(fails(square, dense({32, 32}, DType::kFloat16), out, "dtype float16"));
  EXPECT_TRUE(fails(square, square, dense({32, 32}, DType::kFloat64), "dtype float64"));
  EXPECT_TRUE(fails(integers, integers, integers, "dtype int32"));
  EXPECT_TRUE(fails({dense({3, 16, 16}), layout}, square, out, "4 blocks"));
  EXPECT_TRUE(fails({values, layout}, {dense({1, 32, 32}), full({32, 32}, 32)}, out, "block size"));
  EXPECT_TRUE(
      fails(TensorView::contiguous(nullptr, DType::kFloat32, {32, 32}, device()), square, out, "no data"));
  EXPECT_TRUE(fails(square, square, TensorView{out.view().data, DType::kFloat32, device(), {32, 32}, {0, 1}},
                    "stride of 0"));
  TensorView elsewhere = square;
  elsewhere.device = device().is_cuda() ? Device::cpu() : Device::cuda();
  EXPECT_TRUE(fails(square, elsewhere, out, "device"));
}

TEST_P(Errors, Softmax) {
  const Tensor out = dense({4, 16, 16});
  const Tensor integers = dense({4, 16, 16}, DType::kInt64);
  const Pattern batched =
      Pattern::from_mask(Grid({2, 32, 32}, [](auto...) { return true; }).tensor(device()), 16);
  EXPECT_TRUE(refuses([&] { softmax(integers, layout, integers); }, "softmax", "dtype int64"));
  EXPECT_TRUE(refuses([&] { softmax(values, layout, dense({5, 16, 16})); }, "softmax", "4 blocks"));
  EXPECT_TRUE(refuses([&] { softmax(values, layout, out, 1, Pattern::causal(32, 32, device())); }, "softmax",
                      "block size"));
  EXPECT_TRUE(refuses([&] { softmax(values, layout, out, 1, batched); }, "softmax", "batch shape"));
  EXPECT_TRUE(refuses([&] { softmax_backward(dense({4, 16, 16}, DType::kFloat16), values, layout, out); },
                      "softmax_backward", "dtype"));
}

TEST_P(Errors, Copy) {
  EXPECT_TRUE(refuses([&] { copy(dense({32, 33}), {values, layout}); }, "copy", "matrix shape"));
  EXPECT_TRUE(refuses([&] { copy(dense({32, 32}, DType::kInt32), square); }, "copy", "dtype"));
  EXPECT_TRUE(refuses([&] { copy(dense({2, 32, 32}), square); }, "copy", "broadcasts"));
}

TEST_P(Errors, ABadTierLeavesTheForcedOneInUse) {
  EXPECT_TRUE(refuses([] { force_tiers("avx3"); }, "force_tiers", "avx3"));
  EXPECT_TRUE(refuses([] { force_tiers("sm80,sm90"); }, "force_tiers", "at most one"));
  EXPECT_EQ(active_tier(device()), GetParam().name);
  force_tiers("");
  EXPECT_EQ(active_tier(device()), available_tiers(device()).back());
}

INSTANTIATE_TEST_SUITE_P(, Errors, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
