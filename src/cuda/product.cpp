#include "cuda/sm80/product.h"
#include "cuda/backend.h"
#include "cuda/common/runtime.h"
#include "cuda/sm80/direct_product.h"
#include "cuda/sm80/warp_product.h"
#include "cuda/sm90/product.h"
#include "cuda/sm90/shallow_product.h"

namespace brickwork::cuda {

void product(const Queue& queue, [[maybe_unused]] CudaTier tier, const ProductProblem& problem) {
  const DeviceFacts& device = device_facts(queue.device.index);
  if (sm80::suits_direct_loads(problem, device)) {
    sm80::direct_product(queue, problem);
    return;
  }
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90 && !sm80::has_few_long_sums(problem)) {
      if (sm90::is_shallow(problem)) {
        sm90::shallow_product(queue, problem);
        return;
      }
      if (const auto plans = sm90::plan_product(problem, device)) {
        sm90::product(queue, problem, *plans);
        return;
      }
    }
  }
  sm80::suits_warps(problem, device) ? sm80::warp_product(queue, problem) : sm80::product(queue, problem);
}

}  // namespace brickwork::cuda
