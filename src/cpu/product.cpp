#include "cpu/backend.h"
#include "cpu/product_plan.h"
#include "cpu/tasks.h"
#include "cpu/tiers.h"

namespace brickwork::cpu {
namespace {

double stored_elements(const Operand& x) {
  return density_of(x) * static_cast<double>(x.rows) * static_cast<double>(x.cols);
}

/// Whether `a`, a dense factor, should stay on the left. A sparse output uses each of its cells so few times
/// that packing only pays inside L2, one line at a time, while the panel holds the smaller factor.
bool streams_dense_factor(const ProductProblem& problem) {
  return problem.out.sparse && problem.a.col_stride == 1 &&
         stored_elements(problem.a) > stored_elements(problem.b);
}

/// As a rule, a lone sparse factor goes on the left, where all columns of a panel share its list of blocks.
/// Between factors of one kind the output decides, as it is cheaper to store along its rows.
bool is_better_transposed(const ProductProblem& problem) {
  if (problem.a.sparse == problem.b.sparse) return problem.out.col_stride != 1;
  if (problem.b.sparse) return !streams_dense_factor(problem);
  return streams_dense_factor(problem.transposed());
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
