#include "support/reduce_case.h"

namespace brickwork::test {

void ReduceTest::check(const ReduceCase& test) {
  if (failed_enough()) return;
  Operand x(test.shape, test.dtype, test.x, device(), random);
  const Elements values = fill_elements(x, test.draw, std::max(test.shape[-2], test.shape[-1]), random);
  const DType dtype = test.widens ? DType::kFloat32 : test.dtype;

  for (const int axis : {-1, -2}) {
    const int64_t length = test.shape[-3 - axis];
    Dims shape = batch_of(test.shape);
    shape.push_back(length);
    Sums sums(dtype, shape.product());
    Elements maxima(shape.product(), element_of(dtype, -kInfinity));
    x.for_each_inside([&](const Place& place, const std::byte*) {
      const int64_t at = place.matrix * length + (axis == -1 ? place.row : place.col);
      const Element value = element_of(dtype, number_of(test.dtype, values[x.index(place)]));
      sums.add(at, value);
      maxima[at] = maximum(dtype, maxima[at], value);
    });

    for (const bool sum : {true, false}) {
      Operand out({batch_of(test.shape).product(), length}, dtype,
                  {.memory = test.misaligned_out ? Memory::kMisaligned : Memory::kContiguous}, device(),
                  random);
      reduce(sum ? Reduction::kSum : Reduction::kMax, x.view(), axis,
             TensorView::contiguous(out.view().values.data, dtype, shape, device()), poisoned_context());
      EXPECT_TRUE(holds_elements(out, sum ? sums.rounded() : maxima, Match::kValue))
          << (sum ? "sum" : "max") << " along " << axis << " of " << test.dtype << ' ' << test.shape << ", "
          << test.x << ", " << test.draw << "; a row here is a matrix";
    }
  }
}

}  // namespace brickwork::test
