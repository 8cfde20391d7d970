#include "ops/staging.h"

#include <cstdint>

#include "core/shapes.h"
#include "ops/copy.h"

namespace brickwork {
namespace {

constexpr int kVectorBytes = 16;

/// The number of elements that addresses and strides must be multiples of.
int64_t alignment_of(const TensorView& values) {
  return values.device.is_cuda() ? kVectorBytes / element_size(values.dtype) : 1;
}

bool is_aligned(const TensorView& values) {
  return reinterpret_cast<std::uintptr_t>(values.data) %
             (alignment_of(values) * element_size(values.dtype)) ==
         0;
}

/// The same elements with strides that the kernels accept, if there are such. An axis of size 1 can have any.
std::optional<Dims> regular_strides(const TensorView& dense, Staged::Use use, Staged::Order order) {
  const int64_t alignment = alignment_of(dense);
  for (int axis = 0; axis < dense.shape.rank() - 2; ++axis) {
    if (dense.shape[axis] > 1 && (dense.strides[axis] < 0 || dense.strides[axis] % alignment != 0)) return {};
  }
  for (const auto& [unit, other] : {std::pair{-1, -2}, std::pair{-2, -1}}) {
    if (unit == -2 && order == Staged::Order::kByRows) continue;
    // TMA stores whole vectors, also past the end of a row.
    if (use == Staged::Use::kWrite && dense.shape[unit] % alignment != 0) continue;
    Dims strides = dense.strides;
    if (dense.shape[unit] == 1) strides[unit] = 1;
    if (dense.shape[other] == 1) strides[other] = round_up(dense.shape[unit], alignment);
    if (strides[unit] == 1 && strides[other] > 0 && strides[other] % alignment == 0) return strides;
  }
  return {};
}

/// Batch axes of stride 0 cut to one matrix, which is all that needs copying.
TensorView without_repeats(TensorView dense) {
  for (int axis = 0; axis < dense.shape.rank() - 2; ++axis) {
    if (dense.strides[axis] == 0) dense.shape[axis] = 1;
  }
  return dense;
}

}  // namespace

Staged::Staged(const Call& call, const BlockView& original, Use use, Order order)
    : call_(call), view_(original) {
  TensorView& values = view_.values;
  if (values.shape.product() == 0) return;
  if (is_aligned(values)) {
    if (view_.layout && values.is_contiguous()) return;
    if (const auto strides = view_.layout ? std::nullopt : regular_strides(values, use, order)) {
      values.strides = *strides;
      return;
    }
  }
  irregular_ = view_.layout ? values : without_repeats(values);
  Dims padded = irregular_->shape;
  padded[-1] = round_up(padded[-1], alignment_of(values));
  scratch_ = call.allocate(padded.product() * element_size(values.dtype));
  values.data = scratch_.get();
  values.strides = contiguous_strides(padded);
  for (int axis = 0; axis < padded.rank() - 2; ++axis) {
    if (padded[axis] != values.shape[axis]) values.strides[axis] = 0;
  }
}

const BlockView& Staged::load() const {
  if (!irregular_) return view_;
  // The padding gets zeros, as initcheck takes the copy of a cut vector for a read of all of it.
  TensorView padded = without_repeats(view_.values);
  padded.shape[-1] = round_up(padded.shape[-1], alignment_of(padded));
  run_copy(call_, *irregular_, padded);
  return view_;
}

void Staged::store() const {
  if (irregular_) run_copy(call_, view_.values, *irregular_);
}

}  // namespace brickwork
