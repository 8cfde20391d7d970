// Attention on the drop-in API's tensors, as they lie.
#pragma once

#include "brickwork/attention.h"

namespace brickwork {

/// How the memory of q, k, v, out and their gradients is read. `kPanels` is for contiguous tensors on a GPU
/// that hold the values of a full layout at block size 64, under a mask of that size and without relative
/// terms.
enum class TokenOrder : std::uint8_t { kRows, kPanels };

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, TokenOrder order,
               const Context& context);
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const TensorView& grad_out, const std::optional<TensorView>& grad_lse,
                        const AttentionGradients& gradients, TokenOrder order, const Context& context);

}  // namespace brickwork
