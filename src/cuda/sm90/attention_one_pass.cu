// The two small kernels around a backward pass that sums the gradient of q in memory. A thread block takes a
// cell of queries. Both kernels go backwards, so that they meet the pass in L2.
#include "cuda/common/early_launch.cuh"
#include "cuda/sm90/attention_row_terms.cuh"

namespace brickwork::cuda::sm90 {
namespace {

/// The elements of a vector, and the vectors across a panel.
constexpr int kWidth = kVectorBytes / kElementBytes;
constexpr int kRowLanes = kUnit / kWidth;
constexpr int kPreparingThreads = kCellTokens * kRowLanes;

struct QueryCell {
  uint32_t number;
  int32_t batch;
  int32_t head;
  int32_t first_token;

  __device__ explicit QueryCell(const AttentionParams& params) : number(gridDim.x - 1 - blockIdx.x) {
    const uint32_t matrix = number / params.query_cells;
    batch = static_cast<int32_t>(matrix / params.problem.heads);
    head = static_cast<int32_t>(matrix % params.problem.heads);
    first_token = static_cast<int32_t>(number % params.query_cells) * kCellTokens;
  }

  template <int kDim>
  __device__ float4* sums(const AttentionParams& params) const {
    return reinterpret_cast<float4*>(params.query_sums + uint64_t{number} * kCellTokens * kDim);
  }

  template <class T>
  __device__ uint4& vector(const HeadTensor& tensor, int row, int column) const {
    return *reinterpret_cast<uint4*>(tensor.at<T>(batch, head, first_token + row, column));
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kPreparingThreads)
    prepare_kernel(const __grid_constant__ AttentionParams params) {
  const AttentionProblem& p = params.problem;
  constexpr int kPanels = kDim / kUnit;
  allow_next_kernel();
  const QueryCell cell(params);
  const auto row = static_cast<int>(threadIdx.x / kRowLanes);
  const auto column_in = [](int panel) { return panel * kUnit + lane_id() % kRowLanes * kWidth; };
  const bool is_live = cell.first_token + row < p.queries;
  uint4 outs[kPanels] = {};
  uint4 grads[kPanels] = {};
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (!is_live || column_in(panel) >= p.value_dim) continue;
    outs[panel] = __ldcs(&cell.vector<T>(p.out, row, column_in(panel)));
    grads[panel] = cell.vector<T>(p.grad_out, row, column_in(panel));
  }
#pragma unroll
  for (int i = 0; i < kCellTokens * kDim / 4; i += kPreparingThreads)
    cell.sums<kDim>(params)[i + threadIdx.x] = {};
  const RowOffsets given = given_offsets(params, cell.batch, cell.head, cell.first_token + row, is_live);

  float dot = 0;
#pragma unroll
  for (int i = 0; i < kPanels * kWidth; ++i) {
    const auto element = [&](const uint4* vectors) -> float {
      return bits_as<Vector<T>>(vectors[i / kWidth]).at[i % kWidth];
    };
    if (column_in(i / kWidth) + i % kWidth < p.value_dim) dot = fmaf(element(outs), element(grads), dot);
  }
#pragma unroll
  for (int step = 1; step < kRowLanes; step *= 2) dot += __shfl_xor_sync(kAllLanes, dot, step);
  if (lane_id() % kRowLanes == 0) given.less(dot, params).write(params.terms[cell.number], row);
  // The pass waits for this kernel alone, but also needs the tasks from the one before.
  if (cell.number == 0) wait_for_previous_kernel();
}

/// The sums lie as the consumers hold them, so 64 bytes are one vector each of two rows, 8 apart.
template <class T, int kDim>
__global__ void __launch_bounds__(kDim) round_kernel(const __grid_constant__ AttentionParams params) {
  const AttentionProblem& p = params.problem;
  const QueryCell cell(params);
  const auto run = static_cast<int>(threadIdx.x % (kDim / kWidth));
  const auto upper_row = static_cast<int>(threadIdx.x / (kDim / kWidth));
  wait_for_previous_kernel();
  allow_next_kernel();
  float4 pairs[kWidth / 2];
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i)
    pairs[i] = cell.sums<kDim>(params)[run * kWarpSize + upper_row * kWidth / 2 + i];
  // Stays 0 while the sums are finite.
  float poison = 0;
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int row = upper_row + slot * kCellTokens / 2;
    if (cell.first_token + row >= p.queries || run * kWidth >= p.dim) return;
    float gradients[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      gradients[i] = static_cast<float>(p.scale) * bits_as<Vector<float>>(pairs[i / 2]).at[2 * slot + i % 2];
      poison = fmaf(gradients[i], 0, poison);
    }
    cell.vector<T>(p.grad_q, row, run * kWidth) = round_vector<T>(gradients);
    if (poison != 0) *params.repair_flags = 1;
  }
}

int count_cells(const AttentionParams& params) {
  return params.problem.batches * params.problem.heads * params.query_cells;
}

}  // namespace

void prepare_query_sums(const Queue& queue, const AttentionParams& params) {
  with_instance(params.problem, [&]<DType kDType, int kDim>() {
    constexpr auto kKernel = prepare_kernel<HalfType<kDType>, kDim>;
    if (params.schedules[kUsualCourse].is_ordered) {
      launch_early<kKernel>(queue, count_cells(params), kPreparingThreads, 0, params);
    } else {
      launch<kKernel>(queue, count_cells(params), kPreparingThreads, 0, params);
    }
  });
}

void round_query_sums(const Queue& queue, const AttentionParams& params) {
  with_instance(params.problem, [&]<DType kDType, int kDim>() {
    launch_early<round_kernel<HalfType<kDType>, kDim>>(queue, count_cells(params), kDim, 0, params);
  });
}

}  // namespace brickwork::cuda::sm90
