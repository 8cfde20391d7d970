#include "support/grid.h"

#include <algorithm>

#include "support/mismatches.h"
#include "support/tiers.h"

namespace brickwork::test {

Dims with_matrix(Dims batch, int64_t rows, int64_t cols) {
  batch.push_back(rows);
  batch.push_back(cols);
  return batch;
}

Dims broadcast(const Dims& a, const Dims& b) {
  Dims result = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis)
    result[axis] = a[axis] == 1 ? b[axis] : a[axis];
  return result;
}

int64_t broadcast_index(const Dims& own, const Dims& batch, int64_t index) {
  int64_t result = 0;
  int64_t stride = 1;
  for (int axis = -1; axis >= -own.rank(); --axis) {
    result += index % batch[axis] % own[axis] * stride;
    index /= batch[axis];
    stride *= own[axis];
  }
  return result;
}

Grid::Grid(const Dims& shape, const Rule& rule) : shape_(shape), rows_(shape[-2]), cols_(shape[-1]) {
  cells_.reserve(shape.product());
  const int64_t matrices = batch_of(shape).product();
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t col = 0; col < cols_; ++col) cells_.push_back(rule(matrix, row, col) ? 1 : 0);
    }
  }
}

Grid Grid::random(const Dims& shape, double density, Random& random) {
  return {shape, [&](int64_t, int64_t, int64_t) { return random.chance(density); }};
}

Grid Grid::read(const Dims& shape, Device device, const std::function<void(const TensorView&)>& write) {
  const Tensor written(shape, DType::kBool, device, poisoned_context());
  write(written);
  const Tensor host = written.to(Device::cpu());
  const std::uint8_t* next = host.data<std::uint8_t>();
  EXPECT_TRUE(std::all_of(next, next + shape.product(), [](std::uint8_t cell) { return cell <= 1; }))
      << "a bool was not written, or is neither 0 nor 1";
  return {shape, [&](int64_t, int64_t, int64_t) { return *next++ != 0; }};
}

Grid Grid::of(const LayoutView& layout) {
  return read(layout.grid_shape(), layout.device, [&](const TensorView& grid) { write_grid(layout, grid); });
}

Grid Grid::mask_of(const PatternView& pattern) {
  return read(pattern.layout.shape, pattern.layout.device,
              [&](const TensorView& mask) { write_mask(pattern, mask); });
}

int64_t Grid::count() const { return std::ranges::count(cells_, 1); }

Grid Grid::transposed() const {
  return {with_matrix(batch_of(shape_), cols_, rows_),
          [&](int64_t matrix, int64_t i, int64_t j) { return at(matrix, j, i); }};
}

Grid Grid::expand(const Dims& batch) const {
  const Dims own = batch_of(shape_);
  return {with_matrix(batch, rows_, cols_), [&](int64_t matrix, int64_t row, int64_t col) {
            return at(broadcast_index(own, batch, matrix), row, col);
          }};
}

Grid Grid::operator|(const Grid& other) const {
  const Dims batch = batch_of(broadcast(shape_, other.shape_));
  Grid result = expand(batch);
  std::ranges::transform(result.cells_, other.expand(batch).cells_, result.cells_.begin(), std::bit_or<>());
  return result;
}

Grid Grid::operator&(const Grid& other) const {
  const Dims batch = batch_of(broadcast(shape_, other.shape_));
  Grid result = expand(batch);
  std::ranges::transform(result.cells_, other.expand(batch).cells_, result.cells_.begin(), std::bit_and<>());
  return result;
}

Tensor Grid::tensor(Device device) const {
  const Tensor host(shape_, DType::kBool);
  std::ranges::copy(cells_, host.data<std::uint8_t>());
  return host.to(device);
}

testing::AssertionResult same(const Grid& actual, const Grid& expected) {
  const Dims& shape = expected.shape();
  if (actual.shape() != shape) {
    return testing::AssertionFailure() << "shape is " << actual.shape() << ", expected " << shape;
  }
  Mismatches mismatches;
  const int64_t matrices = batch_of(shape).product();
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t row = 0; row < shape[-2]; ++row) {
      for (int64_t col = 0; col < shape[-1]; ++col) {
        const bool got = actual.at(matrix, row, col);
        if (got != expected.at(matrix, row, col))
          mismatches.add({matrix, row, col}, got ? 1 : 0, got ? 0 : 1);
      }
    }
  }
  return mismatches.result(shape.product());
}

}  // namespace brickwork::test
