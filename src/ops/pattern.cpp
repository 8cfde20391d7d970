#include "brickwork/pattern.h"

#include <utility>

#include "core/pattern_steps.h"
#include "ops/checks.h"
#include "ops/layout_builder.h"

namespace brickwork {
namespace {

int64_t bit_words(const LayoutView& partial) { return partial.values_shape().product() / kMaskBits; }

struct PatternBuilder {
  const Call& call;
  LayoutBuilder kept;
  LayoutBuilder partial;

  PatternBuilder(const Call& call, const Dims& shape, int block_size)
      : call(call), kept(call, shape, block_size), partial(call, shape, block_size) {}

  template <class Rule>
  Pattern build(const Rule& rule) {
    call.for_each(kept.row_words(), ClassifyWords<Rule>{kept.index(), partial.index().rows, rule});
    return finish(rule);
  }

  template <class Rule>
  Pattern finish(const Rule& rule) {
    const Layout kept_blocks = kept.finish();
    const Layout partial_blocks = partial.finish();
    const int64_t words = bit_words(partial_blocks);
    const Buffer bits = call.allocate(words * sizeof(uint16_t));
    call.for_each(words, WriteBlockBits<Rule>{make_operand(partial_blocks.view(), kept.batch_space()),
                                              static_cast<uint16_t*>(bits.get()), rule});
    return {kept_blocks, partial_blocks, bits};
  }
};

void check_not_negative(const char* op, const char* name, int64_t value) {
  if (value < 0) fail(op, name, " is ", value, ", expected 0 or more");
}

Pattern band(const Call& call, int64_t tokens, int block_size, int64_t lowest, int64_t highest,
             int64_t leading) {
  PatternBuilder builder(call, {tokens, tokens}, block_size);
  return builder.build(BandRule{tokens, lowest_bit(block_size), lowest, highest, leading});
}

Pattern combine(const char* op, bool unite, const PatternView& a, const PatternView& b,
                const Context& context) {
  const BatchSpace space{Checks(op).same_grid("b", b.layout, "a", a.layout)};
  const Call call(op, a.layout.device, context);
  PatternBuilder builder(call, with_matrix(space.sizes, a.layout.shape[-2], a.layout.shape[-1]),
                         a.layout.block_size);
  return builder.build(CombineRule{unite, make_pattern_index(a, space), make_pattern_index(b, space)});
}

}  // namespace

Pattern::Pattern(Layout layout, Layout partial, Buffer bits)
    : layout_(std::move(layout)), partial_(std::move(partial)), bits_(std::move(bits)) {}

PatternView Pattern::view() const { return {layout_, partial_, static_cast<const uint16_t*>(bits_.get())}; }

Pattern Pattern::causal(int64_t tokens, int block_size, Device device, const Context& context) {
  const Call call("patterns.causal", device, context);
  check_not_negative(call.op, "the token count", tokens);
  return band(call, tokens, block_size, -tokens, 0, 0);
}

Pattern Pattern::window(int64_t tokens, int block_size, int64_t size, Device device, const Context& context) {
  const Call call("patterns.window", device, context);
  check_not_negative(call.op, "the token count", tokens);
  check_not_negative(call.op, "size", size);
  const int64_t reach = lesser(size, tokens) - 1;
  return band(call, tokens, block_size, -reach, reach, 0);
}

Pattern Pattern::global_tokens(int64_t tokens, int block_size, int64_t count, Device device,
                               const Context& context) {
  const Call call("patterns.global_tokens", device, context);
  check_not_negative(call.op, "the token count", tokens);
  check_not_negative(call.op, "count", count);
  return band(call, tokens, block_size, 1, 0, count);
}

Pattern Pattern::from_mask(const TensorView& mask, int block_size, const Context& context) {
  const Call call("patterns.from_mask", mask.device, context);
  const Checks check(call.op);
  check.dtype("mask", mask.dtype, DType::kBool);
  check.operand("mask", mask);
  PatternBuilder builder(call, mask.shape, block_size);
  builder.kept.clear();
  builder.partial.clear();
  const AxisIndex keeping = builder.kept.index().rows;
  const AxisIndex dropping = builder.partial.index().rows;
  const MaskRule rule{make_operand(mask, builder.kept.batch_space())};
  call.for_each(RunPlace::count(batch_of(mask.shape).product(), mask.shape[-2], mask.shape[-1]),
                MarkMask{keeping, dropping, lowest_bit(block_size), rule});
  call.for_each(builder.kept.row_words(), KeepPartial{keeping, dropping});
  return builder.finish(rule);
}

Pattern Pattern::to(Device device, const Context& context) const {
  const Device from = layout_.view().device;
  if (device == from) return *this;
  return {layout_.to(device, context), partial_.to(device, context),
          clone("Pattern.to", bits_.get(), bit_words(partial_) * sizeof(uint16_t), from, device, context)};
}

Pattern unite(const PatternView& a, const PatternView& b, const Context& context) {
  return combine("pattern union", true, a, b, context);
}

Pattern intersect(const PatternView& a, const PatternView& b, const Context& context) {
  return combine("pattern intersection", false, a, b, context);
}

void write_mask(const PatternView& pattern, const TensorView& mask, const Context& context) {
  const LayoutView& layout = pattern.layout;
  const Call call("write_mask", layout.device, context);
  Checks(call.op).plain_output("mask", mask, DType::kBool, layout.shape, layout.device);
  call.for_each(RunPlace::count(layout.batch().product(), layout.shape[-2], layout.shape[-1]),
                WriteMask{make_pattern_index(pattern, {layout.batch()}), static_cast<bool*>(mask.data)});
}

}  // namespace brickwork
