// Cuts a copy into tiles that lie in one block of each side. Memory sets the pace, so one tier serves all.
#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "cpu/backend.h"
#include "cpu/block_joiner.h"
#include "cpu/block_picker.h"
#include "cpu/block_transposer.h"
#include "cpu/lagging_queue.h"
#include "cpu/rectangles.h"
#include "cpu/stored_blocks.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

constexpr double kBytesPerThread = 256 << 10;
constexpr int64_t kMaxTileSide = BlockPicker::kMaxSide;
// The size of a task: in columns of a dense output, and in elements of a sparse one.
constexpr int64_t kBandCols = 4096;
constexpr int64_t kTaskElements = 64 << 10;

template <int kBytes>
struct TileCopier {
  struct Job {
    Corner from;
    Corner to;
    int64_t rows;
    int64_t cols;
  };
  static constexpr int kMaxLag = 7;

  void operator()(const Job& tile, const Job& later) const {
    copy_rectangle<kBytes>(tile.from, tile.to, tile.rows, tile.cols, later.from.data);
  }
};

template <int kBytes>
class Copier {
 public:
  explicit Copier(const CopyProblem& problem)
      : x_(problem.x), out_(problem.out), batches_(problem.batches), fill_(load_bytes<Move>(problem.fill)) {
    if (x_.sparse) side_ = lesser<int64_t>(side_, x_.block_size());
    if (out_.sparse) side_ = lesser<int64_t>(side_, out_.block_size());
  }

  void run(const Queue& queue) const {
    if (out_.sparse) {
      const int64_t bands = out_.index.nnz() * (out_.block_size() / side_);
      const int64_t band_elements = side_ * out_.block_size();
      const int64_t per_task = ceil_div(kTaskElements, band_elements);
      run_tasks(queue, threads(bands * band_elements), ceil_div(bands, per_task), 0,
                [&](int64_t task, std::byte*) {
                  write_block_bands(task * per_task, lesser((task + 1) * per_task, bands));
                });
      return;
    }
    const int64_t across = ceil_div(out_.cols, kBandCols);
    const int64_t down = ceil_div(out_.rows, side_);
    run_tasks(queue, threads(batches_ * out_.rows * out_.cols), batches_ * down * across, 0,
              [&](int64_t task, std::byte*) {
                write_dense_band(task / across / down, task / across % down * side_,
                                 task % across * kBandCols);
              });
  }

 private:
  using Element = std::array<std::byte, kBytes>;
  using Pipeline = LaggingQueue<TileCopier<kBytes>>;

  Pipeline make_pipeline() const {
    constexpr int64_t kAheadBytes = 2048;
    return Pipeline({},
                    clamped<int64_t>(kAheadBytes / (side_ * side_ * kBytes), 1, TileCopier<kBytes>::kMaxLag));
  }

  static int threads(int64_t elements) {
    return threads_for(static_cast<double>(elements) * kBytes, kBytesPerThread);
  }

  static Corner corner(const Operand& operand, Element* element) {
    return {reinterpret_cast<std::byte*>(element), operand.row_stride * kBytes, operand.col_stride * kBytes};
  }

  /// Null data where `x` has no element.
  Corner source(const Matrix& x, int64_t row, int64_t col) const {
    return corner(x_, row < x_.rows && col < x_.cols ? x_.locate<Element>(x, row, col) : nullptr);
  }

  /// Writes at most `side_` rows from (row, col) on, all inside the output.
  void write_tiles(const Matrix& x, int64_t row, int64_t col, const Corner& to, int64_t rows, int64_t cols,
                   Pipeline& pipeline) const {
    for (int64_t at = 0; at < cols; at += side_) {
      const Corner from = source(x, row, col + at);
      const int64_t width = lesser(side_, cols - at);
      const int64_t x_rows = lesser(rows, x_.rows - row);
      const int64_t x_cols = lesser(width, x_.cols - col - at);
      if (from.data == nullptr || x_rows < rows || x_cols < width)
        fill_rectangle<kBytes>(fill_, to.at(0, at), rows, width);
      if (from.data != nullptr) pipeline.add({from, to.at(0, at), x_rows, x_cols});
    }
  }

  /// The same in the order of the output's memory, where both sides run along rows and have one size.
  void write_rows(const Matrix& x, int64_t row, int64_t col, const Corner& to, int64_t rows,
                  int64_t cols) const {
    struct Run {
      const std::byte* from;
      int64_t bytes;
    };
    std::array<Run, kBandCols / 16> runs;
    int count = 0;
    const int64_t width = x_.sparse ? side_ : cols;
    for (int64_t at = 0; at < cols; at += width) {
      const Run run{source(x, row, col + at).data, lesser(width, cols - at) * kBytes};
      if (run.from == nullptr && count > 0 && runs[count - 1].from == nullptr) {
        runs[count - 1].bytes += run.bytes;
      } else {
        runs[count++] = run;
      }
    }
    const Move fill = fill_;
    for (int64_t i = 0; i < rows; ++i) {
      std::byte* target = to.at(i, 0).data;
      const int64_t offset = i * x_.row_stride * kBytes;
      for (const Run run : std::span(runs).first(count)) {
        if (run.from == nullptr) {
          fill_run<kBytes>(fill, target, run.bytes);
        } else {
          if (x_.sparse) prefetch_run(run.from + offset + 2 * run.bytes, run.bytes);
          copy_run<kBytes>(run.from + offset, target, run.bytes);
        }
        target += run.bytes;
      }
    }
  }

  /// Bands of `side_` rows are numbered through all stored blocks.
  void write_block_bands(int64_t first, int64_t last) const {
    const int64_t size = out_.block_size();
    const int band_shift = out_.block_shift - lowest_bit(side_);
    Pipeline pipeline = make_pipeline();
    const bool picks = BlockPicker::serves(x_, out_, kBytes);
    const BlockPicker picker(x_, out_, kBytes);
    LaggingQueue<BlockPicker> picked(picker, picker.lag());
    const bool transposes = BlockTransposer<kBytes>::serves(x_, out_);
    const BlockTransposer<kBytes> transposer(out_);
    LaggingQueue<BlockTransposer<kBytes>> transposed(transposer, transposer.lag());
    const bool joins = BlockJoiner::serves(x_, out_, kBytes);
    const BlockJoiner joiner(x_, out_, kBytes, fill_);
    LaggingQueue<BlockJoiner> joined(joiner);
    StoredBlocks blocks(out_);
    int64_t batch = -1;
    Matrix x;
    for (int64_t band = first; band < last; ++band) {
      const StoredBlock block = blocks.at(band >> band_shift);
      const int64_t row = block.block_row * size + ((band * side_) & (size - 1));
      const int64_t col = block.block_col * size;
      const Corner to =
          corner(out_, static_cast<Element*>(out_.data) + out_.offset_in_block(block.position, row, col));
      if (block.batch != batch) x = x_.matrix(batch = block.batch);
      const bool is_inside = row + side_ <= x_.rows && col + size <= x_.cols;
      if (joins && is_inside) {
        joined.add(joiner.job_at(x, row, col, to.data));
        continue;
      }
      if ((picks || transposes) && is_inside) {
        if (const std::byte* from = source(x, row, col).data) {
          picks ? picked.add({from, to.data}) : transposed.add({from, to.data});
          continue;
        }
      }
      const int64_t rows = lesser(side_, out_.rows - row);
      const int64_t cols = lesser(size, out_.cols - col);
      if (rows < side_ || cols < size) fill_rectangle<kBytes>(Move{}, to, side_, size);
      if (rows > 0) write_tiles(x, row, col, to, rows, cols, pipeline);
    }
    joined.finish();
    picked.finish();
    transposed.finish();
    if (should_stream(out_, kBytes)) finish_streaming();
    pipeline.finish();
  }

  void write_dense_band(int64_t batch, int64_t row, int64_t col) const {
    const Corner to = corner(out_, out_.locate<Element>(out_.matrix(batch), row, col));
    const int64_t rows = lesser(side_, out_.rows - row);
    const int64_t cols = lesser(kBandCols, out_.cols - col);
    if (x_.col_stride == 1 && out_.col_stride == 1 && x_.rows == out_.rows && x_.cols == out_.cols) {
      write_rows(x_.matrix(batch), row, col, to, rows, cols);
      return;
    }
    Pipeline pipeline = make_pipeline();
    write_tiles(x_.matrix(batch), row, col, to, rows, cols, pipeline);
    pipeline.finish();
  }

  const Operand& x_;
  const Operand& out_;
  int64_t batches_;
  Move fill_;
  int64_t side_ = kMaxTileSide;
};

bool has_plain_blocks(const Operand& x) {
  const int64_t size = x.block_size();
  return x.sparse && !x.stored_by_col && x.index.nnz() != 0 && (x.rows | x.cols) % size == 0 &&
         x.col_stride == 1 && x.row_stride == size && x.block_stride == size * size;
}

/// A change of layout alone is a block map, which spends less on each small block.
std::optional<BlockMapProblem> as_block_map(const CopyProblem& problem) {
  const Operand& x = problem.x;
  const Operand& out = problem.out;
  const bool same_grid = x.block_shift == out.block_shift && x.rows == out.rows && x.cols == out.cols &&
                         (x.batch.rank == 0 || (x.batch.rank == 1 && x.batch.strides[0] == 1));
  const bool fills_zeros = std::ranges::all_of(problem.fill, [](unsigned char byte) { return byte == 0; });
  if (!same_grid || !fills_zeros || !has_plain_blocks(x) || !has_plain_blocks(out)) return std::nullopt;
  BlockMapProblem map{
      .source = {.x = x, .out_block_rows = x.index.rows.lines, .out_block_cols = x.index.cols.lines},
      .out = out,
      .block_bytes = out.block_stride * problem.element_bytes};
  map.source.cells.add_axis(problem.batches * x.index.rows.lines * x.index.cols.lines, 1);
  return map;
}

}  // namespace

void copy(const Queue& queue, const CopyProblem& problem) {
  if (const auto map = as_block_map(problem)) {
    // Tiers differ only in how they sum.
    map_blocks(queue, CpuTier::kBaseline, *map);
    return;
  }
  if (problem.element_bytes == 1) Copier<1>(problem).run(queue);
  if (problem.element_bytes == 2) Copier<2>(problem).run(queue);
  if (problem.element_bytes == 4) Copier<4>(problem).run(queue);
  if (problem.element_bytes == 8) Copier<8>(problem).run(queue);
  if (problem.element_bytes == 16) Copier<16>(problem).run(queue);
}

}  // namespace brickwork::cpu
