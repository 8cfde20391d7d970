// The product for Hopper, in half types.
//
// A tile is wide along one axis of the output and narrow along the other. The wide side fills the 64 rows of
// wgmma and the narrow side is its N, so a sparse operand of any block size can be the narrow one.
#pragma once

#include <optional>

#include "core/problems.h"
#include "core/queue.h"
#include "cuda/common/runtime.h"

namespace brickwork::cuda::sm90 {

enum class Schedule : std::uint8_t {
  /// 256 wide by one block: a step per stored block of the narrow side.
  kPanels,
  /// The same, but the wide side gathers the output's stored blocks along one line.
  kGathered,
  /// 128 wide by 256: each load of a full wide side serves several lines of a sparse narrow side.
  kStrips,
};

struct ProductPlan {
  Schedule schedule = Schedule::kPanels;
  /// The wide side is b rather than a.
  bool transposed = false;
  /// The N of wgmma.
  int narrow = 128;
  int blocks_per_multiprocessor = 1;
  /// Wide panels that run together.
  int group = 4;
  /// Warps per thread block that find and load tiles.
  int producers = 1;
};

/// A pure function of its arguments. Empty where the sm80 kernel must serve: other dtypes, two operands
/// that both lack blocks smaller than wgmma's 64 rows, and sizes past the 32-bit coordinates of TMA.
std::optional<ProductPlan> plan_product(const ProductProblem& problem, const DeviceFacts& device);

/// For a problem that is already turned so that `a` is the wide side.
int64_t count_tiles(const ProductProblem& problem, const ProductPlan& plan);

void product(const Queue& queue, const ProductProblem& problem, const ProductPlan& plan);

}  // namespace brickwork::cuda::sm90
