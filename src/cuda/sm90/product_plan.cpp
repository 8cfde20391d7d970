// Chooses how the Hopper kernel tiles a product.
#include <bit>

#include "cuda/sm90/product_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int64_t kMaxCoordinate = int64_t{1} << 30;

bool fits_coordinates(const Operand& operand) {
  return greater(greater(operand.rows, operand.cols), BatchAxis(operand).size) <= kMaxCoordinate;
}

double density(const Operand& operand) {
  if (!operand.sparse) return 1;
  const LayoutIndex& index = operand.index;
  return static_cast<double>(index.source_nnz) / static_cast<double>(index.source_batches) /
         index.rows.lines / index.cols.lines;
}

}  // namespace

std::optional<ProductPlan> plan_product(const ProductProblem& problem, const DeviceFacts& device) {
  const int block = 1 << problem.block_shift;
  if (element_size(problem.dtype) != kElementBytes) return {};
  if (problem.a.sparse && problem.b.sparse && block < kUnit) return {};
  if (!fits_coordinates(problem.a) || !fits_coordinates(problem.b) || !fits_coordinates(problem.out))
    return {};
  (void)device;
  ProductPlan plan;
  plan.transposed = problem.a.sparse;
  plan.schedule = problem.out.sparse && density(problem.out) < 0.9 ? Schedule::kGathered : Schedule::kPanels;
  plan.narrow = problem.block_shift == 0 ? 128 : lesser(block, 128);
  plan.blocks_per_multiprocessor = plan.narrow < 128 ? 2 : 1;
  return plan;
}

}  // namespace brickwork::cuda::sm90
