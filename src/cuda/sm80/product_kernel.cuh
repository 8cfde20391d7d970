// One kernel for all eight mixes of sparse and dense. A thread block owns a 128 x 128 output tile, seen as
// cells of kCell x kCell, and each of its 8 warps owns 32 x 64 of that. At each step along the inner axis it
// loads the bands of both sides that have a block there, through a cp.async pipeline, and multiplies the
// pairs whose cell the output stores. A dense operand is one whose cells are all present.
#pragma once

#include "cuda/sm80/inner_walk.cuh"
#include "cuda/sm80/warp_math.cuh"

namespace brickwork::cuda::sm80 {

constexpr int kThreads = 256;
constexpr int kWarpRows = 32;
constexpr int kWarpCols = 64;

template <Precision kPrecision, int kCellValue, bool kLeftDepthContiguous, bool kRightDepthContiguous>
struct ProductConfig {
  using Math = WarpMath<kPrecision>;
  using T = typename Math::Element;
  using Sums = Accumulator<T>[kWarpRows / kSquare][kWarpCols / kSquare][kSquareSums];
  static constexpr int kCell = kCellValue;
  static constexpr int kBands = kTile / kCell;
  /// Doubles fill the registers, and the 99 KB of shared memory of the smaller GPUs, twice as fast.
  static constexpr int kStages = sizeof(T) == 8 ? 2 : 4;
  static constexpr int kBlocksPerMultiprocessor = sizeof(T) == 8 ? 1 : 2;

  struct Stage {
    SharedTile<T, kCell, kLeftDepthContiguous> left;
    SharedTile<T, kCell, kRightDepthContiguous> right;
  };
  static constexpr int kSharedBytes = kStages * sizeof(Stage);
  static_assert(kSharedBytes <= 99 * 1024);
};

struct TileCorner {
  uint32_t batch;
  int64_t row;
  int64_t col;
};

__device__ __forceinline__ int warp_row() {
  return static_cast<int>(threadIdx.x / kWarpSize % 4) * kWarpRows;
}
__device__ __forceinline__ int warp_col() {
  return static_cast<int>(threadIdx.x / kWarpSize / 4) * kWarpCols;
}

/// Bit `8 * i + j` says that the output holds cell (i, j) of the tile.
template <int kCell>
__device__ uint64_t output_cells(const Operand& out, const TileCorner& tile) {
  const Matrix matrix = out.matrix(tile.batch);
  uint64_t cells = 0;
  for (int first = 0; first < kTile / kCell * kSideLanes; first += kWarpSize) {
    const int across = lane_id() % kSideLanes * kCell;
    const int64_t row = tile.row + (first + lane_id()) / kSideLanes * kCell;
    const int64_t col = tile.col + across;
    const bool held = across < kTile && (row >> out.block_shift) <= ((out.rows - 1) >> out.block_shift) &&
                      (col >> out.block_shift) <= ((out.cols - 1) >> out.block_shift) &&
                      out.locate<char>(matrix, row, col) != nullptr;
    cells |= uint64_t{__ballot_sync(kAllLanes, held)} << first;
  }
  return cells;
}

/// Starts loading the present bands of one side. Whatever lies outside the matrix arrives as zeros.
template <class Config, int kSide, class Tile>
__device__ __forceinline__ void load_side(Tile& tile, const ProductParams& p,
                                          const InnerWalk<Config::kCell>& walk, int rows_inside,
                                          int depth_inside) {
  using T = typename Config::T;
  constexpr int kWidth = Vector<T>::kSize;
  constexpr int kAcross = Tile::kInner / kWidth;
  const Operand& side = p.sides[kSide];
#pragma unroll
  for (int first = 0; first < Tile::kOuter * kAcross; first += kThreads) {
    const int outer = static_cast<int>((first + threadIdx.x) / kAcross);
    const int inner = static_cast<int>(threadIdx.x % kAcross * kWidth);
    const int row = Tile::kDepthContiguous ? outer : inner;
    const int k = Tile::kDepthContiguous ? inner : outer;
    const int band_lane = kSide * kSideLanes + row / Config::kCell;
    const int64_t band_offset = __shfl_sync(kAllLanes, walk.offset, band_lane);
    if (((walk.present >> band_lane) & 1U) == 0) continue;
    const int row_in_band = row % Config::kCell;
    const int64_t offset =
        Tile::kDepthContiguous ? row_in_band * side.row_stride + k : row_in_band + k * side.col_stride;
    const int left_in_line = Tile::kDepthContiguous ? depth_inside - k : rows_inside - row;
    const int count = row < rows_inside && k < depth_inside ? min(left_in_line, kWidth) : 0;
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(&tile.at(row, k))),
        "l"(static_cast<const T*>(side.data) + band_offset + offset), "r"(count * int{sizeof(T)})
        : "memory");
  }
}

/// Bit `8 * i + j` of `pairs` asks for the warp's cell (i, j).
template <class Config>
__device__ __forceinline__ void multiply_cells(typename Config::Sums& sums, typename Config::Stage& stage,
                                               uint32_t pairs) {
  using Math = typename Config::Math;
  constexpr int kSquares = Config::kCell / kSquare;
#pragma unroll
  for (int k = 0; k < Config::kCell; k += Math::kSlice) {
    typename Math::Left left[kWarpRows / kSquare];
#pragma unroll
    for (int i = 0; i < kWarpRows / kSquare; ++i)
      Math::load(left[i], stage.left, warp_row() + i * kSquare, k);
#pragma unroll
    for (int j = 0; j < kWarpCols / kSquare; ++j) {
      if ((pairs & (0x0101U << (j / kSquares))) == 0) continue;
      typename Math::Right right;
      Math::load(right, stage.right, warp_col() + j * kSquare, k);
#pragma unroll
      for (int i = 0; i < kWarpRows / kSquare; ++i) {
        if ((pairs & (1U << (i / kSquares * kSideLanes + j / kSquares))) != 0)
          Math::multiply(sums[i][j], left[i], right);
      }
    }
  }
}

template <class Config>
__device__ __forceinline__ void store_sums(const typename Config::Sums& sums, const Operand& out,
                                           const TileCorner& tile, uint32_t warp_cells) {
  using T = typename Config::T;
  constexpr int kSquares = Config::kCell / kSquare;
  const Matrix matrix = out.matrix(tile.batch);
#pragma unroll
  for (int square = 0; square < kWarpRows * kWarpCols / (kSquare * kSquare); ++square) {
    const int i = square / (kWarpCols / kSquare);
    const int j = square % (kWarpCols / kSquare);
    if ((warp_cells & (1U << (i / kSquares * kSideLanes + j / kSquares))) == 0) continue;
    const int64_t top = tile.row + warp_row() + i * kSquare;
    const int64_t left = tile.col + warp_col() + j * kSquare;
    const auto height = static_cast<int>(clamped<int64_t>(out.rows - top, 0, kSquare));
    const auto width = static_cast<int>(clamped<int64_t>(out.cols - left, 0, kSquare));
    T* corner = out.locate<T>(matrix, top, left);
#pragma unroll
    for (int sum = 0; sum < kSquareSums; sum += 2) {
      const bool first_inside = row_of_sum(sum) < height && col_of_sum(sum) < width;
      const bool second_inside = first_inside && col_of_sum(sum + 1) < width;
      const auto pair =
          round_pair<T>(first_inside ? sums[i][j][sum] : 0, second_inside ? sums[i][j][sum + 1] : 0);
      T* to = corner + row_of_sum(sum) * out.row_stride + col_of_sum(sum);
      if (second_inside || out.sparse) {
        *reinterpret_cast<Vector<T, 2>*>(to) = pair;
      } else if (first_inside) {
        *to = pair.at[0];
      }
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerMultiprocessor)
    product_kernel(const __grid_constant__ ProductParams p) {
  constexpr int kCell = Config::kCell;
  constexpr int kAhead = Config::kStages - 1;
  constexpr uint32_t kWarpBands = low_bits(kWarpCols / kCell);
  constexpr uint32_t kWholeWarp = kWarpBands * (kCell < kWarpRows ? 0x0101U : 1U);
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<typename Config::Stage*>(shared);

  const TileOrder::Place place = p.order(blockIdx.x);
  const TileCorner tile{place.batch, int64_t{place.row} * kTile, int64_t{place.col} * kTile};
  const uint64_t cells = output_cells<kCell>(p.out, tile);
  if (cells == 0) return;
  const int first_left = warp_row() / kCell;
  const int first_right = warp_col() / kCell;
  const uint32_t warp_cells =
      static_cast<uint32_t>(cells >> (first_left * kSideLanes + first_right)) & kWholeWarp;
  const auto rows_inside = static_cast<int>(clamped<int64_t>(p.out.rows - tile.row, 0, kTile));
  const auto cols_inside = static_cast<int>(clamped<int64_t>(p.out.cols - tile.col, 0, kTile));

  const int band = lane_id() % kSideLanes;
  const bool is_left = lane_id() < kSideLanes;
  const uint64_t band_cells =
      is_left ? uint64_t{0xff} << (band * kSideLanes) : uint64_t{0x0101010101010101} << band;
  const bool wanted = lane_id() < 2 * kSideLanes && band * kCell < (is_left ? rows_inside : cols_inside) &&
                      (cells & band_cells) != 0;
  InnerWalk<kCell> walk(p, tile.batch, (is_left ? tile.row : tile.col) + band * kCell, wanted);

  // The `present` bits of the steps in flight, 16 each, the oldest lowest.
  uint64_t in_flight = 0;
  typename Config::Sums sums = {};
  for (int step = -kAhead;; step = step == Config::kStages - 1 ? 0 : step + 1) {
    walk.advance();
    // Past this barrier the oldest step has landed, and the stage before it is free.
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    __syncthreads();
    if (walk.present != 0) {
      auto& stage = stages[(step + kAhead) % Config::kStages];
      const auto depth_inside = static_cast<int>(lesser<int64_t>(p.sides[0].cols - walk.k, kCell));
      load_side<Config, 0>(stage.left, p, walk, rows_inside, depth_inside);
      load_side<Config, 1>(stage.right, p, walk, cols_inside, depth_inside);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    in_flight |= uint64_t{walk.present} << (2 * kSideLanes * kAhead);
    if (in_flight == 0) break;

    const auto present = static_cast<uint32_t>(in_flight & 0xffff);
    in_flight >>= 2 * kSideLanes;
    const uint32_t lefts = present >> first_left;
    const uint32_t rights = (present >> (kSideLanes + first_right)) & kWarpBands;
    const uint32_t pairs = rights * ((lefts & 1U) | (lefts & 2U) << (kSideLanes - 1)) & warp_cells;
    // The constant lets the compiler schedule the common case without branches.
    if (pairs == kWholeWarp) {
      multiply_cells<Config>(sums, stages[step], kWholeWarp);
    } else if (pairs != 0) {
      multiply_cells<Config>(sums, stages[step], pairs);
    }
  }
  store_sums<Config>(sums, p.out, tile, warp_cells);
}

template <Precision kPrecision, int kCell>
void launch_with_cell(const Queue& queue, const ProductParams& params) {
  const auto run = [&]<bool kLeft, bool kRight>() {
    using Config = ProductConfig<kPrecision, kCell, kLeft, kRight>;
    allow_shared_memory<product_kernel<Config>>(queue, Config::kSharedBytes);
    launch<product_kernel<Config>>(queue, params.tiles, kThreads, Config::kSharedBytes, params);
  };
  const bool left = params.sides[0].col_stride == 1;
  const bool right = params.sides[1].col_stride == 1;
  if (left && right) run.template operator()<true, true>();
  if (left && !right) run.template operator()<true, false>();
  if (!left && right) run.template operator()<false, true>();
  if (!left && !right) run.template operator()<false, false>();
}

template <Precision kPrecision>
void launch_product(const Queue& queue, const ProductParams& params) {
  if constexpr (sizeof(typename WarpMath<kPrecision>::Element) == 2) {
    if (params.block_shift > lowest_bit(kSquare))
      return launch_with_cell<kPrecision, 2 * kSquare>(queue, params);
  }
  launch_with_cell<kPrecision, kSquare>(queue, params);
}

}  // namespace brickwork::cuda::sm80
