// A block-sparse matrix times a dense one, and the gradient of the sparse one. Usage: matmul [cpu | cuda]
#include <array>
#include <vector>

#include "example.h"

namespace {

constexpr int kBlock = 32;
constexpr int kBlockRows = 8;
constexpr int kBlockCols = 6;
constexpr int kRows = kBlockRows * kBlock;
constexpr int kInner = kBlockCols * kBlock;
constexpr int kCols = 100;

bool is_stored(int block_row, int block_col) { return (block_row + 2 * block_col) % 5 < 2; }

struct Expected {
  std::vector<double> out;
  std::vector<double> grad_values;
};

/// Plain loops over the stored blocks, which follow the row-major order of the grid.
Expected reference(const float* values, const float* x, const float* grad_out) {
  Expected expected{std::vector<double>(kRows * kCols), {}};
  for (int block = 0; block < kBlockRows * kBlockCols; ++block) {
    if (!is_stored(block / kBlockCols, block % kBlockCols)) continue;
    for (int element = 0; element < kBlock * kBlock; ++element) {
      const int row = block / kBlockCols * kBlock + element / kBlock;
      const int inner = block % kBlockCols * kBlock + element % kBlock;
      const double value = *values++;
      double gradient = 0.0;
      for (int col = 0; col < kCols; ++col) {
        expected.out[row * kCols + col] += value * x[inner * kCols + col];
        gradient += double{grad_out[row * kCols + col]} * x[inner * kCols + col];
      }
      expected.grad_values.push_back(gradient);
    }
  }
  return expected;
}

void multiply(bw::Device device) {
  std::array<bool, kBlockRows * kBlockCols> stored{};
  for (int i = 0; i < kBlockRows * kBlockCols; ++i) stored[i] = is_stored(i / kBlockCols, i % kBlockCols);
  const auto grid = bw::TensorView::contiguous(stored.data(), bw::DType::kBool, {kBlockRows, kBlockCols});
  const bw::Layout layout = bw::Layout::from_grid(grid, kBlock).to(device);

  const bw::Tensor host_values = random_tensor(layout.view().values_shape(), 1);
  const bw::Tensor host_x = random_tensor({kInner, kCols}, 2);
  const bw::Tensor host_grad_out = random_tensor({kRows, kCols}, 3);
  const bw::Tensor values = host_values.to(device), x = host_x.to(device),
                   grad_out = host_grad_out.to(device);

  const bw::Tensor out({kRows, kCols}, bw::DType::kFloat32, device);
  bw::matmul({values, layout}, x, out);

  // With a sparse result, only its stored blocks are computed.
  const bw::Tensor grad_values(layout.view().values_shape(), bw::DType::kFloat32, device);
  bw::matmul(grad_out, x.view().transposed(), {grad_values, layout});

  const Expected expected =
      reference(host_values.data<float>(), host_x.data<float>(), host_grad_out.data<float>());
  check("sparse x dense", out, expected.out);
  check("gradient of the blocks", grad_values, expected.grad_values);
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, multiply); }
