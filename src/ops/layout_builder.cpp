#include "ops/layout_builder.h"

#include <limits>

#include "cpu/layout_index.h"
#include "ops/checks.h"

namespace brickwork {
namespace {

// Lines and entries are 32-bit; the margin lets a kernel step one word past the last line.
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max() - 2 * kWordBits;

}  // namespace

LayoutBuilder::LayoutBuilder(const Call& call, const Dims& shape, int block_size) : call_(call) {
  const Checks check(call.op);
  check.block_size(block_size);
  check.matrix_shape("the layout", shape);
  const int64_t longest = greater(shape[-2], shape[-1]) / block_size + 1;
  if (longest > kMaxCount / greater<int64_t>(batch_of(shape).product(), 1)) {
    fail(call.op, "the layout has shape ", shape, " at block size ", block_size, ", expected fewer than ",
         kMaxCount, " block rows and block columns over the whole batch");
  }
  view_.shape = shape;
  view_.block_size = block_size;
  view_.device = call.device;
  view_.source_batch = batch_of(shape);
  masks_ = allocate_index(call, masks_bytes(view_));
  view_.masks = masks_.get();
}

void LayoutBuilder::clear() { call_.clear(masks_.get(), masks_bytes(view_)); }

Layout LayoutBuilder::finish(std::optional<int64_t> nnz) {
  if (row_words() == 0) {
    clear();
    return allocate_entries(0);
  }
  const LayoutIndex bits = index();
  if (!call_.device.is_cuda()) {
    const int64_t count = cpu::count_blocks(bits);
    Layout layout = allocate_entries(nnz.value_or(count));
    cpu::write_index(index());
    return layout;
  }
  const Buffer scratch = call_.allocate(all_words(bits) * sizeof(int64_t));
  auto* prefix = static_cast<int64_t*>(scratch.get());
  call_.for_each(word_squares(bits), TransposeWords{bits, prefix});
  call_.exclusive_sum(prefix, all_words(bits));
  Layout layout = allocate_entries(nnz ? *nnz : call_.read(prefix + row_words()));
  call_.for_each(all_words(bits), WriteEntries{index(), prefix});
  return layout;
}

Layout LayoutBuilder::finish_uncounted() {
  const int64_t cells = view_.grid_shape().product();
  if (cells > kMaxCount)
    fail(call_.op, "the grid has ", cells, " cells, expected at most ", kMaxCount,
         " in a layout that does not wait");
  view_.counted = false;
  return finish(cells);
}

Layout LayoutBuilder::allocate_entries(int64_t nnz) {
  if (nnz > kMaxCount) fail(call_.op, "the layout has ", nnz, " blocks, expected at most ", kMaxCount);
  view_.source_nnz = nnz;
  const Buffer entries = allocate_index(call_, entries_bytes(view_));
  view_.entries = entries.get();
  return {view_, masks_, entries};
}

Buffer allocate_index(const Call& call, std::size_t bytes) {
  Buffer memory = call.allocate(bytes);
  if (!call.device.is_cuda()) cpu::prefer_huge_pages(memory.get(), bytes);
  return memory;
}

Dims shape_over_grid(const char* op, const Dims& grid, int block_size,
                     const std::optional<Dims>& matrix_shape) {
  Checks(op).block_size(block_size);
  const Dims whole = {Dims{grid[-2], block_size}.product(), Dims{grid[-1], block_size}.product()};
  const Dims matrix = matrix_shape.value_or(whole);
  const auto fits = [&](int axis) {
    return matrix[axis] <= whole[axis] && matrix[axis] > whole[axis] - block_size;
  };
  if (matrix.rank() != 2 || !fits(0) || !fits(1)) {
    fail(op, "shape is ", matrix, ", expected (rows, cols) that end inside the last blocks of a grid of ",
         matrix_of(grid), " at block size ", block_size, ", which covers ", whole);
  }
  return with_matrix(batch_of(grid), matrix[0], matrix[1]);
}

LayoutView source_of(LayoutView layout) {
  layout.shape = with_matrix(layout.source_batch, layout.shape[-2], layout.shape[-1]);
  return layout;
}

}  // namespace brickwork
