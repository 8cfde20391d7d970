#include "core/operand.h"

#include <utility>

#include "core/shapes.h"

namespace brickwork {

Operand Operand::transposed() const {
  Operand result = *this;
  std::swap(result.rows, result.cols);
  std::swap(result.row_stride, result.col_stride);
  result.stored_by_col = sparse && !stored_by_col;
  result.index = index.transposed();
  return result;
}

BatchMap BatchSpace::map(const Dims& own_sizes, const Dims& own_strides) const {
  BatchMap result;
  for (const bool summed_pass : {true, false}) {
    for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
      if (is_summed(axis) != summed_pass) continue;
      const int own_axis = axis - (sizes.rank() - own_sizes.rank());
      const bool moves = own_axis >= 0 && own_sizes[own_axis] != 1;
      result.add_axis(sizes[axis], moves ? own_strides[own_axis] : 0);
    }
  }
  return result;
}

Operand make_operand(const LayoutView& layout, const BatchSpace& space) {
  const Dims batch = layout.batch();
  Operand operand;
  operand.rows = layout.shape[-2];
  operand.cols = layout.shape[-1];
  operand.batch = space.map(batch, contiguous_strides(batch));
  operand.sparse = true;
  operand.block_shift = lowest_bit(layout.block_size);
  operand.index = index_of(layout);
  return operand;
}

Operand make_operand(const BlockView& view, const BatchSpace& space) {
  const TensorView& values = view.values;
  Operand operand;
  if (view.layout) {
    operand = make_operand(*view.layout, space);
    operand.block_stride = values.shape[0] > 1 ? values.strides[0] : values.shape[1] * values.shape[2];
  } else {
    operand.rows = values.shape[-2];
    operand.cols = values.shape[-1];
    operand.batch = space.map(batch_of(values.shape), values.strides);
  }
  operand.data = values.data;
  operand.row_stride = values.strides[-2];
  operand.col_stride = values.strides[-1];
  return view.is_transposed ? operand.transposed() : operand;
}

}  // namespace brickwork
