// Checks a layout that some builder made against one that the CPU builds from the grid.
#pragma once

#include "support/grid.h"

namespace brickwork::test {

/// Compares the grid and the count, and then uses every part of the index. `shape` counts elements.
testing::AssertionResult is_layout_of(const LayoutView& layout, const Grid& grid, const Dims& shape);

}  // namespace brickwork::test
