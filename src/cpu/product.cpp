#include "cpu/backend.h"
#include "cpu/product_plan.h"
#include "cpu/tasks.h"
#include "cpu/tiers.h"

namespace brickwork::cpu {
namespace {

/// A lone sparse factor goes on the left, where all columns of a panel share its list of blocks. Otherwise
/// the output decides, as it is cheaper to store along its rows.
bool is_better_transposed(const ProductProblem& problem) {
  if (problem.a.sparse != problem.b.sparse) return problem.b.sparse;
  return problem.out.col_stride != 1;
}

int packed_bytes(CpuTier tier, DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kBFloat16 && tier == CpuTier::kAvx512Bf16 ? 2 : 4;
}

void run_product(const Queue& queue, CpuTier tier, const ProductProblem& problem) {
  const ProductPlan plan = plan_product(problem, packed_bytes(tier, problem.dtype));
  const auto kernel = with_tier(tier, []<CpuTier kTier>() { return &product_task<kTier>; });
  run_tasks(queue, plan.threads, problem.batches * plan.tasks_per_matrix(), plan.scratch_bytes,
            [&](int64_t task, std::byte* scratch) { kernel(problem, plan, task, scratch); });
}

}  // namespace

void product(const Queue& queue, CpuTier tier, const ProductProblem& problem) {
  if (is_better_transposed(problem)) {
    run_product(queue, tier, problem.transposed());
  } else {
    run_product(queue, tier, problem);
  }
}

}  // namespace brickwork::cpu
