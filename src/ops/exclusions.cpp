#include "ops/exclusions.h"

#include "core/exclusion_steps.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace brickwork {

void pack_exclusions(const BlockView& excluded, const LayoutView& partial, const TensorView& bits,
                     const Context& context) {
  const Call call("pack_exclusions", partial.device, context);
  const Checks check(call.op);
  if (!excluded.layout) fail(call.op, "the mask is dense, expected one with a layout");
  check.operand("the mask", excluded);
  check.same("shape", "the mask", excluded.shape(), "the partial layout", partial.shape);
  check.same_grid("the mask", *excluded.layout, "the partial layout", partial);
  const DType dtype = excluded.values.dtype;
  if (dtype != DType::kBool && (dtype < DType::kFloat16 || dtype > DType::kFloat32)) {
    fail(call.op, "the mask has dtype ", dtype, ", expected bool, float16, bfloat16 or float32");
  }
  const int64_t words = partial.values_shape().product() / kMaskBits;
  check.plain_output("bits", bits, DType::kUInt8, {words * int64_t{sizeof(uint16_t)}}, partial.device);

  const BatchSpace space{partial.batch()};
  call.for_each(words, PackExclusions{make_operand(excluded, space), element_size(dtype),
                                      make_operand(partial, space), static_cast<uint16_t*>(bits.data)});
}

}  // namespace brickwork
