// Three passes build an index: over tiles of 128 x 128 cells for the bits of both axes, over runs of words
// for their ranks, and over bands of 32 lines for their entries. The host counts the blocks before the last.
#include "cuda/layout_index.h"

#include <algorithm>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>
#include <optional>

#include "cuda/common/launch.cuh"
#include "cuda/common/mailbox.h"

namespace brickwork::cuda {
namespace {

/// A line of a tile fills a 32-byte sector of the index.
constexpr int kTileWidth = 4;
constexpr int kTileLines = kTileWidth * kWordBits;
/// One for each word of a tile.
constexpr int kThreads = kTileLines * kTileWidth;
constexpr int kWordsPerThread = 8;
constexpr int kWordsPerScan = kThreads * kWordsPerThread;
/// Up to here, one thread block takes a layout through the first two passes faster than a second launch.
constexpr int kFewTiles = 3;

template <class Item>
struct Together {
  Item at[kMostLayoutsTogether];

  explicit Together(std::span<const Item> items) { std::ranges::copy(items, at); }
};

struct Axis {
  const AxisIndex& own;
  int64_t lines;
  int64_t words;

  BW_HOST_DEVICE Axis(const LayoutIndex& index, bool of_cols)
      : own(of_cols ? index.cols : index.rows),
        lines(index.source_batches * own.lines),
        words(lines * own.words_per_line) {}

  /// The thread blocks that rank the words. They meet in `offsets`, which is not in use yet.
  BW_HOST_DEVICE int runs() const {
    return static_cast<int>(lesser(ceil_div(words, kWordsPerScan), lesser<int64_t>(lines + 1, kThreads)));
  }
};

BW_HOST_DEVICE uint32_t tiles_along(const AxisIndex& axis) {
  return (axis.words_per_line + kTileWidth - 1) / kTileWidth;
}

BW_HOST_DEVICE int64_t tiles_of(const LayoutIndex& index) {
  return index.source_batches * tiles_along(index.rows) * tiles_along(index.cols);
}

/// The words of one axis in a tile, numbered line by line.
struct TileSide {
  const AxisIndex& axis;
  int32_t batch;
  int32_t first_line;
  int32_t first_word;

  __device__ TileSide(const LayoutIndex& index, uint32_t tile, bool of_cols)
      : axis(of_cols ? index.cols : index.rows) {
    const uint32_t band = tile / tiles_along(index.rows);
    batch = static_cast<int32_t>(band / tiles_along(index.cols));
    const auto across = static_cast<int32_t>(tile - band * tiles_along(index.rows));
    const auto down = static_cast<int32_t>(band - batch * tiles_along(index.cols));
    first_line = (of_cols ? across : down) * kTileLines;
    first_word = (of_cols ? down : across) * kTileWidth;
  }

  __device__ bool has(int number) const {
    return number / kTileWidth < axis.lines - first_line && word(number) < axis.words_per_line;
  }
  __device__ int32_t line(int number) const { return first_line + number / kTileWidth; }
  __device__ int32_t word(int number) const { return first_word + number % kTileWidth; }
  __device__ MaskWord& at(int number) const {
    return axis.word(batch * axis.lines + line(number), word(number));
  }
};

__device__ uint32_t nonzero_bytes(const uint4& bytes) {
  const auto of = [](uint32_t four) { return (__vcmpne4(four, 0) & 0x08040201U) * 0x01010101U >> 24; };
  return of(bytes.x) | of(bytes.y) << 4 | of(bytes.z) << 8 | of(bytes.w) << 12;
}

__device__ uint32_t read_row_word(const UnrankedLayout& layout, const TileSide& rows, int number) {
  const Operand& grid = layout.source.grid;
  if (grid.data == nullptr) return rows.at(number).bits;
  const int32_t first_cell = rows.word(number) * kWordBits;
  const int cells = lesser(kWordBits, layout.index.cols.lines - first_cell);
  if (layout.source.one == 0 && grid.col_stride == 1 && cells == kWordBits) {
    const bool* bools = static_cast<const bool*>(grid.data) + grid.batch(rows.batch) +
                        rows.line(number) * grid.row_stride + first_cell;
    if (reinterpret_cast<std::uintptr_t>(bools) % kVectorBytes == 0) {
      const auto* halves = reinterpret_cast<const uint4*>(bools);
      return nonzero_bytes(halves[0]) | nonzero_bytes(halves[1]) << 16;
    }
  }
  return layout.source(WordPlace(rows.axis, &rows.at(number) - rows.axis.words), cells);
}

/// Bit j of lane i becomes bit i of lane j.
__device__ uint32_t transpose_in_warp(uint32_t bits) {
  uint32_t low_halves = 0xffffU;
#pragma unroll
  for (int half = 16; half > 0; half /= 2, low_halves ^= low_halves << half) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, half);
    bits = (lane_id() & half) == 0 ? (bits & low_halves) | (other & low_halves) << half
                                   : (bits & ~low_halves) | (other & ~low_halves) >> half;
  }
  return bits;
}

__device__ void write_bits(const UnrankedLayout& layout, uint32_t tile) {
  // The extra word keeps the lines in different banks.
  __shared__ uint32_t by_row[kTileLines][kTileWidth + 1];
  __shared__ uint32_t by_col[kTileLines][kTileWidth + 1];
  const TileSide rows(layout.index, tile, false);
  const TileSide cols(layout.index, tile, true);
  const auto number = static_cast<int>(threadIdx.x);
  const uint32_t bits = rows.has(number) ? read_row_word(layout, rows, number) : 0;
  if (rows.has(number)) rows.at(number) = {bits, 0};
  by_row[number / kTileWidth][number % kTileWidth] = bits;
  __syncthreads();
  const int down = number / kWarpSize / kTileWidth;
  const int across = number / kWarpSize % kTileWidth;
  by_col[across * kWordBits + lane_id()][down] =
      transpose_in_warp(by_row[down * kWordBits + lane_id()][across]);
  __syncthreads();
  if (cols.has(number)) cols.at(number) = {by_col[number / kTileWidth][number % kTileWidth], 0};
}

using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Sums {
  int64_t before;
  int64_t total;
};

__device__ Sums sum_over_threads(int64_t value) {
  __shared__ Scan::TempStorage storage;
  Sums sums;
  Scan(storage).ExclusiveSum(value, sums.before, sums.total);
  __syncthreads();
  return sums;
}

__device__ int sum_of_earlier_lanes(int value) {
  cub::WarpScan<int>::TempStorage unused_by_shuffles;
  cub::WarpScan<int>(unused_by_shuffles).ExclusiveSum(value, value);
  return value;
}

/// Ranks the words from `first` up to `end`, starting at `rank`, and returns the rank after them. A warp
/// takes adjacent words.
__device__ int64_t rank_run(MaskWord* words, int64_t first, int64_t end, int64_t rank) {
  for (; first < end; first += kWordsPerScan) {
    const int64_t own = first + threadIdx.x / kWarpSize * kWarpSize * kWordsPerThread + lane_id();
    uint32_t bits[kWordsPerThread];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i)
      bits[i] = own + i * kWarpSize < end ? words[own + i * kWarpSize].bits : 0;
    int before[kWordsPerThread];
    int in_warp = 0;
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      before[i] = in_warp + sum_of_earlier_lanes(count_bits(bits[i]));
      in_warp += __reduce_add_sync(kAllLanes, count_bits(bits[i]));
    }
    const Sums sums = sum_over_threads(lane_id() == kWarpSize - 1 ? in_warp : 0);
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (own + i * kWarpSize < end)
        words[own + i * kWarpSize] = {bits[i], static_cast<int32_t>(rank + sums.before + before[i])};
    }
    rank += sums.total;
  }
  return rank;
}

__device__ void report_count(const UnrankedLayout& layout, int64_t nnz) {
  if (threadIdx.x == 0 && layout.source.report != nullptr) layout.source.report->nnz = nnz;
}

__global__ void __launch_bounds__(kThreads)
    bits_kernel(const __grid_constant__ Together<UnrankedLayout> layouts) {
  const UnrankedLayout& layout = layouts.at[blockIdx.y];
  if (blockIdx.x == 0) {
    for (const bool of_cols : {false, true}) {
      if (const Axis axis(layout.index, of_cols); threadIdx.x < axis.runs())
        axis.own.offsets[threadIdx.x] = 0;
    }
  }
  if (blockIdx.x < tiles_of(layout.index)) write_bits(layout, blockIdx.x);
}

/// A thread block publishes the count of its run, plus 1, and then waits for those of the earlier runs.
__global__ void __launch_bounds__(kThreads)
    ranks_kernel(const __grid_constant__ Together<UnrankedLayout> layouts) {
  const UnrankedLayout& layout = layouts.at[blockIdx.y / 2];
  const Axis axis(layout.index, blockIdx.y % 2 != 0);
  if (blockIdx.x >= axis.runs()) return;
  const int64_t length = ceil_div(axis.words, axis.runs());
  const int64_t first = blockIdx.x * length;
  const int64_t end = lesser(first + length, axis.words);
  int64_t count = 0;
#pragma unroll 8
  for (int64_t word = first + threadIdx.x; word < end; word += kThreads)
    count += count_bits(axis.own.words[word].bits);
  count = sum_over_threads(count).total;

  auto* published = reinterpret_cast<volatile uint32_t*>(axis.own.offsets);
  // A count that is cut off here is still too large for a layout.
  if (threadIdx.x == 0) published[blockIdx.x] = static_cast<uint32_t>(lesser(count, int64_t{1} << 31)) + 1;
  uint32_t earlier = threadIdx.x < blockIdx.x ? 0 : 1;
  while (earlier == 0) earlier = published[threadIdx.x];
  const int64_t rank = sum_over_threads(earlier - 1).total;
  if (blockIdx.x + 1 == axis.runs() && blockIdx.y % 2 == 0) report_count(layout, rank + count);
  rank_run(axis.own.words, first, end, rank);
}

__global__ void __launch_bounds__(kThreads)
    few_tiles_kernel(const __grid_constant__ Together<UnrankedLayout> layouts) {
  const UnrankedLayout& layout = layouts.at[blockIdx.y];
  for (uint32_t tile = 0; tile < tiles_of(layout.index); ++tile) write_bits(layout, tile);
  __syncthreads();
  report_count(layout, rank_run(layout.index.rows.words, 0, row_words(layout.index), 0));
  rank_run(layout.index.cols.words, 0, Axis(layout.index, true).words, 0);
}

/// A band has 32 lines of kThreads cells, so a thread has one of its words and one of the other axis.
constexpr int kBandWidth = kThreads / kWordBits;

BW_HOST_DEVICE uint32_t bands_along(const AxisIndex& axis) {
  return (axis.words_per_line + kBandWidth - 1) / kBandWidth;
}

/// A warp lists the blocks of its words, so that its lanes can then write neighbouring entries.
__global__ void __launch_bounds__(kThreads)
    entries_kernel(const __grid_constant__ Together<LayoutIndex> indices) {
  __shared__ MaskWord own_words[kThreads];
  __shared__ MaskWord cross_words[kThreads];
  __shared__ uint16_t lists[kThreads * kWordBits];
  const LayoutIndex& index = indices.at[blockIdx.y / 2];
  const AxisIndex& own = blockIdx.y % 2 == 0 ? index.rows : index.cols;
  const AxisIndex& other = blockIdx.y % 2 == 0 ? index.cols : index.rows;
  const uint32_t flat_down = blockIdx.x / bands_along(own);
  const uint32_t batch = flat_down / other.words_per_line;
  if (batch >= index.source_batches) return;
  const uint32_t down = flat_down - batch * other.words_per_line;
  const uint32_t first_cell = (blockIdx.x - flat_down * bands_along(own)) * kThreads;
  const uint32_t first_line = batch * own.lines + down * kWordBits;

  const uint32_t own_line = first_line + threadIdx.x / kBandWidth;
  const uint32_t own_word = first_cell / kWordBits + threadIdx.x % kBandWidth;
  const bool has_word = own_line < (batch + 1) * own.lines && own_word < own.words_per_line;
  const MaskWord word = has_word ? own.word(own_line, own_word) : MaskWord{};
  if (const uint32_t cell = first_cell + threadIdx.x; cell < other.lines)
    cross_words[threadIdx.x] = other.word(batch * other.lines + cell, down);
  own_words[threadIdx.x] = word;
  if (has_word && own_word == 0) own.offsets[own_line] = word.rank;
  if (has_word && own_word + 1 == own.words_per_line && own_line + 1 == index.source_batches * own.lines)
    own.offsets[own_line + 1] = word.rank + count_bits(word.bits);

  uint16_t* list = lists + (threadIdx.x - lane_id()) * kWordBits;
  const int count = __reduce_add_sync(kAllLanes, count_bits(word.bits));
  int listed = sum_of_earlier_lanes(count_bits(word.bits));
  for (uint32_t bits = word.bits; bits != 0; bits &= bits - 1)
    list[listed++] = static_cast<uint16_t>(threadIdx.x * kWordBits + lowest_bit(bits));
  __syncthreads();

#pragma unroll 1
  for (int i = lane_id(); i < count; i += kWarpSize) {
    const int line = list[i] / kThreads;
    const int cell = list[i] % kThreads;
    const int32_t entry = own_words[list[i] / kWordBits].entry(cell % kWordBits);
    const int32_t cross_entry = cross_words[cell].entry(line);
    own.line_of[entry] = static_cast<int32_t>(first_line + line);
    own.cell_of[entry] = static_cast<int32_t>(first_cell + cell);
    own.cross_entry[entry] = cross_entry;
  }
}

}  // namespace

void rank_words(const Queue& queue, std::span<const UnrankedLayout> layouts, GridReport* reports) {
  static_assert(kMostLayoutsTogether * sizeof(GridReport) <= Mailbox::kBytes);
  std::optional<Mailbox> mailbox;
  if (reports != nullptr) mailbox.emplace(queue);
  Together together(layouts);
  int64_t tiles = 0;
  int runs = 0;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const LayoutIndex& index = layouts[i].index;
    together.at[i].source.report = mailbox ? static_cast<GridReport*>(mailbox->address()) + i : nullptr;
    tiles = std::max(tiles, tiles_of(index));
    runs = std::max({runs, Axis(index, false).runs(), Axis(index, true).runs()});
  }
  if (tiles <= kFewTiles) {
    launch_rows<few_tiles_kernel>(queue, layouts.size(), 1, kThreads, 0, together);
  } else {
    launch_rows<bits_kernel>(queue, layouts.size(), tiles, kThreads, 0, together);
    launch_rows<ranks_kernel>(queue, 2 * layouts.size(), runs, kThreads, 0, together);
  }
  if (mailbox) mailbox->collect(reports, layouts.size() * sizeof(GridReport));
}

void write_entries(const Queue& queue, std::span<const LayoutIndex> indices) {
  int64_t bands = 0;
  for (const LayoutIndex& index : indices) {
    bands = std::max({bands, index.source_batches * index.cols.words_per_line * bands_along(index.rows),
                      index.source_batches * index.rows.words_per_line * bands_along(index.cols)});
  }
  launch_rows<entries_kernel>(queue, 2 * indices.size(), bands, kThreads, 0, Together(indices));
}

}  // namespace brickwork::cuda
