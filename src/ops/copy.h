// The copy behind conversions, for operations that have checked their arguments.
#pragma once

#include "brickwork/block_view.h"
#include "ops/call.h"

namespace brickwork {

void run_copy(const Call& call, const BlockView& x, const BlockView& out, const void* fill = nullptr);

}  // namespace brickwork
