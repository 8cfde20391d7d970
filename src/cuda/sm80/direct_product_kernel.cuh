// A product does not care in which order the inner axis is summed, as long as both factors agree. So a lane
// takes a run of kRunDepth neighbours of each of its rows, and two instructions share them. The runs of a
// sparse factor are numbered through the stored blocks of a block row, whatever their size.
#pragma once

#include "cuda/sm80/direct_product.h"
#include "cuda/sm80/warp_math.cuh"

namespace brickwork::cuda::sm80 {

/// One run of each of a lane's rows, among the kRows of a tile.
template <class T, int kRows, bool kByRowsValue>
class Runs {
 public:
  static constexpr bool kByRows = kByRowsValue;
  static constexpr int kCount = kRows / 8;

  /// Across the inner axis, a lane loads neighbouring rows together.
  __device__ static int row(int group, int index) {
    return kByRows ? group + 8 * index : kCount * group + index;
  }

  __device__ static int64_t offset(int32_t row, int32_t k, int64_t pitch) {
    return kByRows ? row * pitch + k : k * pitch + row;
  }

  /// `first` is the start of the first run. Only `rows` from there on are read, and the others are zeros.
  __device__ __forceinline__ void load(const T* first, int64_t pitch, int32_t rows) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool is_inside = (kByRows ? row(0, i) : 0) < rows;
      loaded_[i] = is_inside ? __ldg(reinterpret_cast<const Load*>(first + (kByRows ? row(0, i) : i) * pitch))
                             : Load{};
    }
  }

  /// Elements 2 `pair` and 2 `pair` + 1 of a run.
  __device__ __forceinline__ uint32_t at(int index, int pair) const {
    if constexpr (kByRows) {
      return word(index, pair);
    } else {
      return same_halves(word(2 * pair, index / 2), word(2 * pair + 1, index / 2), index % 2);
    }
  }

 private:
  using Load = std::conditional_t<kByRows, uint4, std::conditional_t<kCount == 2, uint32_t, uint2>>;
  static constexpr int kLoads = kByRows ? kCount : kRunDepth;

  __device__ __forceinline__ uint32_t word(int load, int index) const {
    return bits_as<Vector<uint32_t, sizeof(Load) / sizeof(uint32_t)>>(loaded_[load]).at[index];
  }

  Load loaded_[kLoads];
};

template <DType kDType, int kRowsValue, int kColsValue, bool kLeftByRows, bool kRightByRows>
struct DirectConfig {
  using Math = HalfMath<kDType>;
  using T = HalfType<kDType>;
  static constexpr int kRows = kRowsValue;
  static constexpr int kCols = kColsValue;
  using Left = Runs<T, kRows, kLeftByRows>;
  using Right = Runs<T, kCols, kRightByRows>;
  /// The steps whose loads are under way together.
  static constexpr int kSteps = kRows == kCols ? 2 : 3;
  using Sums = float[kRows / kSquare][kCols / kSquare][kSquareSums];
  /// What a warp's sums take in shared memory, in either orientation.
  static constexpr int kPadding = 4;
  static constexpr int kPartFloats = kRows * kCols + kPadding * greater(kRows, kCols);
};

struct DirectTile {
  int32_t batch;
  int32_t row;
  int32_t col;
  /// Of the matrix, or of the block, that holds it.
  int64_t out_offset;
};

template <class Config>
__device__ __forceinline__ DirectTile find_direct_tile(const DirectProductParams& p) {
  const uint32_t line = blockIdx.x / p.tiles_across;
  const uint32_t whole = line / p.tiles_down;
  DirectTile tile{
      static_cast<int32_t>(whole), static_cast<int32_t>(line - whole * p.tiles_down) * Config::kRows,
      static_cast<int32_t>(blockIdx.x - line * p.tiles_across) * Config::kCols, whole * p.out.batch_stride};
  if (p.line_of == nullptr) return tile;
  const int32_t block_row = __ldg(p.line_of + whole);
  tile.col += __ldg(p.cell_of + whole) << p.block_shift;
  tile.batch = block_row / p.lines;
  tile.row += (block_row - tile.batch * p.lines) << p.block_shift;
  return tile;
}

template <class Config>
__device__ __forceinline__ void multiply_runs(typename Config::Sums& sums, const typename Config::Left& left,
                                              const typename Config::Right& right, bool is_inside) {
#pragma unroll
  for (int first = 0; first < kRunDepth / 2; first += 2) {
#pragma unroll
    for (int i = 0; i < Config::kRows / kSquare; ++i) {
#pragma unroll
      for (int j = 0; j < Config::kCols / kSquare; ++j) {
        typename Config::Math::Left a;
        typename Config::Math::Right b;
#pragma unroll
        for (int q = 0; q < 4; ++q) {
          // The padding of a block may hold NaN.
          a.at[q] = is_inside ? left.at(2 * i + a.row_half(q), first + a.depth_half(q)) : 0;
          b.at[q] = right.at(2 * j + b.row_half(q), first + b.depth_half(q));
        }
        Config::Math::multiply(sums[i][j], a, b);
      }
    }
  }
}

/// This warp's share of the steps.
template <class Config>
__device__ __forceinline__ void add_runs(typename Config::Sums& sums, const DirectProductParams& p,
                                         const DirectTile& tile) {
  using T = typename Config::T;
  using Left = typename Config::Left;
  using Right = typename Config::Right;
  constexpr int kSteps = Config::kSteps;
  const bool is_sparse = p.offsets != nullptr;
  // A dense factor is one block.
  const int shift = is_sparse ? p.block_shift : kWordBits - 2;
  const int32_t in_block = (1 << shift) - 1;
  int32_t first_entry = 0;
  int32_t depth = p.inner;
  if (is_sparse) {
    const int32_t* offsets = p.offsets + tile.batch * p.lines_per_batch + (tile.row >> shift);
    first_entry = __ldg(offsets);
    depth = (__ldg(offsets + 1) - first_entry) << shift;
  }
  const int32_t left_row = tile.row + Left::row(lane_group(), 0);
  const int32_t right_row = tile.col + Right::row(lane_group(), 0);
  const T* left = static_cast<const T*>(p.left.data) + tile.batch * p.left.batch_stride +
                  Left::offset(left_row & in_block, 0, p.left.pitch);
  const T* right = static_cast<const T*>(p.right.data) + tile.batch * p.right.batch_stride +
                   Right::offset(right_row, 0, p.right.pitch);

  const int32_t stride = p.warps * kDirectStep;
  for (int32_t start = threadIdx.x / kWarpSize * kDirectStep; start < depth; start += kSteps * stride) {
    const auto along = [&](int step) { return start + step * stride + lane_member() * kRunDepth; };
    int32_t cells[kSteps] = {};
    int32_t positions[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int32_t entry = first_entry + (along(step) >> shift);
      const bool is_stored = is_sparse && along(step) < depth;
      if (is_stored) cells[step] = __ldg(p.cell_of + entry);
      positions[step] = !Left::kByRows && is_stored ? __ldg(p.cross_entry + entry) : entry;
    }
    Left lefts[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      lefts[step].load(left + (int64_t{positions[step]} << 2 * shift) +
                           Left::offset(0, along(step) & in_block, p.left.pitch),
                       p.left.pitch, along(step) < depth ? p.left.rows - left_row : 0);
    }
    Right rights[kSteps];
    bool is_inside[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int32_t k = (cells[step] << shift) + (along(step) & in_block);
      is_inside[step] = along(step) < depth && k < p.inner;
      rights[step].load(right + Right::offset(0, k, p.right.pitch), p.right.pitch,
                        is_inside[step] ? p.right.rows - right_row : 0);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply_runs<Config>(sums, lefts[step], rights[step], is_inside[step]);
  }
}

/// The warps' sums meet in shared memory, where they are turned like the output.
template <class Config>
__device__ __forceinline__ void store_direct_tile(const typename Config::Sums& sums,
                                                  const DirectProductParams& p, const DirectTile& tile) {
  using T = typename Config::T;
  extern __shared__ __align__(16) float direct_parts[];
  const bool by_rows = p.out.by_rows;
  const int run = by_rows ? Config::kCols : Config::kRows;
  const int pitch = run + Config::kPadding;
  float* own = direct_parts + threadIdx.x / kWarpSize * Config::kPartFloats;
#pragma unroll
  for (int i = 0; i < Config::kRows / kSquare; ++i) {
#pragma unroll
    for (int sum = 0; sum < Config::kCols / kSquare * kSquareSums; ++sum) {
      const int row = Config::Left::row(lane_group(), 2 * i + row_slot(sum));
      const int col = Config::Right::row(col_at(sum % 2), sum / 4);
      own[by_rows ? row * pitch + col : col * pitch + row] = sums[i][sum / kSquareSums][sum % kSquareSums];
    }
  }
  __syncthreads();

  const bool is_sparse = p.line_of != nullptr;
  const int32_t in_block = is_sparse ? (1 << p.block_shift) - 1 : ~0;
  for (int first = 2 * threadIdx.x; first < Config::kRows * Config::kCols; first += 2 * blockDim.x) {
    const int outer = first >> lowest_bit(run);
    const int inner = first & (run - 1);
    float totals[2] = {};
#pragma unroll 4
    for (int warp = 0; warp < p.warps; ++warp) {
      const auto part =
          reinterpret_cast<const float2&>(direct_parts[warp * Config::kPartFloats + outer * pitch + inner]);
      totals[0] += part.x;
      totals[1] += part.y;
    }
    const int32_t row = tile.row + (by_rows ? outer : inner);
    const int32_t col = tile.col + (by_rows ? inner : outer);
    if (!is_sparse && (row >= p.left.rows || col >= p.right.rows)) continue;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int32_t own_row = row + (by_rows ? 0 : i);
      const int32_t own_col = col + (by_rows ? i : 0);
      if (own_row >= p.left.rows || own_col >= p.right.rows) {
        totals[i] = 0;
      } else if (p.bias.data != nullptr) {
        totals[i] +=
            static_cast<float>(static_cast<const T*>(p.bias.data)[p.bias.per_row ? own_row : own_col]);
      }
    }
    T* to = static_cast<T*>(p.out.data) + tile.out_offset + ((by_rows ? row : col) & in_block) * p.out.pitch +
            ((by_rows ? col : row) & in_block);
    *reinterpret_cast<Vector<T, 2>*>(to) = round_pair<T>(totals[0], totals[1]);
  }
}

template <class Config>
__global__ void __launch_bounds__(kMaxDirectWarps* kWarpSize,
                                  resident_direct_warps(Config::kRows, Config::kCols) / kMaxDirectWarps)
    direct_product_kernel(const __grid_constant__ DirectProductParams p) {
  const DirectTile tile = find_direct_tile<Config>(p);
  typename Config::Sums sums = {};
  add_runs<Config>(sums, p, tile);
  store_direct_tile<Config>(sums, p, tile);
}

template <DType kDType>
void launch_direct_product(const Queue& queue, const DirectProductParams& params) {
  const auto either = [](bool condition, const auto& body) {
    condition ? body(std::true_type{}) : body(std::false_type{});
  };
  const auto run = [&]<int kRows, int kCols>() {
    if (params.tile_rows != kRows || params.tile_cols != kCols) return;
    either(params.left.by_rows, [&](auto left_by_rows) {
      either(params.right.by_rows, [&](auto right_by_rows) {
        using Config =
            DirectConfig<kDType, kRows, kCols, decltype(left_by_rows)::value, decltype(right_by_rows)::value>;
        constexpr int kPartBytes = Config::kPartFloats * sizeof(float);
        allow_shared_memory<direct_product_kernel<Config>>(queue, kMaxDirectWarps * kPartBytes);
        launch<direct_product_kernel<Config>>(queue, params.tiles, params.warps * kWarpSize,
                                              params.warps * kPartBytes, params);
      });
    });
  };
  run.template operator()<16, 16>();
  run.template operator()<16, 32>();
  run.template operator()<32, 32>();
}

}  // namespace brickwork::cuda::sm80
