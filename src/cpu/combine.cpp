// Cuts elementwise arithmetic into square tiles that lie in one block of each operand.
#include <array>

#include "cpu/backend.h"
#include "cpu/memory_tasks.h"
#include "cpu/rectangles.h"
#include "cpu/scalars.h"
#include "cpu/stored_blocks.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

constexpr double kBytesPerThread = 256 << 10;
constexpr int kMaxTileSide = 128;
constexpr int64_t kTaskElements = 32 << 10;
constexpr int64_t kAheadBytes = 2048;
alignas(16) constexpr std::byte kZero[16] = {};

template <class T, Arithmetic kArithmetic>
void combine_scalars(const CombineTile& tile, int side, int64_t out_stride, const CombineTile& /*upcoming*/) {
  const TileSource x = tile.x;
  const TileSource y = tile.y;
  for (int64_t row = 0; row < side; ++row) {
    const T* x_row = static_cast<const T*>(x.data) + row * x.row_stride;
    const T* y_row = static_cast<const T*>(y.data) + row * y.row_stride;
    T* __restrict out = static_cast<T*>(tile.out) + row * out_stride;
    for (int64_t col = 0; col < side; ++col)
      out[col] = compute<kArithmetic>(x_row[col * x.col_stride], y_row[col * y.col_stride]);
  }
}

CombineKernel choose_kernel(CpuTier tier, DType dtype, Arithmetic arithmetic, int side) {
  if (is_float(dtype))
    return with_tier(tier, [&]<CpuTier kTier>() { return combine_kernel<kTier>(dtype, arithmetic, side); });
  return with_non_float_type(dtype, [&]<class T>() -> CombineKernel {
    if (arithmetic == Arithmetic::kAdd) return &combine_scalars<T, Arithmetic::kAdd>;
    if (arithmetic == Arithmetic::kSubtract) return &combine_scalars<T, Arithmetic::kSubtract>;
    if constexpr (std::is_class_v<T>) {
      if (arithmetic == Arithmetic::kDivide) return &combine_scalars<T, Arithmetic::kDivide>;
    }
    return &combine_scalars<T, Arithmetic::kMultiply>;
  });
}

/// Copies the top left of a tile into a contiguous square, and zeroes the rest of that.
template <int kBytes>
void pack_tile(const TileSource& source, int64_t rows, int64_t cols, int side, std::byte* square,
               const void* upcoming) {
  const Corner from{static_cast<std::byte*>(const_cast<void*>(source.data)), source.row_stride * kBytes,
                    source.col_stride * kBytes};
  if (rows < side || cols < side) std::memset(square, 0, int64_t{side} * side * kBytes);
  copy_rectangle<kBytes>(from, {square, side * kBytes, kBytes}, rows, cols,
                         static_cast<const std::byte*>(upcoming));
}

class Combiner {
 public:
  Combiner(CpuTier tier, const CombineProblem& problem)
      : x_(problem.x),
        y_(problem.y),
        out_(problem.out),
        bytes_(element_size(problem.dtype)),
        side_(lesser(lesser(largest_side(x_), largest_side(y_)), largest_side(out_))),
        tile_bytes_(int64_t{side_} * side_ * bytes_),
        kernel_(choose_kernel(tier, problem.dtype, problem.arithmetic, side_)),
        pack_(with_bits_type(bytes_, []<class T>() { return &pack_tile<sizeof(T)>; })) {}

  void run(const Queue& queue) const {
    const int64_t tile_elements = int64_t{side_} * side_;
    const int64_t tiles = out_.index.nnz() * out_.block_stride / tile_elements;
    const int64_t per_task = kTaskElements / tile_elements;
    const bool packs = out_.rows % side_ != 0 || out_.cols % side_ != 0 || !runs_along_rows(x_.col_stride) ||
                       !runs_along_rows(y_.col_stride);
    run_tasks(queue, threads_for(static_cast<double>(tiles * tile_bytes_), kBytesPerThread),
              ceil_div(tiles, per_task), packs ? 2 * tile_bytes_ : 0, [&](int64_t task, std::byte* scratch) {
                write_tiles(task * per_task, lesser(per_task, tiles - task * per_task), scratch);
              });
  }

 private:
  /// With the number of its rows and columns that are inside the matrix.
  struct Tile {
    CombineTile places;
    int64_t rows;
    int64_t cols;
  };

  static int largest_side(const Operand& operand) {
    return operand.sparse ? lesser(operand.block_size(), kMaxTileSide) : kMaxTileSide;
  }
  static bool runs_along_rows(int64_t col_stride) { return col_stride == 0 || col_stride == 1; }

  BW_HOST_DEVICE TileSource source(const Operand& operand, const Matrix& matrix, int64_t row,
                                   int64_t col) const {
    int64_t offset = matrix.offset + row * operand.row_stride + col * operand.col_stride;
    if (operand.sparse) {
      const int64_t position = operand.find(matrix, row >> operand.block_shift, col >> operand.block_shift);
      if (position == kAbsent) return {kZero, 0, 0};
      offset = operand.offset_in_block(position, row, col);
    }
    return {static_cast<std::byte*>(operand.data) + offset * bytes_, operand.row_stride, operand.col_stride};
  }

  /// Tiles are numbered through all stored blocks.
  void find_tiles(int64_t first, int64_t count, Tile* tiles) const {
    const int across_shift = out_.block_shift - lowest_bit(side_);
    const int64_t across_mask = (int64_t{1} << across_shift) - 1;
    StoredBlocks blocks(out_);
    int64_t batch = -1;
    Matrix x;
    Matrix y;
    for (int64_t number = first; number < first + count; ++number) {
      const StoredBlock block = blocks.at(number >> (2 * across_shift));
      if (block.batch != batch) {
        batch = block.batch;
        x = x_.matrix(batch);
        y = y_.matrix(batch);
      }
      const int64_t row =
          (int64_t{block.block_row} << out_.block_shift) + (number >> across_shift & across_mask) * side_;
      const int64_t col = (int64_t{block.block_col} << out_.block_shift) + (number & across_mask) * side_;
      void* out =
          static_cast<std::byte*>(out_.data) + out_.offset_in_block(block.position, row, col) * bytes_;
      if (row < out_.rows && col < out_.cols) {
        *tiles++ = {{source(x_, x, row, col), source(y_, y, row, col), out},
                    lesser<int64_t>(side_, out_.rows - row),
                    lesser<int64_t>(side_, out_.cols - col)};
      } else {
        *tiles++ = {{{kZero, 0, 0}, {kZero, 0, 0}, out}, 0, 0};
      }
    }
  }

  void write_tiles(int64_t first, int64_t count, std::byte* scratch) const {
    std::array<Tile, kTaskElements / 256> tiles;
    find_tiles(first, count, tiles.data());
    const int64_t ahead = ceil_div(kAheadBytes, tile_bytes_);
    for (int64_t i = 0; i < count; ++i) {
      Tile& tile = tiles[i];
      const CombineTile& upcoming = tiles[lesser(i + ahead, count - 1)].places;
      const bool ragged = tile.rows < side_ || tile.cols < side_;
      const auto prepare = [&](TileSource& source, const TileSource& next, std::byte* square) {
        if (!ragged && runs_along_rows(source.col_stride)) return;
        pack_(source, tile.rows, tile.cols, side_, square, next.data);
        source = {square, side_, 1};
      };
      if (tile.rows > 0) {
        prepare(tile.places.x, upcoming.x, scratch);
        prepare(tile.places.y, upcoming.y, scratch + tile_bytes_);
        kernel_(tile.places, side_, out_.row_stride, upcoming);
      }
      if (ragged) clear_padding(tile);
    }
  }

  void clear_padding(const Tile& tile) const {
    for (int64_t row = 0; row < side_; ++row) {
      const int64_t kept = row < tile.rows ? tile.cols : 0;
      std::memset(static_cast<std::byte*>(tile.places.out) + (row * out_.row_stride + kept) * bytes_, 0,
                  (side_ - kept) * bytes_);
    }
  }

  const Operand& x_;
  const Operand& y_;
  const Operand& out_;
  int bytes_;
  int side_;
  int64_t tile_bytes_;
  CombineKernel kernel_;
  decltype(&pack_tile<1>) pack_;
};

}  // namespace

void combine(const Queue& queue, CpuTier tier, const CombineProblem& problem) {
  Combiner(tier, problem).run(queue);
}

}  // namespace brickwork::cpu
