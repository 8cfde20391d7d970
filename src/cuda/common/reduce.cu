// Sums and maxima along the rows of a sparse operand, which run along memory or across it.
#include "cuda/backend.h"
#include "cuda/common/row_team.cuh"

namespace brickwork::cuda {
namespace {

constexpr int kVectorsPerLane = 16;
/// Loads that a lane has in flight.
constexpr int kBatch = 4;

template <class A, Reduction kReduction>
struct Reducer {
  __device__ static A neutral() { return kReduction == Reduction::kSum ? A{0} : A{-INFINITY}; }
  __device__ A operator()(A x, A y) const { return kReduction == Reduction::kSum ? x + y : maximum(x, y); }
};

/// If `slice_totals` is not null, each row of the grid takes a slice of every line, and leaves its total
/// there.
template <class T>
__device__ void write_total(const ReduceProblem& p, Accumulator<T>* slice_totals, int64_t line,
                            Accumulator<T> total) {
  if (slice_totals != nullptr) {
    slice_totals[line * gridDim.y + blockIdx.y] = total;
  } else if (sizeof(T) == 2 && p.widens) {
    static_cast<Accumulator<T>*>(p.out)[line] = total;
  } else {
    static_cast<T*>(p.out)[line] = static_cast<T>(total);
  }
}

/// A warp for each line.
template <class T, Reduction kReduction>
__global__ void __launch_bounds__(kRowThreads)
    join_slices_kernel(const __grid_constant__ ReduceProblem p, const Accumulator<T>* slice_totals,
                       int slices) {
  const Reducer<Accumulator<T>, kReduction> reducer;
  const int64_t line = global_thread() / kWarpSize;
  if (line >= p.batches * p.x.rows) return;
  Accumulator<T> total = reducer.neutral();
  for (int slice = lane_id(); slice < slices; slice += kWarpSize)
    total = reducer(total, slice_totals[line * slices + slice]);
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    total = reducer(total, __shfl_xor_sync(kAllLanes, total, distance));
  if (lane_id() == 0) write_total<T>(p, nullptr, line, total);
}

template <class T, Reduction kReduction>
__global__ void __launch_bounds__(kRowThreads)
    reduce_along_kernel(const __grid_constant__ ReduceProblem p, const __grid_constant__ RowTeams teams,
                        Accumulator<T>* slice_totals) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors];
  const Reducer<A, kReduction> reducer;
  const RowWalk row(p.x, teams);
  if (!row.has_row) return;
  const auto* values = static_cast<const uint4*>(p.x.data);
  // Only a row's last block can have padding that matters.
  const uint32_t piece = 1U << teams.piece_shift;
  const uint32_t whole_end =
      (p.x.cols & (p.x.block_size() - 1)) == 0 ? row.end : greater(row.end, piece) - piece;

  A total = reducer.neutral();
  const uint32_t step = row.step * gridDim.y;
  uint32_t vector = row.first + blockIdx.y * row.step;
  for (; vector + (kBatch - 1) * step < whole_end; vector += kBatch * step) {
    uint4 loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = row.at(values, vector + i * step);
#pragma unroll
    for (int i = 0; i < kBatch * kSize; ++i) total = reducer(total, element<T>(loaded[i / kSize], i % kSize));
  }
  for (; vector < row.end; vector += step) {
    const uint4 loaded = row.at(values, vector);
    const int inside = vector < whole_end ? kSize : row.count_inside<kSize>(vector);
#pragma unroll
    for (int i = 0; i < kSize; ++i) total = i < inside ? reducer(total, element<T>(loaded, i)) : total;
  }
  total = row.reduce(total, exchange, reducer);
  if (row.leads() && row.row() < p.x.rows)
    write_total<T>(p, slice_totals, row.batch * p.x.rows + row.row(), total);
}

/// A thread block takes up to 128 bytes of neighbouring rows; a thread, one vector of them in every so many
/// columns.
template <class T, Reduction kReduction>
__global__ void __launch_bounds__(kRowThreads, 4)
    reduce_across_kernel(const __grid_constant__ ReduceProblem p, int vectors, Accumulator<T>* slice_totals) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors * kSize];
  const Reducer<A, kReduction> reducer;
  const Operand& x = p.x;
  const int shift = x.block_shift;
  const int64_t flat_row = int64_t{blockIdx.x} * vectors * kSize;
  const int64_t batch = (flat_row >> shift) / x.index.rows.lines;
  const int64_t first_row = flat_row - (batch * x.index.rows.lines << shift);
  const Matrix matrix = x.matrix(batch);
  const int32_t* offsets = x.index.rows.offsets + matrix.first_row_line + (first_row >> shift);
  const int32_t first_entry = offsets[0];
  const int32_t blocks = offsets[1] - first_entry;
  uint32_t columns = static_cast<uint32_t>(blocks) << shift;
  if (blocks > 0)
    columns -= greater<int64_t>((int64_t{x.index.rows.cell_of[offsets[1] - 1] + 1} << shift) - x.cols, 0);
  const int own_row = static_cast<int>(threadIdx.x & (vectors - 1)) * kSize;
  const int step = static_cast<int>(blockDim.x * gridDim.y) >> lowest_bit(vectors);

  Vector<A, kSize> totals = Vector<A, kSize>::all(reducer.neutral());
  const auto* values = reinterpret_cast<const uint4*>(
      static_cast<const T*>(x.data) + x.offset_in_block(matrix.shift, first_row + own_row, 0));
  const uint32_t line_vectors = x.block_size() / kSize;
  const uint32_t block_vectors = line_vectors << shift;
  const int32_t* entries = x.index.rows.cross_entry + first_entry;
  const auto entry_at = [&](uint32_t col) { return col < columns ? entries[col >> shift] : kAbsent; };
  // The entries run one batch ahead, so that no load of values waits for its address.
  uint32_t col = (blockIdx.y * blockDim.x + threadIdx.x) >> lowest_bit(vectors);
  int32_t ahead[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) ahead[i] = entry_at(col + i * step);
  for (; col < columns; col += kBatch * step) {
    uint4 loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t in_block = ((col + i * step) & (x.block_size() - 1)) * line_vectors;
      loaded[i] = bits_as<uint4>(Vector<T>::all(static_cast<T>(reducer.neutral())));
      if (ahead[i] != kAbsent)
        loaded[i] = values[uint64_t{static_cast<uint32_t>(ahead[i])} * block_vectors + in_block];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ahead[i] = entry_at(col + (kBatch + i) * step);
#pragma unroll
    for (int i = 0; i < kBatch * kSize; ++i)
      totals.at[i % kSize] = reducer(totals.at[i % kSize], element<T>(loaded[i / kSize], i % kSize));
  }

#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    for (int distance = vectors; distance < kWarpSize; distance *= 2) {
      totals.at[i] = reducer(totals.at[i], __shfl_xor_sync(kAllLanes, totals.at[i], distance));
    }
    if (lane_id() < vectors) exchange[threadIdx.x / kWarpSize][own_row + i] = totals.at[i];
  }
  __syncthreads();
  if (threadIdx.x >= vectors * kSize || first_row + threadIdx.x >= x.rows) return;
  A total = reducer.neutral();
  for (uint32_t warp = 0; warp < blockDim.x / kWarpSize; ++warp)
    total = reducer(total, exchange[warp][threadIdx.x]);
  write_total<T>(p, slice_totals, batch * x.rows + first_row + threadIdx.x, total);
}

/// Cuts lines into slices if they are too few to fill the device, and long enough to pay for a second launch.
template <class T, Reduction kReduction, auto kKernel, class Teams>
void launch_in_slices(const Queue& queue, const ReduceProblem& p, int64_t thread_blocks, int threads,
                      const Teams& teams) {
  constexpr int kResidentThreads = 1024;
  constexpr int kFewestVectors = 3 * kVectorsPerLane;
  const int64_t all_threads = thread_blocks * threads;
  const int64_t vectors = (p.x.index.nnz() << (2 * p.x.block_shift)) / Vector<T>::kSize / all_threads;
  const int64_t room =
      int64_t{kResidentThreads} * device_facts(queue.device.index).multiprocessors / all_threads;
  const int64_t slices =
      vectors < kFewestVectors ? 1 : clamped<int64_t>(vectors / kBatch, 1, greater<int64_t>(room, 1));
  const int64_t lines = p.batches * p.x.rows;
  const Buffer scratch = slices > 1 ? queue.allocate(lines * slices * sizeof(Accumulator<T>)) : nullptr;
  auto* totals = static_cast<Accumulator<T>*>(scratch.get());
  launch_rows<kKernel>(queue, slices, thread_blocks, threads, 0, p, teams, totals);
  if (slices == 1) return;
  launch<join_slices_kernel<T, kReduction>>(queue, ceil_div(lines * kWarpSize, kRowThreads), kRowThreads, 0,
                                            p, totals, static_cast<int>(slices));
}

template <class T, Reduction kReduction>
void launch_reduce(const Queue& queue, const ReduceProblem& p) {
  if (!p.x.stored_by_col) {
    const RowTeams teams(queue.op, p.x, p.batches, sizeof(T), kVectorsPerLane);
    launch_in_slices<T, kReduction, reduce_along_kernel<T, kReduction>>(queue, p, teams.thread_blocks(p.x),
                                                                        teams.threads, teams);
    return;
  }
  check_block_rows(queue.op, p.x, sizeof(T));
  const int vectors_per_block = p.x.block_size() / Vector<T>::kSize;
  const int vectors = lesser(vectors_per_block, kLineVectors);
  const int64_t thread_blocks = p.batches * p.x.index.rows.lines * (vectors_per_block / vectors);
  // Short rows get fewer threads, whose final exchange would otherwise cost as much as their loads.
  const int64_t mean_vectors = p.x.index.nnz() * p.x.block_size() * vectors_per_block / thread_blocks;
  const auto threads = std::bit_floor(static_cast<uint32_t>(
      clamped<int64_t>(mean_vectors / (kVectorsPerLane * 3 / 2), 2 * kWarpSize, kRowThreads)));
  launch_in_slices<T, kReduction, reduce_across_kernel<T, kReduction>>(queue, p, thread_blocks,
                                                                       static_cast<int>(threads), vectors);
}

}  // namespace

void reduce(const Queue& queue, const ReduceProblem& problem) {
  with_float_type(problem.dtype, [&]<class T>() {
    if (problem.reduction == Reduction::kSum) return launch_reduce<T, Reduction::kSum>(queue, problem);
    launch_reduce<T, Reduction::kMax>(queue, problem);
  });
}

}  // namespace brickwork::cuda
