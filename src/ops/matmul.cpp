#include "brickwork/ops.h"
#include "ops/checks.h"
#include "ops/copy.h"
#include "ops/staging.h"

namespace brickwork {
namespace {

/// The one block size of the sparse operands, or 0.
int check_block_sizes(const Checks& check, const BlockView& a, const BlockView& b, const BlockView& out) {
  int size = 0;
  const char* first = nullptr;
  for (const auto& [name, view] : {std::pair{"a", &a}, std::pair{"b", &b}, std::pair{"out", &out}}) {
    if (!view->layout) continue;
    if (first != nullptr) check.same("block size", name, view->layout->block_size, first, size);
    first = name;
    size = view->layout->block_size;
  }
  return size;
}

BatchSpace check_shapes(const Call& call, const Dims& a, const Dims& b, const Dims& out) {
  const Checks check(call.op);
  check.inner_size(a, b);
  check.same("matrix shape", "out", matrix_of(out), "the product", Dims{a[-2], b[-1]});
  const Dims inputs = with_matrix(check.common_batch("b", b, "a", a), a[-2], b[-1]);
  BatchSpace space{check.common_batch("out", out, "the product", inputs)};
  const Dims kept = padded_to(batch_of(out), space.sizes.rank());
  for (int axis = 0; axis < kept.rank(); ++axis) {
    if (kept[axis] != space.sizes[axis]) space.summed |= 1U << axis;
  }
  return space;
}

/// A copy from a matrix without elements leaves zeros everywhere.
void write_zeros(const Call& call, const BlockView& out) {
  run_copy(call, TensorView::contiguous(nullptr, out.values.dtype, {0, 0}, call.device), out);
}

}  // namespace

void matmul(const BlockView& a, const BlockView& b, const BlockView& out, const Context& context) {
  const Call call("matmul", a.values.device, context);
  const Checks check(call.op);
  check.operand("a", a);
  check.operand("b", b);
  check.float_dtype("a", a.values.dtype);
  check.alike("b", b.values, "a", a.values);
  check.output("out", out);
  check.alike("out", out.values, "a", a.values);
  const int block_size = check_block_sizes(check, a, b, out);
  const BatchSpace space = check_shapes(call, a.shape(), b.shape(), out.shape());

  if (out.values.shape.product() == 0) return;
  if (a.values.shape.product() == 0 || b.values.shape.product() == 0) {
    write_zeros(call, out);
    return;
  }
  const Staged staged_a(call, a);
  const Staged staged_b(call, b);
  const Staged staged_out(call, out, Staged::Use::kWrite);
  const Dims out_batch = batch_of(out.shape());
  const ProductProblem problem{.a = make_operand(staged_a.load(), space),
                               .b = make_operand(staged_b.load(), space),
                               .out = make_operand(staged_out.view(), {out_batch}),
                               .dtype = a.values.dtype,
                               .batches = out_batch.product(),
                               .terms = space.sizes.product() / out_batch.product(),
                               .block_shift = block_size == 0 ? 0 : lowest_bit(block_size),
                               .allow_tf32 = context.allow_tf32};
  call.dispatch([&](auto& on) { cpu::product(on, on.cpu_tier(), problem); },
                [&](auto& on) { cuda::product(on, on.cuda_tier(), problem); });
  staged_out.store();
}

}  // namespace brickwork
