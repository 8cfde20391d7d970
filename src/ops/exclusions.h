// Masks as the drop-in API gives them: block-sparse, and nonzero where a pair is excluded.
#pragma once

#include "brickwork/block_view.h"
#include "brickwork/context.h"

namespace brickwork {

/// Fills `bits`, the contiguous bytes of a pattern's bit masks for the blocks of `partial`. `excluded` is
/// bool, a half type or float32 in a layout of the same shape, and its absent blocks exclude nothing.
/// Does not wait, so a "partial" block may come to keep all of its pairs or none.
void pack_exclusions(const BlockView& excluded, const LayoutView& partial, const TensorView& bits,
                     const Context& context);

}  // namespace brickwork
