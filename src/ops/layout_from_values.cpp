// The builders that read the elements of a tensor, or the sizes of groups.
#include "brickwork/layout.h"
#include "core/value_sources.h"
#include "ops/checks.h"
#include "ops/layout_builder.h"
#include "ops/limits.h"

namespace brickwork {
namespace {

template <class Word>
void mark_nonzero(const Call& call, const LayoutBuilder& builder, const BlockView& x, int block_size) {
  const DType dtype = x.values.dtype;
  const auto all_bits = static_cast<Word>(~Word{0});
  const Operand operand = make_operand(x, builder.batch_space());
  call.for_each(MarkNonzero<Word>::Square::count(operand, builder.batch_space().sizes.product()),
                MarkNonzero<Word>{
                    .rows = builder.index().rows,
                    .block_shift = lowest_bit(block_size),
                    .x = operand,
                    .parts = element_size(dtype) / static_cast<int>(sizeof(Word)),
                    .value_bits = static_cast<Word>(dtype >= DType::kFloat16 ? all_bits >> 1 : all_bits)});
}

Layout nonzero_blocks(const char* op, const BlockView& x, int block_size, const Context& context) {
  const Call call(op, x.values.device, context);
  Checks(op).operand("x", x);
  LayoutBuilder builder(call, x.shape(), block_size);
  builder.clear();
  const int word_bytes = element_size(x.values.dtype) / (x.values.dtype >= DType::kComplex64 ? 2 : 1);
  if (word_bytes == 1) mark_nonzero<std::uint8_t>(call, builder, x, block_size);
  if (word_bytes == 2) mark_nonzero<uint16_t>(call, builder, x, block_size);
  if (word_bytes == 4) mark_nonzero<uint32_t>(call, builder, x, block_size);
  if (word_bytes == 8) mark_nonzero<uint64_t>(call, builder, x, block_size);
  return builder.finish();
}

int64_t count_block_rows(const Call& call, const Groups& groups) {
  const Buffer scratch = call.allocate(sizeof(GroupTotals));
  auto* totals = static_cast<GroupTotals*>(scratch.get());
  call.for_each(1, SumGroups{groups, totals});
  const GroupTotals found = call.read(totals);
  if (found.smallest < 0) fail(call.op, "group_sizes holds ", found.smallest, ", expected no negative size");
  return found.block_rows;
}

}  // namespace

Layout Layout::from_dense(const TensorView& x, int block_size, const Context& context) {
  return nonzero_blocks("Layout.from_dense", x, block_size, context);
}

Layout Layout::from_values(const BlockView& x, int block_size, const Context& context) {
  constexpr const char* kOp = "Layout.from_values";
  Checks(kOp).stored_layout("x", x);
  return nonzero_blocks(kOp, x, block_size, context);
}

Layout Layout::from_groups(const TensorView& sizes, int64_t width, int block_size,
                           std::optional<int64_t> capacity, const Context& context) {
  const Call call("Layout.from_groups", sizes.device, context);
  const Checks check(call.op);
  check.block_size(block_size);
  check.index_dtype("group_sizes", sizes.dtype);
  check.tensor("group_sizes", sizes);
  if (sizes.shape.rank() != 1 || sizes.shape[0] < 1) {
    fail(call.op, "group_sizes has shape ", sizes.shape, ", expected one dimension with at least one group");
  }
  for (const auto& [name, size] : {std::pair{"width", width}, std::pair{"capacity", capacity.value_or(0)}}) {
    if (size < 0 || size % block_size != 0) {
      fail(call.op, name, " is ", size, ", expected 0 or a positive multiple of the block size ", block_size);
    }
  }
  // Before the sizes are read. A group counts as a block column even if it has no width.
  if (greater<int64_t>(width / block_size, 1) > kMaxLayoutCount / sizes.shape[0]) {
    fail(call.op, sizes.shape[0], " groups of width ", width, " are too large at block size ", block_size,
         ", expected at most ", kMaxLayoutCount, " block columns");
  }
  const Groups groups{.sizes = sizes.data,
                      .stride = sizes.strides[0],
                      .wide = sizes.dtype == DType::kInt64,
                      .count = sizes.shape[0],
                      .block_shift = lowest_bit(block_size)};
  const int64_t cells_per_group = width / block_size;
  const int64_t block_rows = capacity ? *capacity / block_size : count_block_rows(call, groups);
  LayoutBuilder builder(
      call, shape_over_grid(call.op, {block_rows, groups.count * cells_per_group}, block_size, {}),
      block_size, share(1, groups.count));
  if (cells_per_group > 0)
    call.for_each(block_rows, WriteGroupRows{builder.index().rows, groups, cells_per_group});
  return builder.finish(block_rows * cells_per_group);
}

}  // namespace brickwork
