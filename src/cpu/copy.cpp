// Cuts a copy into tiles that lie in one block of each side. Memory sets the pace, so one tier serves all.
#include "cpu/backend.h"
#include "cpu/rectangles.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

constexpr double kBytesPerThread = 256 << 10;
constexpr int64_t kMaxTileSide = 128;
// The width of one task of a dense output.
constexpr int64_t kBandCols = 4096;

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
      const int64_t bands = out_.block_size() / side_;
      const int64_t elements = out_.index.nnz() << (2 * out_.block_shift);
      run_tasks(queue, threads(elements), out_.index.nnz() * bands, 0, [&](int64_t task, std::byte*) {
        write_block_band(out_.stored_block(task / bands), task % bands * side_);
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
  struct Element {
    std::byte bytes[kBytes];
  };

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

  /// Writes `rows` x `cols` elements from (row, col) on, all inside the output and one block of `x`.
  void write_tile(const Matrix& x, int64_t row, int64_t col, Corner to, int64_t rows, int64_t cols) const {
    const Corner from = source(x, row, col);
    if (from.data == nullptr) {
      fill_rectangle<kBytes>(fill_, to, rows, cols);
      return;
    }
    const int64_t x_rows = lesser(rows, x_.rows - row);
    const int64_t x_cols = lesser(cols, x_.cols - col);
    if (x_rows < rows || x_cols < cols) fill_rectangle<kBytes>(fill_, to, rows, cols);
    copy_rectangle<kBytes>(from, to, x_rows, x_cols);
  }

  void write_block_band(const StoredBlock& block, int64_t first_row) const {
    const int64_t size = out_.block_size();
    const int64_t row = block.block_row * size + first_row;
    const int64_t col = block.block_col * size;
    const Corner to =
        corner(out_, static_cast<Element*>(out_.data) + out_.offset_in_block(block.position, row, col));
    const int64_t rows = lesser(side_, out_.rows - row);
    const int64_t cols = lesser(size, out_.cols - col);
    if (rows < side_ || cols < size) fill_rectangle<kBytes>(Move{}, to, side_, size);
    const Matrix x = x_.matrix(block.batch);
    for (int64_t at = 0; at < cols && rows > 0; at += side_) {
      write_tile(x, row, col + at, to.at(0, at), rows, lesser(side_, cols - at));
    }
  }

  void write_dense_band(int64_t batch, int64_t row, int64_t col) const {
    const Corner to = corner(out_, out_.locate<Element>(out_.matrix(batch), row, col));
    const int64_t rows = lesser(side_, out_.rows - row);
    const int64_t cols = lesser(kBandCols, out_.cols - col);
    const int64_t width = !x_.sparse && x_.col_stride == 1 ? cols : side_;
    const Matrix x = x_.matrix(batch);
    for (int64_t at = 0; at < cols; at += width) {
      write_tile(x, row, col + at, to.at(0, at), rows, lesser(width, cols - at));
    }
  }

  const Operand& x_;
  const Operand& out_;
  int64_t batches_;
  Move fill_;
  int64_t side_ = kMaxTileSide;
};

}  // namespace

void copy(const Queue& queue, const CopyProblem& problem) {
  if (problem.element_bytes == 1) Copier<1>(problem).run(queue);
  if (problem.element_bytes == 2) Copier<2>(problem).run(queue);
  if (problem.element_bytes == 4) Copier<4>(problem).run(queue);
  if (problem.element_bytes == 8) Copier<8>(problem).run(queue);
  if (problem.element_bytes == 16) Copier<16>(problem).run(queue);
}

}  // namespace brickwork::cpu
