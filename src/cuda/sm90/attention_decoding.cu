// The forward pass for so few queries that memory alone sets the pace.
//
// A cluster takes the heads that share their keys and their layout. Its warps take the stored cells in turn,
// and load them straight into the registers that mma.sync reads. They then join their sums in shared memory.
#include <cooperative_groups.h>

#include <numeric>

#include "cuda/common/attention_walk.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/sm80/warp_math.cuh"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/attention_params.h"

namespace brickwork::cuda::sm90 {
namespace {

/// On a multiprocessor.
constexpr int kResidentWarps = 12;
constexpr int kFewestWarps = 4;
constexpr int kLargestCluster = 8;
constexpr int kVectorElements = kVectorBytes / kElementBytes;
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct DecodingParams {
  AttentionProblem problem;
  /// Row r of a tile is query r % queries of its head r / queries.
  TileGrid grid;
  int parts;
};

/// What some of the cells add to one row.
template <int kDim>
struct RowPart {
  float4 sums[kDim / 4];
  float shift;
  float total;
};

/// Four columns of a row, over several parts.
struct JoinedColumns {
  float4 sums{};
  float shift = kLowest;
  float total = 0;

  template <class PartAt>
  __device__ __forceinline__ JoinedColumns(int parts, int vector, const PartAt& part_at) {
#pragma unroll 4
    for (int i = 0; i < parts; ++i) shift = fmaxf(shift, part_at(i)->shift);
#pragma unroll 4
    for (int i = 0; i < parts; ++i) {
      const float weight = __expf(part_at(i)->shift - shift);
      const float4 added = part_at(i)->sums[vector];
      total += weight * part_at(i)->total;
      sums = {sums.x + weight * added.x, sums.y + weight * added.y, sums.z + weight * added.z,
              sums.w + weight * added.w};
    }
  }
};

template <DType kDType, int kDim>
class DecodingWarp {
  using T = HalfType<kDType>;
  using Math = sm80::HalfMath<kDType>;
  using Words = Vector<uint32_t>;
  /// The lanes of a group take neighbouring vectors of q and of k. For v, the groups do.
  static constexpr int kKeyVectors = kDim / (4 * kVectorElements);
  static constexpr int kValueVectors = kDim / (8 * kVectorElements);

 public:
  __device__ __forceinline__ DecodingWarp(const DecodingParams& params, const Tile& tile)
      : p_(params.problem), tile_(tile), range_(p_, tile, kCellTokens) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int head = row_at(slot) / p_.queries;
      queries_[slot] = row_at(slot) - head * p_.queries;
#pragma unroll
      for (int i = 0; i < kKeyVectors; ++i) {
        q_[slot][i] = load_if(head < params.grid.tile_heads && key_column(i) < p_.dim,
                              p_.q.at<T>(tile.batch, tile.head + head, queries_[slot], key_column(i)));
      }
    }
  }

  __device__ __forceinline__ void add_cells(int worker, int workers) {
    if (range_.is_empty()) return;
    const int shift = p_.kept.pattern.kept.block_shift;
    const EntryRun entries = range_.entries_of(p_, range_.first_line(p_, tile_));
    const int32_t end = entries.count << shift;
    const auto key_at = [&](int32_t along) -> int32_t {
      if (along >= end) return 0;
      return (range_.axis(p_).cell_of[entries.first + (along >> shift)] << shift) + (along & low_bits(shift));
    };
    const int32_t source = source_matrix(p_.kept, tile_.batch, tile_.head);
    const int32_t key_head = tile_.head / p_.group();
    const T* keys = p_.k.row<T>(tile_.batch, key_head, 0);
    const T* values = p_.v.row<T>(tile_.batch, key_head, 0);
    const int32_t stride = workers * kCellTokens;
    int32_t along = worker * kCellTokens;
    for (int32_t key = key_at(along); along < end; along += stride) {
      const int32_t next_key = key_at(along + stride);
      if (key < range_.live_keys) add_cell(key, keys, values, source);
      key = next_key;
    }
  }

  __device__ __forceinline__ void write(RowPart<kDim>* parts, int rows) const {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float total = row_sum(totals_[slot]);
      if (row_at(slot) >= rows) continue;
      RowPart<kDim>& part = parts[row_at(slot)];
      if (lane_member() == 0) {
        part.shift = shifts_[slot];
        part.total = total;
      }
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        const auto* squares = out_ + i / 4 * 4 + i % 2 * 2;
        const int sum = 2 * slot + i / 2 % 2;
        part.sums[i / 4 * 16 + lane_member() * 4 + i % 4] = {squares[0][sum], squares[0][sum + 4],
                                                             squares[1][sum], squares[1][sum + 4]};
      }
    }
  }

 private:
  __device__ static int key_column(int vector) { return (4 * vector + lane_member()) * kVectorElements; }
  __device__ static int value_column(int vector) { return (8 * vector + lane_group()) * kVectorElements; }

  __device__ __forceinline__ static Words load_if(bool condition, const T* from) {
    return bits_as<Words>(condition ? *reinterpret_cast<const uint4*>(from) : uint4{});
  }

  /// Zeros past the length, whatever is there.
  template <auto kColumnOf, int kCount>
  __device__ __forceinline__ void load_token(Words (&vectors)[kCount], const T* tokens, int64_t stride,
                                             int32_t token, int32_t width) const {
    const T* row = tokens + token * stride;
    const int32_t columns = token < range_.live_keys ? width : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = load_if(kColumnOf(i) < columns, row + kColumnOf(i));
  }

  /// ptxas puts off their loads until the keys have arrived.
  __device__ __forceinline__ void prefetch_values(int32_t first, const T* values) const {
    const int32_t key = first + lane_id() / 2;
    const int column = lane_id() % 2 * kUnit;
    if (key < range_.live_keys && column < p_.value_dim)
      prefetch_line(values + key * p_.v.token_stride + column);
  }

  __device__ __forceinline__ void add_cell(int32_t first, const T* keys, const T* values, int32_t source) {
    prefetch_values(first, values);
    const CellMask mask(p_, range_, source, 0, first);
    const uint32_t kept_keys[] = {mask(queries_[0]), mask(queries_[1])};
    Words k[2][kKeyVectors];
    Words v[4][kValueVectors];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_token<key_column>(k[i], keys, p_.k.token_stride, first + row_at(i), p_.dim);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_token<value_column>(v[i], values, p_.v.token_stride, first + col_at(i), p_.value_dim);

    float scores[kSquareSums] = {};
#pragma unroll
    for (int slice = 0; slice < kDim / kSlice; ++slice) {
      const auto word = [&](const auto& vectors, int half) {
        return vectors[slice / 2].at[slice % 2 * 2 + half];
      };
      Math::multiply(scores, {word(q_[0], 0), word(q_[1], 0), word(q_[0], 1), word(q_[1], 1)},
                     {word(k[0], 0), word(k[0], 1), word(k[1], 0), word(k[1], 1)});
    }
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, static_cast<float>(p_.scale));
    drop_scores<false>(scores, [&](int row) { return row == row_at(0) ? kept_keys[0] : kept_keys[1]; });
    typename Math::Left weights;
    weigh(scores, weights.at);
#pragma unroll
    for (int square = 0; square < kDim / kSquare; ++square) {
      typename Math::Right right;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        right.at[i] = same_halves(v[i % 2 * 2][square / 4].at[square % 4],
                                  v[i % 2 * 2 + 1][square / 4].at[square % 4], i / 2);
      }
      Math::multiply(out_[square], weights, right);
    }
  }

  __device__ __forceinline__ void weigh(float (&scores)[kSquareSums], uint32_t* weights) {
    float tops[] = {shifts_[0], shifts_[1]};
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) tops[row_slot(i)] = fmaxf(tops[row_slot(i)], scores[i]);
    float factors[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float top = row_max(tops[slot]);
      factors[slot] = __expf(shifts_[slot] - top);
      shifts_[slot] = top;
      totals_[slot] *= factors[slot];
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i / kSquareSums][i % kSquareSums] *= factors[row_slot(i)];
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      scores[i] = __expf(scores[i] - shifts_[row_slot(i)]);
      totals_[row_slot(i)] += scores[i];
    }
    round_square<T>(scores, weights);
  }

  const AttentionProblem& p_;
  Tile tile_;
  TileRange<false> range_;
  /// Of this lane's two rows.
  int32_t queries_[2];
  Words q_[2][kKeyVectors];
  float shifts_[2] = {kLowest, kLowest};
  float totals_[2] = {};
  /// Column c of square s is column 64 (s / 4) + 8 (c % 8) + 2 (s % 4) + c / 8 of the result.
  float out_[kDim / kSquare][kSquareSums] = {};
};

template <class T>
__device__ void store_columns(const AttentionProblem& p, const Tile& tile, int row, int column,
                              const JoinedColumns& joined) {
  const int32_t head = tile.head + row / p.queries;
  const int32_t query = row % p.queries;
  const bool is_empty = joined.total == 0;
  if (column == 0)
    write_statistics<float>(p, tile.batch, head, query, {is_empty ? 0 : joined.shift, __logf(joined.total)});
  if (column >= p.value_dim) return;
  const auto scaled = [&](float sum) { return is_empty ? 0 : __fdividef(sum, joined.total); };
  *reinterpret_cast<Vector<Vector<T, 2>, 2>*>(p.out.at<T>(tile.batch, head, query, column)) = {
      {round_pair<T>(scaled(joined.sums.x), scaled(joined.sums.y)),
       round_pair<T>(scaled(joined.sums.z), scaled(joined.sums.w))}};
}

template <DType kDType, int kDim>
__global__ void __launch_bounds__(kResidentWarps* kWarpSize)
    decoding_kernel(const __grid_constant__ DecodingParams params) {
  extern __shared__ __align__(kVectorBytes) char decoding_memory[];
  const auto cluster = cooperative_groups::this_cluster();
  const int rows = params.grid.tile_heads * params.problem.queries;
  const int warps = static_cast<int>(blockDim.x / kWarpSize);
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  // The thread block's part of each row, and then each warp's.
  auto* parts = reinterpret_cast<RowPart<kDim>*>(decoding_memory);
  const Tile tile = params.grid.at(blockIdx.x / params.parts);
  wait_for_previous_kernel();

  DecodingWarp<kDType, kDim> worker(params, tile);
  worker.add_cells(static_cast<int>(cluster.block_rank()) * warps + warp, params.parts * warps);
  worker.write(parts + (1 + warp) * rows, rows);
  __syncthreads();

  constexpr int kVectors = kDim / 4;
  for (int item = threadIdx.x; item < rows * kVectors; item += blockDim.x) {
    RowPart<kDim>* row = parts + item / kVectors;
    const JoinedColumns joined(warps, item % kVectors, [&](int other) { return row + (1 + other) * rows; });
    row->sums[item % kVectors] = joined.sums;
    if (item % kVectors != 0) continue;
    row->shift = joined.shift;
    row->total = joined.total;
  }
  cluster.sync();
  for (int item = cluster.thread_rank(); item < rows * kVectors; item += cluster.num_threads()) {
    RowPart<kDim>* row = parts + item / kVectors;
    const JoinedColumns joined(params.parts, item % kVectors,
                               [&](int rank) { return cluster.map_shared_rank(row, rank); });
    store_columns<HalfType<kDType>>(params.problem, tile, item / kVectors, item % kVectors * 4, joined);
  }
  // Shared memory must outlive its readers.
  cluster.sync();
}

/// As many heads as share their keys and their layout, and fit the rows of a cell.
TileGrid decoding_grid(const AttentionProblem& p) {
  const int32_t sharing = std::gcd(p.group(), p.kept.heads_per_matrix);
  int heads = kCellTokens / p.queries;
  while (sharing % heads != 0) --heads;
  return {p, Pass::kForward, kCellTokens, heads};
}

template <DType kDType, int kDim>
void launch_decoding(const Queue& queue, const AttentionProblem& p) {
  const TileGrid grid = decoding_grid(p);
  const int multiprocessors = device_facts(queue.device.index).multiprocessors;
  const int64_t busy = ceil_div(p.keys, kResidentWarps * kCellTokens);
  const auto parts =
      static_cast<int>(clamped<int64_t>(lesser(multiprocessors / grid.tiles, busy), 1, kLargestCluster));
  // Clusters of more than two leave some multiprocessors over, and must then share the others.
  const int64_t sharing = ceil_div(grid.tiles * parts, parts > 2 ? multiprocessors * 3 / 4 : multiprocessors);
  const auto warps = static_cast<int>(greater<int64_t>(kResidentWarps / sharing, kFewestWarps));
  constexpr int kRowBytes = sizeof(RowPart<kDim>);
  allow_shared_memory<decoding_kernel<kDType, kDim>>(queue, (1 + kResidentWarps) * kCellTokens * kRowBytes);
  launch_early_in_clusters<decoding_kernel<kDType, kDim>>(
      queue, static_cast<int>(grid.tiles * parts), parts, warps * kWarpSize,
      (1 + warps) * grid.tile_heads * p.queries * kRowBytes, DecodingParams{p, grid, parts});
}

}  // namespace

bool suits_decoding(const Queue& queue, const AttentionProblem& p) {
  // One cluster reads so many keys while the usual kernel, which cuts tiles more finely, starts and joins.
  constexpr int kFewKeys = 8192;
  if (p.queries > kCellTokens || has_extras(p) || is_halved(p) || p.k.in_panels || p.v.in_panels ||
      (p.dim | p.value_dim) % kVectorElements != 0) {
    return false;
  }
  const TileGrid grid = decoding_grid(p);
  const int multiprocessors = device_facts(queue.device.index).multiprocessors;
  return grid.tile_heads >= heads_per_consumer(p, Pass::kForward) &&
         (p.keys <= kFewKeys || 3 * kLargestCluster * grid.tiles >= multiprocessors);
}

void decode(const Queue& queue, const AttentionProblem& problem) {
  with_instance(problem, [&]<DType kDType, int kDim>() { launch_decoding<kDType, kDim>(queue, problem); });
}

}  // namespace brickwork::cuda::sm90
