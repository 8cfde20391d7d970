#include "cuda/sm80/product.h"
#include "cuda/backend.h"
#include "cuda/common/runtime.h"
#include "cuda/sm90/product.h"

namespace brickwork::cuda {

void product(const Queue& queue, [[maybe_unused]] CudaTier tier, const ProductProblem& problem) {
  if constexpr (BRICKWORK_WITH_SM90 != 0) {
    if (tier == CudaTier::kSm90) {
      if (const auto plan = sm90::plan_product(problem, device_facts(queue.device.index))) {
        sm90::product(queue, problem, *plan);
        return;
      }
    }
  }
  sm80::product(queue, problem);
}

}  // namespace brickwork::cuda
