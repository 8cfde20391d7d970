#include "ops/layout_builder.h"

#include <limits>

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
  masks_ = call.allocate(masks_bytes(view_));
  view_.masks = masks_.get();
}

int64_t LayoutBuilder::row_words() const {
  return view_.source_batch.product() * view_.block_rows() * ceil_div(view_.block_cols(), kWordBits);
}

void LayoutBuilder::clear() { call_.clear(masks_.get(), masks_bytes(view_)); }

Layout LayoutBuilder::finish(std::optional<int64_t> nnz) {
  if (row_words() == 0) {
    clear();
    return {view_, masks_, call_.allocate(0)};
  }
  const LayoutIndex bits = index();
  const int64_t words = row_words() + bits.source_batches * bits.cols.lines * bits.cols.words_per_line;
  const Buffer scratch = call_.allocate(words * sizeof(int64_t));
  auto* prefix = static_cast<int64_t*>(scratch.get());
  call_.for_each(bits.source_batches * bits.rows.words_per_line * bits.cols.words_per_line,
                 TransposeWords{bits, prefix});
  call_.exclusive_sum(prefix, words);

  view_.source_nnz = nnz ? *nnz : call_.read(prefix + row_words());
  if (view_.source_nnz > kMaxCount) {
    fail(call_.op, "the layout has ", view_.source_nnz, " blocks, expected at most ", kMaxCount);
  }
  const Buffer entries = call_.allocate(entries_bytes(view_));
  view_.entries = entries.get();
  call_.for_each(words, WriteEntries{index(), prefix});
  return {view_, masks_, entries};
}

LayoutView source_of(LayoutView layout) {
  layout.shape = with_matrix(layout.source_batch, layout.shape[-2], layout.shape[-1]);
  return layout;
}

}  // namespace brickwork
