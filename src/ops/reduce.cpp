#include "brickwork/ops.h"
#include "ops/checks.h"
#include "ops/staging.h"

namespace brickwork {

void reduce(Reduction reduction, const BlockView& x, int axis, const TensorView& out,
            const Context& context) {
  const Call call(reduction == Reduction::kSum ? "sum" : "amax", x.values.device, context);
  const Checks check(call.op);
  if (!x.layout) fail(call.op, "x is dense, expected a block-sparse operand");
  check.operand("x", x);
  check.float_dtype("x", x.values.dtype);
  const BlockView by_rows = check.matrix_axis(axis, x.shape()) == -1 ? x : x.transposed();
  const Dims shape = by_rows.shape();
  const bool widens = element_size(x.values.dtype) == 2 && out.dtype == DType::kFloat32;
  check.plain_output("out", out, widens ? out.dtype : x.values.dtype, {shape.begin(), shape.end() - 1},
                     call.device);
  if (out.shape.product() == 0) return;

  const Staged staged(call, by_rows);
  const ReduceProblem problem{.x = make_operand(staged.load(), {batch_of(shape)}),
                              .out = out.data,
                              .dtype = x.values.dtype,
                              .batches = batch_of(shape).product(),
                              .reduction = reduction,
                              .widens = widens};
  call.dispatch([&](auto& on) { cpu::reduce(on, on.cpu_tier(), problem); },
                [&](auto& on) { cuda::reduce(on, problem); });
}

}  // namespace brickwork
