// Passes along the rows of a sparse matrix. A team of 8 to 256 lanes walks one row in vectors of 16 bytes,
// or 2 or 4 rows where a block is so narrow that it takes that many to fill a 128-byte line.
#pragma once

#include <bit>

#include "core/operand.h"
#include "cuda/common/numeric.cuh"

namespace brickwork::cuda {

constexpr int kRowThreads = 256;
constexpr int kLineVectors = 8;

/// Offsets inside a block row count vectors in 32 bits, which saves registers and instructions.
inline void check_block_rows(const char* op, const Operand& x, int element_bytes) {
  const int64_t longest = lesser<int64_t>(x.index.source_nnz, x.index.cols.lines) << (2 * x.block_shift);
  if (longest > (int64_t{kVectorBytes} << 32) / element_bytes) {
    fail(op, "a line of blocks may hold ", longest * element_bytes,
         " bytes, expected at most 64 GiB on a GPU");
  }
}

/// Element `i` of a vector, which travels as plain words so that narrow elements share registers.
template <class T>
__device__ Accumulator<T> element(const uint4& loaded, int i) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    // The shift can run on the multiply-add unit, which has twice the rate of the permutation in a
    // conversion.
    const uint32_t pair = bits_as<Vector<uint32_t>>(loaded).at[i / 2];
    return __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return static_cast<Accumulator<T>>(bits_as<Vector<T>>(loaded).at[i]);
  }
}

/// A thread among those of a block row.
struct RowLane {
  /// Counts the block rows of the whole batch.
  int64_t flat_line;
  uint32_t number;
  /// The most that a team may have.
  uint32_t team_size;
};

struct RowTeams {
  /// The lanes that are launched for each team. A block row with short rows forms smaller teams from its
  /// first lanes, and the others leave.
  int size;
  int threads;
  int vectors_per_lane;
  /// Vectors in one row of a block, and in the team's rows of a block.
  int row_shift;
  int piece_shift;
  int64_t lines;

  /// Sizes teams so that most rows take at most `vectors_per_lane`.
  RowTeams(const char* op, const Operand& x, int64_t batches, int element_bytes, int vectors_per_lane)
      : vectors_per_lane(vectors_per_lane), lines(batches * x.index.rows.lines) {
    check_block_rows(op, x, element_bytes);
    row_shift = x.block_shift - lowest_bit(kVectorBytes / element_bytes);
    piece_shift = greater(row_shift, lowest_bit(kLineVectors));
    const int64_t mean_vectors = ceil_div(x.index.nnz() << piece_shift, lines);
    const int64_t lanes = ceil_div(mean_vectors + mean_vectors / 4, vectors_per_lane);
    size = static_cast<int>(
        std::bit_ceil(static_cast<uint32_t>(clamped<int64_t>(lanes, kLineVectors, kRowThreads))));
    threads = greater(size, kRowThreads / 2);
  }

  /// The logarithm of the lanes of a block row's teams.
  BW_HOST_DEVICE int lane_shift(const Operand& x) const {
    return x.block_shift + row_shift - piece_shift + lowest_bit(size);
  }
  __device__ RowLane own_lane(const Operand& x, int64_t flat_line) const {
    return {flat_line, static_cast<uint32_t>(global_thread()) & ((1U << lane_shift(x)) - 1),
            static_cast<uint32_t>(size)};
  }
};

/// One lane's share of a row: the team's vectors `first`, `first + step` and so on below `end`.
class RowWalk {
 public:
  /// The same for a whole warp, and for the whole thread block if a team has several warps.
  bool has_row = false;
  int64_t batch = 0;
  int32_t block_row = 0;
  int row_in_block = 0;
  uint32_t first = 0;
  uint32_t end = 0;
  uint32_t step;

  __device__ RowWalk(const Operand& x, const RowTeams& teams, const RowLane& lane)
      : step(lane.team_size), x_(x), teams_(teams) {
    if (lane.flat_line >= teams.lines) return;
    batch = lane.flat_line / x.index.rows.lines;
    block_row = static_cast<int32_t>(lane.flat_line - batch * x.index.rows.lines);
    const LayoutSlice slice = x.index.slice(batch);
    const int32_t* offsets = x.index.rows.offsets + slice.source * x.index.rows.lines + block_row;
    first_entry_ = offsets[0];
    const uint32_t vectors = static_cast<uint32_t>(offsets[1] - first_entry_) << teams.piece_shift;
    while (step > kLineVectors && vectors <= step / 2 * teams.vectors_per_lane) step /= 2;
    const int first_row =
        static_cast<int>(lane.number >> lowest_bit(step) << (teams.piece_shift - teams.row_shift));
    if (first_row >= x.block_size()) return;
    has_row = true;
    first = lane.number & (step - 1);
    end = vectors;
    row_in_block = first_row + (in_piece(first) >> teams.row_shift);
    origin_ = (((first_entry_ + slice.shift) << x.block_shift) + first_row) << teams.row_shift;
  }

  template <class Memory>
  __device__ Memory& at(Memory* values, uint32_t vector) const {
    const uint32_t between_pieces = (1U << (x_.block_shift + teams_.row_shift)) - (1U << teams_.piece_shift);
    return (values + origin_)[vector + (vector >> teams_.piece_shift) * between_pieces];
  }
  __device__ int32_t block_col(uint32_t vector) const {
    return x_.index.rows.cell_of[first_entry_ + (vector >> teams_.piece_shift)];
  }
  __device__ int vector_in_row(uint32_t vector) const {
    return static_cast<int>(vector) & ((1 << teams_.row_shift) - 1);
  }

  /// How many of a vector's kSize elements are not padding.
  template <int kSize>
  __device__ int count_inside(uint32_t vector) const {
    if (row() >= x_.rows) return 0;
    const int64_t col = (int64_t{block_col(vector)} << x_.block_shift) + vector_in_row(vector) * kSize;
    return static_cast<int>(clamped<int64_t>(x_.cols - col, 0, kSize));
  }

  __device__ int32_t blocks() const { return static_cast<int32_t>(end >> teams_.piece_shift); }
  __device__ int64_t row() const { return (int64_t{block_row} << x_.block_shift) + row_in_block; }

  /// True for one lane of each row.
  __device__ bool leads() const { return first < (1U << teams_.piece_shift) && vector_in_row(first) == 0; }

  /// Combines `value` over the lanes of one row. Every thread that has a row must call this, with an
  /// `exchange` in shared memory that no earlier call has used.
  template <class A, class Combine>
  __device__ A reduce(A value, A (&exchange)[kRowThreads / kWarpSize][kLineVectors],
                      const Combine& combine) const {
    const int other_rows = (1 << teams_.piece_shift) - (1 << teams_.row_shift);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < step && (distance & other_rows) == 0) {
        value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
    }
    if (step <= kWarpSize) return value;
    const int warps = static_cast<int>(step / kWarpSize);
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    if (lane_id() < kLineVectors) exchange[warp][lane_id()] = value;
    __syncthreads();
    const int first_warp = warp & -warps;
    value = exchange[first_warp][lane_id() % kLineVectors];
    for (int i = 1; i < warps; ++i)
      value = combine(value, exchange[first_warp + i][lane_id() % kLineVectors]);
    return value;
  }

 private:
  __device__ int in_piece(uint32_t vector) const {
    return static_cast<int>(vector) & ((1 << teams_.piece_shift) - 1);
  }

  const Operand& x_;
  const RowTeams& teams_;
  int32_t first_entry_ = 0;
  int64_t origin_ = 0;
};

}  // namespace brickwork::cuda
