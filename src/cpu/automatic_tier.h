// The tier that runs when none is forced.
#pragma once

#include "core/tiers.h"

namespace brickwork::cpu {

/// The available tier that is fastest on this processor, which need not be the last.
CpuTier automatic_tier();

}  // namespace brickwork::cpu
