// Cuts a reduction into strips of rows. One thread takes a whole row, so the order of a sum is fixed.
#include "cpu/backend.h"
#include "cpu/memory_tasks.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {

void reduce(const Queue& queue, CpuTier tier, const ReduceProblem& problem) {
  constexpr double kElementsPerThread = 128 << 10;
  const auto kernel = with_tier(tier, []<CpuTier kTier>() { return &reduce_task<kTier>; });
  const Operand& x = problem.x;
  const int height = lesser(x.block_size(), kMaxReducedRows);
  const int64_t strips = ceil_div(x.rows, height);
  const int64_t elements = x.index.nnz() * x.block_stride + problem.batches * x.rows;
  run_tasks(queue, threads_for(static_cast<double>(elements), kElementsPerThread), problem.batches * strips,
            0, [&](int64_t task, std::byte*) {
              const int64_t row = task % strips * height;
              kernel(problem, {task / strips, static_cast<int32_t>(row >> x.block_shift),
                               static_cast<int>(row & (x.block_size() - 1)), height});
            });
}

}  // namespace brickwork::cpu
