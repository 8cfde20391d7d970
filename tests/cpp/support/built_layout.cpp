#include "support/built_layout.h"

#include <algorithm>

#include "support/mismatches.h"

namespace brickwork::test {
namespace {

/// A number for each block, which differs between neighbours.
template <class T>
class Tags {
 public:
  Tags(const LayoutView& layout, DType dtype) : tags_({layout.nnz()}, dtype) {
    for (int64_t position = 0; position < layout.nnz(); ++position) tags_.data<T>()[position] = of(position);
    tags_ = tags_.to(layout.device);
  }

  static T of(int64_t position) { return static_cast<T>(position % 251 + 1); }

  BlockView in(const LayoutView& layout) const {
    const TensorView& tags = tags_.view();
    return {{tags.data, tags.dtype, tags.device, layout.values_shape(), {1, 0, 0}}, layout};
  }

 private:
  Tensor tags_;
};

/// Looks blocks up in the masks of `from`, and lists those of `to`.
testing::AssertionResult keeps_positions(const LayoutView& from, const LayoutView& to) {
  const Tags<std::uint8_t> tags(from, DType::kUInt8);
  const Tensor out(to.values_shape(), DType::kUInt8, to.device);
  copy(tags.in(from), {out, to});
  const Tensor host = out.to(Device::cpu());
  for (int64_t position = 0; position < to.nnz(); ++position) {
    if (host.data<std::uint8_t>()[position * to.block_size * to.block_size] != tags.of(position))
      return testing::AssertionFailure() << "block " << position << " of " << to.nnz() << " is misplaced";
  }
  return testing::AssertionSuccess();
}

/// Walks the block columns, which leads to positions in row order.
testing::AssertionResult walks_columns_alike(const LayoutView& layout, const LayoutView& reference) {
  const Tags<float> tags(layout, DType::kFloat32);
  Dims shape = layout.batch();
  shape.push_back(layout.shape[-1]);
  const auto column_sums = [&](const LayoutView& of) {
    const Tensor sums(shape, DType::kFloat32, of.device);
    reduce(Reduction::kSum, tags.in(of), -2, sums);
    const Tensor host = sums.to(Device::cpu());
    return std::vector<float>(host.data<float>(), host.data<float>() + shape.product());
  };
  if (column_sums(layout) == column_sums(reference)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the block columns lead to other blocks";
}

}  // namespace

testing::AssertionResult is_layout_of(const LayoutView& layout, const Grid& grid, const Dims& shape) {
  if (layout.shape != shape)
    return testing::AssertionFailure() << "shape is " << layout.shape << ", expected " << shape;
  testing::AssertionResult result = same(Grid::of(layout), grid);
  if (!result) return result << "\nin the grid " << grid.shape();
  if (layout.nnz() != grid.count())
    return testing::AssertionFailure() << "nnz is " << layout.nnz() << ", expected " << grid.count();

  const Layout built =
      Layout::from_grid(grid.tensor(Device::cpu()), layout.block_size, Dims{shape[-2], shape[-1]})
          .to(layout.device);
  for (const bool transposed : {false, true}) {
    const LayoutView own = transposed ? layout.transposed() : layout;
    const LayoutView reference = transposed ? built.view().transposed() : built.view();
    const char* axis = transposed ? " of the columns" : " of the rows";
    result = keeps_positions(own, reference);
    if (!result) return result << ", by the masks" << axis;
    result = keeps_positions(reference, own);
    if (!result) return result << ", by the entries" << axis;
    result = walks_columns_alike(own, reference);
    if (!result) return result << (transposed ? ", once transposed" : "");
  }
  return result;
}

}  // namespace brickwork::test
