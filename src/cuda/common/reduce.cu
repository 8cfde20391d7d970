// Sums and maxima along the rows of a sparse operand, which run along memory or across it.
#include "cuda/backend.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/line_slices.cuh"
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

/// The rows of which one warp joins the slices.
constexpr int kJoinedRows = 16;

struct ReduceParams : ReduceProblem {
  LineSlicing slicing;
  /// Accumulators, [slices, block size].
  void* slice_totals;
};

template <class T>
__device__ Accumulator<T>* totals_of(const ReduceParams& p, int64_t worker) {
  return static_cast<Accumulator<T>*>(p.slice_totals) + (worker << p.x.block_shift);
}

/// Where the total of a row goes.
template <class T>
class Destination {
 public:
  /// The result, which has no place for padding.
  __device__ Destination(const ReduceProblem& p, int64_t batch, int64_t row)
      : rounds_(sizeof(T) == 2 && !p.widens) {
    const int64_t bytes = rounds_ ? sizeof(T) : sizeof(Accumulator<T>);
    if (row < p.x.rows) place_ = static_cast<char*>(p.out) + (batch * p.x.rows + row) * bytes;
  }

  /// The same, unless the worker has only a slice.
  __device__ Destination(const ReduceParams& p, int64_t batch, int64_t row, int64_t worker,
                         const LineSlice& slice)
      : Destination(p, batch, row) {
    if (slice.count == 1) return;
    place_ = totals_of<T>(p, worker) + (row & (p.x.block_size() - 1));
    rounds_ = false;
  }

  __device__ void write(Accumulator<T> total) const {
    if (place_ == nullptr) return;
    if (rounds_) {
      *static_cast<T*>(place_) = static_cast<T>(total);
    } else {
      *static_cast<Accumulator<T>*>(place_) = total;
    }
  }

 private:
  void* place_ = nullptr;
  bool rounds_;
};

/// The warps of a line's first slice do the work. A lane has a few rows of every so many slices.
template <class T, Reduction kReduction>
__global__ void __launch_bounds__(kRowThreads) join_slices_kernel(const __grid_constant__ ReduceParams p) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<A>::kSize;
  constexpr int kRowLanes = kJoinedRows / kSize;
  const Reducer<A, kReduction> reducer;
  const int64_t flat_row = global_thread() / kWarpSize * kJoinedRows + lane_id() % kRowLanes * kSize;
  const int64_t worker = flat_row >> p.x.block_shift;
  const int first_row = static_cast<int>(flat_row) & (p.x.block_size() - 1);
  if (worker >= p.slicing.slices()) return;
  const LineSlice slice = p.slicing.at(p.x.index, worker);
  wait_for_previous_kernel();
  if (slice.count < 2 || slice.index != 0) return;

  Vector<A> totals = Vector<A>::all(reducer.neutral());
#pragma unroll 8
  for (uint32_t index = lane_id() / kRowLanes; index < slice.count; index += kWarpSize / kRowLanes) {
    const auto* from = reinterpret_cast<const uint4*>(totals_of<T>(p, worker + index) + first_row);
    const auto part = bits_as<Vector<A>>(__ldcg(from));
#pragma unroll
    for (int i = 0; i < kSize; ++i) totals.at[i] = reducer(totals.at[i], part.at[i]);
  }
  const int64_t batch = slice.line / p.x.index.rows.lines;
  const int64_t row = ((slice.line - batch * p.x.index.rows.lines) << p.x.block_shift) + first_row;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    for (int distance = kRowLanes; distance < kWarpSize; distance *= 2)
      totals.at[i] = reducer(totals.at[i], __shfl_xor_sync(kAllLanes, totals.at[i], distance));
    if (lane_id() < kRowLanes) Destination<T>(p, batch, row + i).write(totals.at[i]);
  }
}

/// A worker is the teams of a block row. Their lanes are so short that being ready for slices costs 5%.
template <class T, Reduction kReduction, bool kHasSlices>
__global__ void __launch_bounds__(kRowThreads)
    reduce_along_kernel(const __grid_constant__ ReduceParams p, const __grid_constant__ RowTeams teams) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors];
  const Reducer<A, kReduction> reducer;
  if (kHasSlices) allow_next_kernel();
  const int64_t worker = global_thread() >> teams.lane_shift(p.x);
  const LineSlice slice = kHasSlices ? p.slicing.at(p.x.index, worker) : LineSlice{worker, 0, 1};
  if (slice.count == 0) return;
  const RowWalk row(p.x, teams, teams.own_lane(p.x, slice.line));
  if (!row.has_row) return;
  if (kHasSlices && p.slicing.leaves_line(worker, row.blocks())) return;
  const auto* values = static_cast<const uint4*>(p.x.data);
  // Only a row's last block can have padding that matters.
  const uint32_t piece = 1U << teams.piece_shift;
  const uint32_t whole_end =
      (p.x.cols & (p.x.block_size() - 1)) == 0 ? row.end : greater(row.end, piece) - piece;

  A total = reducer.neutral();
  const uint32_t step = row.step * slice.count;
  uint32_t vector = row.first + slice.index * row.step;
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
  if (row.leads()) Destination<T>(p, row.batch, row.row(), worker, slice).write(total);
}

/// A thread block takes up to 128 bytes of neighbouring rows; a thread, one vector of them in every so many
/// columns. A worker is the thread blocks of a block row.
template <class T, Reduction kReduction>
__global__ void __launch_bounds__(kRowThreads, 4)
    reduce_across_kernel(const __grid_constant__ ReduceParams p, int vectors) {
  using A = Accumulator<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ A exchange[kRowThreads / kWarpSize][kLineVectors * kSize];
  const Reducer<A, kReduction> reducer;
  const Operand& x = p.x;
  const int shift = x.block_shift;
  allow_next_kernel();
  const int64_t flat_row = int64_t{blockIdx.x} * vectors * kSize;
  const int64_t worker = flat_row >> shift;
  const LineSlice slice = p.slicing.at(x.index, worker);
  if (slice.count == 0) return;
  const int64_t batch = slice.line / x.index.rows.lines;
  const int64_t first_row =
      ((slice.line - batch * x.index.rows.lines) << shift) + (flat_row & (x.block_size() - 1));
  const Matrix matrix = x.matrix(batch);
  const int32_t* offsets = x.index.rows.offsets + matrix.first_row_line + (first_row >> shift);
  const int32_t first_entry = offsets[0];
  const int32_t blocks = offsets[1] - first_entry;
  if (p.slicing.leaves_line(worker, blocks)) return;
  uint32_t columns = static_cast<uint32_t>(blocks) << shift;
  if (blocks > 0)
    columns -= greater<int64_t>((int64_t{x.index.rows.cell_of[offsets[1] - 1] + 1} << shift) - x.cols, 0);
  const int own_row = static_cast<int>(threadIdx.x & (vectors - 1)) * kSize;
  const int step = static_cast<int>(blockDim.x * slice.count) >> lowest_bit(vectors);

  Vector<A, kSize> totals = Vector<A, kSize>::all(reducer.neutral());
  const auto* values = reinterpret_cast<const uint4*>(
      static_cast<const T*>(x.data) + x.offset_in_block(matrix.shift, first_row + own_row, 0));
  const uint32_t line_vectors = x.block_size() / kSize;
  const uint32_t block_vectors = line_vectors << shift;
  const int32_t* entries = x.index.rows.cross_entry + first_entry;
  const auto entry_at = [&](uint32_t col) { return col < columns ? entries[col >> shift] : kAbsent; };
  // The entries run one batch ahead, so that no load of values waits for its address.
  uint32_t col = (slice.index * blockDim.x + threadIdx.x) >> lowest_bit(vectors);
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
  if (threadIdx.x >= vectors * kSize) return;
  A total = reducer.neutral();
  for (uint32_t warp = 0; warp < blockDim.x / kWarpSize; ++warp)
    total = reducer(total, exchange[warp][threadIdx.x]);
  Destination<T>(p, batch, first_row + threadIdx.x, worker, slice).write(total);
}

template <class T, Reduction kReduction, auto kWhole, auto kSliced, class Teams>
void launch_in_slices(const Queue& queue, const ReduceProblem& p, int64_t worker_threads, int threads,
                      const Teams& teams) {
  const LineSlicing slicing(queue, p.x, p.batches, sizeof(T), worker_threads);
  const int64_t sliced_rows = slicing.slices() << p.x.block_shift;
  const Buffer scratch = sliced_rows > 0 ? queue.allocate(sliced_rows * sizeof(Accumulator<T>)) : nullptr;
  const ReduceParams params{p, slicing, scratch.get()};
  const int64_t thread_blocks = ceil_div(slicing.workers() * worker_threads, threads);
  if (sliced_rows == 0) return launch<kWhole>(queue, thread_blocks, threads, 0, params, teams);
  launch<kSliced>(queue, thread_blocks, threads, 0, params, teams);
  constexpr auto kJoin = join_slices_kernel<T, kReduction>;
  const auto joiners = static_cast<int>(ceil_div(sliced_rows / kJoinedRows * kWarpSize, kRowThreads));
  if (device_facts(queue.device.index).compute_capability < 90)
    return launch<kJoin>(queue, joiners, kRowThreads, 0, params);
  launch_early<kJoin>(queue, joiners, kRowThreads, 0, params);
}

template <class T, Reduction kReduction>
void launch_reduce(const Queue& queue, const ReduceProblem& p) {
  if (!p.x.stored_by_col) {
    const RowTeams teams(queue.op, p.x, p.batches, sizeof(T), kVectorsPerLane);
    launch_in_slices<T, kReduction, reduce_along_kernel<T, kReduction, false>,
                     reduce_along_kernel<T, kReduction, true>>(queue, p, int64_t{1} << teams.lane_shift(p.x),
                                                               teams.threads, teams);
    return;
  }
  check_block_rows(queue.op, p.x, sizeof(T));
  const int vectors_per_block = p.x.block_size() / Vector<T>::kSize;
  const int vectors = lesser(vectors_per_block, kLineVectors);
  const int64_t lines = p.batches * p.x.index.rows.lines;
  // Short rows get fewer threads, whose final exchange would otherwise cost as much as their loads.
  const int64_t mean_vectors = p.x.index.nnz() * p.x.block_size() * vectors / lines;
  const auto threads = std::bit_floor(static_cast<uint32_t>(
      clamped<int64_t>(mean_vectors / (kVectorsPerLane * 3 / 2), 2 * kWarpSize, kRowThreads)));
  constexpr auto kKernel = reduce_across_kernel<T, kReduction>;
  launch_in_slices<T, kReduction, kKernel, kKernel>(queue, p, int64_t{vectors_per_block / vectors} * threads,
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
