// Joins the results of a tile's parts, in a fixed order.
#include "cuda/common/early_launch.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = kVectorBytes / kElementBytes;

/// One thread for each vector of the result.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ PartMerge merge) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const auto vectors = static_cast<uint32_t>(ceil_div(merge.width, kWidth));
  const uint32_t rows = merge.batches * merge.heads * merge.tokens;
  const auto item = static_cast<uint32_t>(global_thread());
  const uint32_t row = item / vectors;
  if (row >= rows) return;

  const bool is_softmax = merge.part_statistics != nullptr;
  float shift = -INFINITY;
#pragma unroll 8
  for (int part = 0; is_softmax && part < merge.parts; ++part) {
    const float2 statistics =
        __ldcg(reinterpret_cast<const float2*>(merge.part_statistics) + part * rows + row);
    if (statistics.y != -INFINITY) shift = fmaxf(shift, statistics.x);
  }
  if (shift == -INFINITY) shift = 0;

  float sums[kWidth] = {};
  float total = 0;
#pragma unroll 4
  for (int part = 0; part < merge.parts; ++part) {
    float weight = 1;
    if (is_softmax) {
      const float2 statistics =
          __ldcg(reinterpret_cast<const float2*>(merge.part_statistics) + part * rows + row);
      total += weight = __expf(statistics.x - shift + statistics.y);
    }
    const auto vector = bits_as<Vector<T>>(
        __ldcg(static_cast<const uint4*>(merge.part_results) + part * rows * vectors + item));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += weight * static_cast<float>(vector.at[i]);
  }
  if (is_softmax) {
#pragma unroll
    for (float& sum : sums) sum = total == 0 ? 0 : sum / total;
    if (item % vectors == 0 && merge.statistics != nullptr) merge.statistics[row] = {shift, logf(total)};
    if (item % vectors == 0 && merge.lse != nullptr) merge.lse[row] = shift + logf(total);
  }
  const uint32_t matrix = row / merge.tokens;
  *reinterpret_cast<uint4*>(merge.result.at<T>(matrix / merge.heads, matrix % merge.heads, row % merge.tokens,
                                               item % vectors * kWidth)) = round_vector<T>(sums);
}

}  // namespace

void merge_parts(const Queue& queue, DType dtype, const PartMerge& merge) {
  const auto thread_blocks =
      static_cast<int>(ceil_div(merge.rows() * ceil_div(merge.width, kWidth), kThreads));
  if (dtype == DType::kFloat16) {
    launch_early<merge_kernel<__half>>(queue, thread_blocks, kThreads, 0, merge);
  } else {
    launch_early<merge_kernel<__nv_bfloat16>>(queue, thread_blocks, kThreads, 0, merge);
  }
}

}  // namespace brickwork::cuda::sm90
