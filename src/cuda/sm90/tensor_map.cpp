#include "cuda/sm90/tensor_map.h"

#include <numeric>

#include "core/fail.h"
#include "cuda/sm90/product_params.h"

namespace brickwork::cuda::sm90 {

BatchAxis::BatchAxis(const Operand& operand) {
  if (operand.sparse) {
    size = operand.index.nnz();
    stride = operand.block_stride;
    return;
  }
  int64_t last = 0;
  for (int axis = 0; axis < operand.batch.rank; ++axis) {
    stride = std::gcd(stride, operand.batch.strides[axis]);
    last += (operand.batch.sizes[axis] - 1) * operand.batch.strides[axis];
  }
  if (stride == 0) stride = kUnit;
  size = last / stride + 1;
}

Operand with_batch_coordinate(Operand operand) {
  if (operand.sparse) return operand;
  const int64_t unit = BatchAxis(operand).stride;
  for (int64_t& stride : operand.batch.strides) stride /= unit;
  return operand;
}

CUtensorMap make_tensor_map(const char* op, const Operand& operand, int64_t rows, int64_t cols,
                            const Box& box) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function(op, "cuTensorMapEncodeTiled"));
  const bool by_rows = operand.col_stride == 1;
  const int64_t inner = by_rows ? cols : rows;
  const BatchAxis batch(operand);
  const auto size = [](int64_t count) { return static_cast<cuuint64_t>(count); };
  const auto bytes = [](int64_t stride) { return static_cast<cuuint64_t>(stride * kElementBytes); };
  const cuuint64_t sizes[] = {size(box.folded ? kUnit : inner), size(by_rows ? rows : cols),
                              size(box.folded ? inner / kUnit : 1), size(batch.size)};
  const cuuint64_t strides[] = {bytes(by_rows ? operand.row_stride : operand.col_stride), bytes(kUnit),
                                bytes(batch.stride)};
  const auto run = static_cast<cuuint32_t>(lesser(box.inner, kUnit));
  const cuuint32_t box_sizes[] = {run, static_cast<cuuint32_t>(box.outer), box.inner / run, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  if (run < kUnit) swizzle = run == kSlice ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_64B;

  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, operand.data, sizes, strides,
                                 box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail<Error>(op, "CUDA error ", status, " while describing a ", rows, " x ", cols,
                " operand to the copy engine");
  }
  return map;
}

}  // namespace brickwork::cuda::sm90
