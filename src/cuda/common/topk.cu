// A warp per row finds the k-th largest key bit by bit, then marks the cells above it and enough of its ties.
#include "cuda/backend.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) topk_kernel(const __grid_constant__ TopkProblem p) {
  const int64_t line = global_thread() / kWarpSize;
  if (line >= p.batches * p.rows.lines) return;
  const int64_t batch = line / p.rows.lines;
  const int64_t first = p.scores.batch(batch) + (line - batch * p.rows.lines) * p.scores.row_stride;
  const auto cells = static_cast<int32_t>(p.scores.cols);
  const auto key = [&](int32_t cell) { return p.key(first + cell * p.scores.col_stride); };
  const auto count_from = [&](uint64_t lowest) {
    int count = 0;
    for (int32_t cell = lane_id(); cell < cells; cell += kWarpSize) count += key(cell) >= lowest ? 1 : 0;
    return __reduce_add_sync(kAllLanes, count);
  };

  // Stops early once exactly k keys reach the threshold.
  uint64_t threshold = 0;
  int reaching = cells;
  for (uint64_t bit = uint64_t{1} << (p.key_bits() - 1); bit != 0 && reaching != p.k; bit >>= 1) {
    if (const int count = count_from(threshold | bit); count >= p.k) {
      threshold |= bit;
      reaching = count;
    }
  }
  int ties_left = reaching == p.k ? p.k : p.k - count_from(threshold + 1);
  for (int32_t word = 0; word < p.rows.words_per_line; ++word) {
    const int32_t cell = word * kWordBits + lane_id();
    const bool tied = cell < cells && key(cell) == threshold;
    const uint32_t ties = __ballot_sync(kAllLanes, tied);
    const bool chosen =
        tied ? count_bits(ties & low_bits(lane_id())) < ties_left : cell < cells && key(cell) > threshold;
    const uint32_t bits = __ballot_sync(kAllLanes, chosen);
    if (lane_id() == 0) p.rows.word(line, word).bits = bits;
    ties_left -= count_bits(ties);
  }
}

}  // namespace

void select_topk(const Queue& queue, const TopkProblem& problem) {
  launch<topk_kernel>(queue, ceil_div(problem.batches * problem.rows.lines * kWarpSize, kThreads), kThreads,
                      0, problem);
}

}  // namespace brickwork::cuda
