// What the operations hand to a back end. Arguments are checked, and the output is not empty.
#pragma once

#include "brickwork/ops.h"
#include "core/operand.h"
#include "core/pattern_index.h"

namespace brickwork {

/// out = x where x has an element, else `fill`; zero in the padding of `out`. Any strides and alignment.
/// `x` may be smaller than `out`, and has no elements beyond its own rows and columns.
/// The problem's batch is that of `out`, which is turned so that its columns have the smaller stride.
struct CopyProblem {
  Operand x;
  Operand out;
  int64_t batches = 1;
  int element_bytes = 0;
  /// The element, repeated.
  alignas(16) unsigned char fill[16] = {};
};

/// A contiguous vector in the product's dtype, added to the sums before they are rounded.
struct ProductBias {
  /// Null if there is none.
  const void* data = nullptr;
  /// It has an element for each row of the output, rather than for each column.
  bool per_row = false;
};

/// out[i] = sum over t < terms of a[i * terms + t] b[i * terms + t], for i < batches. Matrix i of the output
/// is `out.matrix(i)`, and i is its layout's own batch number. `terms` and the inner size are positive.
///
/// Every operand has a stride of 1 along its rows or its columns, and sparse values are contiguous. On a
/// GPU, addresses and all other strides are also multiples of 16 bytes. None is negative. A kernel
/// may write up to the next multiple of 16 bytes after each row of the output.
struct ProductProblem {
  Operand a;
  Operand b;
  Operand out;
  DType dtype = DType::kFloat32;
  int64_t batches = 1;
  int64_t terms = 1;
  /// Of all sparse operands; 0 if there is none.
  int block_shift = 0;
  bool allow_tf32 = false;
  /// Only with a dense output.
  ProductBias bias{};

  /// The same problem as out^T = b^T a^T.
  ProductProblem transposed() const {
    ProductProblem turned = *this;
    turned.a = b.transposed();
    turned.b = a.transposed();
    turned.out = out.transposed();
    turned.bias.per_row = !bias.per_row;
    return turned;
  }
};

/// Forward: `x` holds the scores. Backward: it holds the forward result, and `grad` the incoming gradient.
/// All values are contiguous, in the row order of `x.index`, and on a GPU aligned to 16 bytes.
struct SoftmaxProblem {
  Operand x;
  const void* grad = nullptr;
  void* out = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batches = 1;
  double scale = 1.0;
  bool has_pattern = false;
  PatternIndex pattern;
};

/// out[batch, row] = the reduction of the row's stored elements, in a float dtype. `x` is sparse and may have
/// no block. Its values are contiguous, transposed or not, and on a GPU aligned to 16 bytes.
struct ReduceProblem {
  Operand x;
  void* out = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batches = 1;
  Reduction reduction = Reduction::kSum;
  /// Whether `out` holds float32 although `dtype` is a half type.
  bool widens = false;
};

/// out = x (arithmetic) y, and zero in the padding. The problem's batch is that of `out`, which is sparse,
/// contiguous and on a GPU aligned to 16 bytes. `x` and `y` have its rows and columns, and any strides
/// (0 where they broadcast) and alignment. Half types compute in float32 and round once.
struct CombineProblem {
  Operand x;
  Operand y;
  Operand out;
  DType dtype = DType::kFloat32;
  Arithmetic arithmetic = Arithmetic::kAdd;
};

}  // namespace brickwork
