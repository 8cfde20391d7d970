// A warp lists the steps of its tile, 32 at a time, and runs them through a cp.async pipeline of its own. A
// step is one piece deep. Only the parts and slices of one tile ever meet, to add up their sums.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/sm80/piece.cuh"
#include "cuda/sm80/warp_math.cuh"
#include "cuda/sm80/warp_product.h"

namespace brickwork::cuda::sm80 {

template <Precision kPrecision, int kNarrowValue, bool kSharesWidelyValue>
struct WarpProductConfig {
  using Math = WarpMath<kPrecision>;
  using T = typename Math::Element;
  static constexpr int kNarrow = kNarrowValue;
  /// Whether there may be several slices or groups of terms. Short tiles would pay 5% for that.
  static constexpr bool kSharesWidely = kSharesWidelyValue;
  static constexpr int kPiece = piece_size(kNarrow, sizeof(T));
  static constexpr int kPieceBytes = kPiece * kPiece * sizeof(T);
  static constexpr int kWidePieces = kWarpWide / kPiece;
  static constexpr int kNarrowPieces = kNarrow / kPiece;
  static constexpr int kStages = warp_stages(kPiece, sizeof(T));
  using Sums = float[kWarpWide / kSquare][kNarrow / kSquare][kSquareSums];
};

struct WarpTile {
  int64_t batch;
  int32_t col;
  /// Lane j holds the first row of wide piece j, or kNoRow.
  int32_t row;
};

/// A stage holds the narrow pieces and then the wide ones, of which `pieces` says which are there.
template <class Config, bool kWideDepthContiguous, bool kNarrowDepthContiguous>
__device__ __forceinline__ void multiply_pieces(typename Config::Sums& sums, char* stage, uint32_t pieces) {
  using Math = typename Config::Math;
  using WidePiece = Piece<typename Config::T, Config::kPiece, kWideDepthContiguous>;
  using NarrowPiece = Piece<typename Config::T, Config::kPiece, kNarrowDepthContiguous>;
  constexpr int kSquares = Config::kPiece / kSquare;
  // Exact float32 has four slices of many instructions each.
#pragma unroll Math::kSlice> 4 ? 2 : 1
  for (int k = 0; k < Config::kPiece; k += Math::kSlice) {
    typename Math::Right right[Config::kNarrow / kSquare];
#pragma unroll
    for (int j = 0; j < Config::kNarrow / kSquare; ++j)
      Math::load(right[j], *reinterpret_cast<NarrowPiece*>(stage + j / kSquares * Config::kPieceBytes),
                 j % kSquares * kSquare, k);
#pragma unroll
    for (int i = 0; i < kWarpWide / kSquare; ++i) {
      if (((pieces >> (i / kSquares)) & 1U) == 0) continue;
      typename Math::Left left;
      char* piece = stage + (Config::kNarrowPieces + i / kSquares) * Config::kPieceBytes;
      Math::load(left, *reinterpret_cast<WidePiece*>(piece), i % kSquares * kSquare, k);
#pragma unroll
      for (int j = 0; j < Config::kNarrow / kSquare; ++j) Math::multiply(sums[i][j], left, right[j]);
    }
  }
}

template <class Config>
__device__ __forceinline__ void add_term(typename Config::Sums& sums, const WarpProductParams& p,
                                         const WarpTile& tile, int64_t term, int own_cut, char* stages) {
  constexpr int kPiece = Config::kPiece;
  constexpr int kAhead = Config::kStages - 1;
  PieceLoader<typename Config::T, kPiece, Config::kWidePieces> wide(p.wide, term, tile.row);
  PieceLoader<typename Config::T, kPiece, Config::kNarrowPieces> narrow(p.narrow, term,
                                                                        tile.col + lane_id() * kPiece);
  const int stage_bytes = (Config::kNarrowPieces + p.wide_pieces) * Config::kPieceBytes;
  const auto inner = static_cast<int32_t>(p.wide.cols);

  // Steps are numbered through the blocks of a sparse narrow side, or else through the inner axis.
  const int step_shift = max(p.block_shift - lowest_bit(kPiece), 0);
  int32_t first_entry = 0;
  uint32_t all_steps = (inner + kPiece - 1) / kPiece;
  if (p.narrow.sparse) {
    const int32_t* offsets =
        p.narrow.index.rows.offsets + narrow.matrix().first_row_line + (tile.col >> p.block_shift);
    first_entry = offsets[0];
    all_steps = uniform(offsets[1] - first_entry) << step_shift;
  }
  const Share share(all_steps, own_cut, Config::kSharesWidely ? p.cuts : p.parts);

  const bool has_cut_piece = wide.has_cut_piece() || narrow.has_cut_piece();

  // This lane's step among those listed last, and a bit for each lane whose step is yet to load.
  int32_t own_k = 0;
  uint32_t own_pieces = 0;
  uint32_t waiting = 0;
  uint32_t cut = 0;
  uint32_t listed = 0;
  const auto list_steps = [&] {
    const uint32_t step = share.first + listed + lane_id();
    const int32_t entry = first_entry + static_cast<int32_t>(step >> step_shift);
    own_k = static_cast<int32_t>(step * kPiece);
    if (listed + lane_id() >= share.count) {
      own_k = inner;
    } else if (p.narrow.sparse) {
      own_k = (p.narrow.index.rows.cell_of[entry] << p.block_shift) + (own_k & ((1 << p.block_shift) - 1));
    }
    narrow.find(own_k, entry);
    own_pieces = wide.find(own_k);
    listed += kWarpSize;
    waiting = __ballot_sync(kAllLanes, own_pieces != 0);
    cut = __ballot_sync(kAllLanes, has_cut_piece || inner - own_k < kPiece);
  };

  // A byte for each step under way, with its wide pieces; the oldest is the lowest.
  uint32_t under_way = 0;
  for (int free_stage = 0;;) {
    while (waiting == 0 && listed < share.count) list_steps();
    if (waiting != 0) {
      const int step = lowest_bit(waiting);
      waiting &= waiting - 1;
      const uint32_t pieces = __reduce_or_sync(kAllLanes, lane_id() == step ? own_pieces : 0);
      const uint32_t narrow_stage = cute::cast_smem_ptr_to_uint(stages) + free_stage * stage_bytes;
      const uint32_t wide_stage = narrow_stage + Config::kNarrowPieces * Config::kPieceBytes;
      if (((cut >> step) & 1U) == 0) {
        narrow.load(narrow_stage, step, kAllLanes);
        wide.load(wide_stage, step, pieces);
      } else {
        const int32_t k = __shfl_sync(kAllLanes, own_k, step);
        narrow.load_cut(narrow_stage, step, kAllLanes, k);
        wide.load_cut(wide_stage, step, pieces, k);
      }
      under_way |= pieces << (8 * kAhead);
    }
    if (under_way == 0) break;
    end_copy_group();
    wait_for_copy_groups<kAhead>();
    free_stage = free_stage == kAhead ? 0 : free_stage + 1;
    if (const uint32_t pieces = under_way & 0xffU; pieces != 0) {
      char* stage = stages + free_stage * stage_bytes;
      __syncwarp();
      if (p.wide.col_stride == 1) {
        p.narrow.col_stride == 1 ? multiply_pieces<Config, true, true>(sums, stage, pieces)
                                 : multiply_pieces<Config, true, false>(sums, stage, pieces);
      } else {
        p.narrow.col_stride == 1 ? multiply_pieces<Config, false, true>(sums, stage, pieces)
                                 : multiply_pieces<Config, false, false>(sums, stage, pieces);
      }
      __syncwarp();
    }
    under_way >>= 8;
  }
}

/// Adds the bias to the vector that starts at (row, col), and clears its padding. False if it is all outside
/// a dense output.
template <class T, bool kByRows>
__device__ __forceinline__ bool finish_vector(float (&totals)[Vector<T>::kSize], const WarpProductParams& p,
                                              int32_t row, int32_t col) {
  const int32_t rows_left = static_cast<int32_t>(p.out.rows) - row;
  const int32_t cols_left = static_cast<int32_t>(p.out.cols) - col;
  const int32_t inside = min(rows_left, cols_left) <= 0 ? 0 : kByRows ? cols_left : rows_left;
  if (inside >= Vector<T>::kSize && p.bias.data == nullptr) return true;
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    if (i >= inside) {
      totals[i] = 0;
    } else if (p.bias.data != nullptr) {
      const int32_t index = (p.bias.per_row ? row : col) + (p.bias.per_row == kByRows ? 0 : i);
      totals[i] += static_cast<float>(static_cast<const T*>(p.bias.data)[index]);
    }
  }
  return inside > 0 || p.out.sparse;
}

/// The sums pass through shared memory, where they are turned like the output and the parts meet. Lane j has
/// the `corner` of wide piece j in the output.
template <class Config, bool kByRows>
__device__ __forceinline__ void store_tile(const typename Config::Sums& sums, const WarpProductParams& p,
                                           const WarpTile& tile, typename Config::T* corner, int part,
                                           char* own_memory) {
  using T = typename Config::T;
  constexpr int kPiece = Config::kPiece;
  constexpr int kWidth = Vector<T>::kSize;
  using Totals = Vector<float, kWidth>;
  constexpr int kRun = kByRows ? Config::kNarrow : kPiece;
  constexpr int kPitch = kRun + kSumsPadding;
  constexpr int kPieceFloats = kPiece * Config::kNarrow / kRun * kPitch;
  const auto meet = [&] { p.parts > 1 ? __syncthreads() : __syncwarp(); };
  auto* own = reinterpret_cast<float*>(own_memory);
#pragma unroll
  for (int i = 0; i < kWarpWide / kSquare; ++i) {
    if (i * kSquare >= p.wide_pieces * kPiece) break;
#pragma unroll
    for (int sum = 0; sum < Config::kNarrow / kSquare * kSquareSums; ++sum) {
      const int row = i * kSquare % kPiece + row_of_sum(sum);
      const int col = sum / kSquareSums * kSquare + col_of_sum(sum);
      own[i * kSquare / kPiece * kPieceFloats + (kByRows ? row * kPitch + col : col * kPitch + row)] =
          sums[i][sum / kSquareSums][sum % kSquareSums];
    }
  }
  meet();

  constexpr uint32_t kPieceVectors = kPiece * Config::kNarrow / kWidth;
  const int warp_floats = p.warp_bytes / static_cast<int>(sizeof(float));
  for (uint32_t vector = part * kWarpSize + lane_id(); vector < p.wide_pieces * kPieceVectors;
       vector += p.parts * kWarpSize) {
    const uint32_t piece = vector / kPieceVectors;
    const uint32_t outer = vector % kPieceVectors * kWidth / kRun;
    const uint32_t inner = vector * kWidth % kRun;
    const int32_t first_row = __shfl_sync(kAllLanes, tile.row, piece);
    auto* to = reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(corner), piece));
    if (first_row == kNoRow) continue;
    const float* from = own - part * warp_floats + piece * kPieceFloats + outer * kPitch + inner;
    auto totals = *reinterpret_cast<const Totals*>(from);
    const auto add = [&](const Totals& added) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) totals.at[i] += added.at[i];
    };
#pragma unroll 1
    for (int other = 1; other < p.parts; ++other)
      add(*reinterpret_cast<const Totals*>(from + other * warp_floats));
    if (Config::kSharesWidely && p.slices > 1) {
      constexpr uint32_t kTileVectors = Config::kWidePieces * kPieceVectors;
      Totals* slots = static_cast<Totals*>(p.slice_sums) + blockIdx.x * p.slices * kTileVectors + vector;
      if (!p.joins()) {
        slots[blockIdx.y * kTileVectors] = totals;
        continue;
      }
#pragma unroll 8
      for (int slice = 0; slice < p.slices; ++slice) add(Totals{slots[slice * kTileVectors]});
    }
    if (finish_vector<T, kByRows>(totals.at, p, first_row + (kByRows ? outer : inner),
                                  tile.col + (kByRows ? inner : outer))) {
      __stwb(reinterpret_cast<uint4*>(to + outer * (kByRows ? p.out.row_stride : p.out.col_stride) + inner),
             round_vector<T>(totals.at));
    }
  }
  meet();
}

/// The tile of a dense output.
template <class Config>
__device__ WarpTile contiguous_tile(const WarpProductParams& p, uint32_t number) {
  const TileOrder::Place place = p.order(number);
  const int64_t row = (int64_t{place.row} * p.wide_pieces + lane_id()) * Config::kPiece;
  return {place.batch, static_cast<int32_t>(place.col * Config::kNarrow),
          lane_id() < p.wide_pieces && row < p.out.rows ? static_cast<int32_t>(row) : kNoRow};
}

/// A sparse output's blocks are cut into pieces and taken column by column. Each lane gets the tile of its
/// own piece; those of a warp differ where a column ends.
template <class Config>
__device__ WarpTile gathered_tile(const WarpProductParams& p, uint32_t number) {
  const LayoutIndex& index = p.out.index;
  const int narrow_shift = p.block_shift - lowest_bit(Config::kNarrow);
  const int piece_shift = p.block_shift - lowest_bit(Config::kPiece);
  const uint32_t repeat = (number >> narrow_shift) / p.groups;
  const int64_t piece = int64_t{(number >> narrow_shift) - repeat * p.groups} * p.wide_pieces + lane_id();
  const int64_t entry = piece >> piece_shift;
  if (lane_id() >= p.wide_pieces || entry >= index.source_nnz) return {0, 0, kNoRow};
  const int32_t source = index.cols.line_of[entry] / index.cols.lines;
  const int32_t line = index.cols.line_of[entry] - source * index.cols.lines;
  return {index.batch_of(source, repeat),
          (line << p.block_shift) + static_cast<int32_t>(number & low_bits(narrow_shift)) * Config::kNarrow,
          (index.cols.cell_of[entry] << p.block_shift) +
              static_cast<int32_t>(piece & low_bits(piece_shift)) * Config::kPiece};
}

template <class Config>
__global__ void __launch_bounds__(kMaxWarpParts* kWarpSize,
                                  Config::kNarrow == kSquare || sizeof(typename Config::T) == 2 ? 2 : 1)
    warp_product_kernel(const __grid_constant__ WarpProductParams p) {
  extern __shared__ __align__(128) char tile_memory[];
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const int part = p.parts > 1 ? warp : 0;
  const uint32_t number = p.parts > 1 ? blockIdx.x : blockIdx.x * p.warps + warp;
  if (number >= p.tiles) return;
  char* own_memory = tile_memory + warp * p.warp_bytes;

  WarpTile own = p.out.sparse ? gathered_tile<Config>(p, number) : contiguous_tile<Config>(p, number);
  while (const uint32_t left = __ballot_sync(kAllLanes, own.row != kNoRow)) {
    WarpTile tile{__shfl_sync(kAllLanes, own.batch, lowest_bit(left)),
                  __shfl_sync(kAllLanes, own.col, lowest_bit(left)), kNoRow};
    if (own.batch == tile.batch && own.col == tile.col) {
      tile.row = own.row;
      own.row = kNoRow;
    }
    auto* corner = tile.row == kNoRow
                       ? nullptr
                       : p.out.locate<typename Config::T>(p.out.matrix(tile.batch), tile.row, tile.col);
    typename Config::Sums sums = {};
    // The slices of a tile lie along the grid's second axis.
    const int worker = Config::kSharesWidely ? blockIdx.y * p.parts + part : part;
    const int groups = Config::kSharesWidely ? p.term_groups : 1;
    const int group = Config::kSharesWidely ? worker / p.cuts : 0;
    for (int64_t term = group; term < p.terms && group < groups; term += groups)
      add_term<Config>(sums, p, tile, tile.batch * p.terms + term, worker - group * p.cuts, own_memory);
    p.out.col_stride == 1 ? store_tile<Config, true>(sums, p, tile, corner, part, own_memory)
                          : store_tile<Config, false>(sums, p, tile, corner, part, own_memory);
  }
}

template <Precision kPrecision>
void launch_warp_product(const Queue& queue, const WarpProductParams& params) {
  const auto launch_for = [&]<class Config>() {
    allow_shared_memory<warp_product_kernel<Config>>(queue,
                                                     device_facts(queue.device.index).shared_bytes_per_block);
    launch_rows<warp_product_kernel<Config>>(
        queue, params.joins() ? 1 : params.slices, ceil_div(params.tiles * params.parts, params.warps),
        params.warps * kWarpSize, params.warps * params.warp_bytes, params);
  };
  const auto run = [&]<int kNarrow>() {
    params.slices > 1 || params.term_groups > 1
        ? launch_for.template operator()<WarpProductConfig<kPrecision, kNarrow, true>>()
        : launch_for.template operator()<WarpProductConfig<kPrecision, kNarrow, false>>();
  };
  params.tile_narrow == kSquare ? run.template operator()<kSquare>() : run.template operator()<2 * kSquare>();
}

}  // namespace brickwork::cuda::sm80
