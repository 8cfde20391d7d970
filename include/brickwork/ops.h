// Operations. Each checks its arguments first, writes the whole of `out` (zeros in the padding of edge
// blocks), ignores the padding of its inputs and never waits for the device. `out` must not overlap an
// input or itself. Only `copy`, `matmul`, `reduce` and the inputs of `combine` take transposed operands.
#pragma once

#include <optional>

#include "brickwork/block_view.h"
#include "brickwork/context.h"
#include "brickwork/pattern.h"

namespace brickwork {

/// Copies `x` into `out`, of the same dtype and matrix shape; the batch of `x` broadcasts. Either may be
/// dense or sparse, in any layout and block size. Where `x` has no block, `out` gets `fill`, one element of
/// its dtype on the CPU, or else zero.
void copy(const BlockView& x, const BlockView& out, const std::optional<TensorView>& fill = {},
          const Context& context = {});

/// out = a b, for any mix of dense and sparse operands with one float dtype and one block size. Only pairs
/// of stored blocks are multiplied. The batches of `a` and `b` broadcast, and products are summed over
/// the batch axes that `out` lacks or has as 1. So the gradients are
/// `matmul(grad, b.transposed(), grad_a)` and `matmul(a.transposed(), grad, grad_b)`.
void matmul(const BlockView& a, const BlockView& b, const BlockView& out, const Context& context = {});

/// The same for a dense `out`, with `bias`, of shape [cols], added to each of its rows before rounding.
void matmul_with_bias(const BlockView& a, const BlockView& b, const TensorView& bias, const BlockView& out,
                      const Context& context = {});

/// Softmax of `scale * x` along each row of sparse `x`, over the stored elements that `pattern` keeps. The
/// others, and rows with none, give 0; a row whose kept elements are all -inf gives NaN. `out` is values in
/// the layout of `x`. The pattern's batch broadcasts, and its layout may differ.
void softmax(const BlockView& x, const TensorView& out, double scale = 1.0,
             const std::optional<PatternView>& pattern = {}, const Context& context = {});

/// The gradient of softmax from its sparse `result`, in whose layout `grad` and `out` are values. Where the
/// result is 0, `grad` has no effect and `out` is 0.
void softmax_backward(const TensorView& grad, const BlockView& result, const TensorView& out,
                      double scale = 1.0, const Context& context = {});

/// What `reduce` makes of a line.
enum class Reduction : std::uint8_t { kSum, kMax };

/// Reduces the stored elements of sparse `x` along `axis`, -1 or -2, into `out`, contiguous [*batch, rows] or
/// [*batch, cols]. It has the dtype of `x`, or float32 for a half type. NaN propagates, and a line without
/// elements gives 0 or -inf.
void reduce(Reduction reduction, const BlockView& x, int axis, const TensorView& out,
            const Context& context = {});

/// What `combine` makes of two elements.
enum class Arithmetic : std::uint8_t { kAdd, kSubtract, kMultiply, kDivide };

/// Fills sparse `out` with x + y, x - y, x * y or x / y. An operand is sparse, with 0 for its
/// absent blocks, or dense; a dense one broadcasts along rows and columns too. Takes every dtype, but
/// integers do not divide and bools do not subtract; integers wrap around, and bools add as OR.
void combine(Arithmetic arithmetic, const BlockView& x, const BlockView& y, const BlockView& out,
             const Context& context = {});

}  // namespace brickwork
