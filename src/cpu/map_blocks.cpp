// The block map. Finding a block by division takes as long as moving a small one, so each search starts
// from the last.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/memory_tasks.h"
#include "cpu/stored_blocks.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

constexpr double kBytesPerThread = 256 << 10;
constexpr int64_t kTaskBytes = 128 << 10;

/// Evaluates a CellMap, without division while only the fastest digit changes.
class CellCursor {
 public:
  explicit CellCursor(const CellMap& map) : map_(map) {}

  int64_t operator()(int64_t number) {
    if (map_.rank <= 1) return map_(number);
    if (number < first_ || number >= last_) {
      first_ = number - number % map_.sizes[0];
      last_ = first_ + map_.sizes[0];
      first_cell_ = map_(first_);
    }
    return first_cell_ + (number - first_) * map_.strides[0];
  }

 private:
  const CellMap& map_;
  int64_t first_ = 0;
  int64_t last_ = 0;
  int64_t first_cell_ = 0;
};

/// Finds the blocks of a layout by cell number, without division while the block row stays.
class BlockCursor {
 public:
  /// The position in the values, or kAbsent.
  int64_t find(const Operand& x, int64_t cell) {
    if (cell < first_ || cell >= last_) {
      const int64_t line = cell / x.index.cols.lines;
      const int64_t batch = line / x.index.rows.lines;
      const LayoutSlice slice = x.index.slice(batch);
      first_ = line * x.index.cols.lines;
      last_ = first_ + x.index.cols.lines;
      line_ = line + (slice.source - batch) * x.index.rows.lines;
      shift_ = slice.shift;
    }
    const int32_t entry = x.index.rows.find(line_, static_cast<int32_t>(cell - first_));
    return entry == kAbsent ? kAbsent : shift_ + entry;
  }

 private:
  int64_t first_ = 0;
  int64_t last_ = 0;
  int64_t line_ = 0;
  int64_t shift_ = 0;
};

/// Joins moves that follow each other on both sides. A null source stands for zeros.
class RunWriter {
 public:
  void add(const std::byte* from, std::byte* to, int64_t bytes) {
    if (to != to_ + bytes_ || from != (from_ == nullptr ? nullptr : from_ + bytes_)) {
      flush();
      from_ = from;
      to_ = to;
    }
    bytes_ += bytes;
  }

  void flush() {
    if (bytes_ == 0) return;
    if (from_ == nullptr) {
      std::memset(to_, 0, bytes_);
    } else {
      std::memcpy(to_, from_, bytes_);
    }
    bytes_ = 0;
  }

 private:
  const std::byte* from_ = nullptr;
  std::byte* to_ = nullptr;
  int64_t bytes_ = 0;
};

using SumKernel = decltype(&sum_blocks_task<CpuTier::kBaseline>);

/// `terms` has room for all terms of one block.
void write_blocks(const BlockMapProblem& problem, SumKernel sum, int64_t first, int64_t last,
                  const std::byte** terms) {
  constexpr int64_t kCursors = 8;
  const CellSource& source = problem.source;
  const int64_t bytes = problem.block_bytes;
  CellCursor cells(source.cells);
  CellCursor term_cells(source.terms);
  BlockCursor blocks[kCursors];
  StoredBlocks out_blocks(problem.out);
  RunWriter runs;
  for (int64_t number = first; number < last; ++number) {
    const StoredBlock block = out_blocks.at(number);
    const int64_t cell = cells(
        (block.batch * source.out_block_rows + block.block_row) * source.out_block_cols + block.block_col);
    int64_t count = 0;
    for (int64_t term = 0; term < source.term_count; ++term) {
      const int64_t position = blocks[term % kCursors].find(source.x, cell + term_cells(term));
      if (position != kAbsent) terms[count++] = static_cast<std::byte*>(source.x.data) + position * bytes;
    }
    std::byte* out = static_cast<std::byte*>(problem.out.data) + block.position * bytes;
    if (count > 1) {
      sum(problem.dtype, terms, count, bytes, out);
    } else {
      runs.add(count == 1 ? terms[0] : nullptr, out, bytes);
    }
  }
  runs.flush();
}

}  // namespace

void map_blocks(const Queue& queue, CpuTier tier, const BlockMapProblem& problem) {
  const SumKernel sum = with_tier(tier, []<CpuTier kTier>() { return &sum_blocks_task<kTier>; });
  const int64_t blocks = problem.out.index.nnz();
  const int64_t terms = greater<int64_t>(problem.source.term_count, 1);
  const int64_t per_task = ceil_div(kTaskBytes, problem.block_bytes * terms);
  const double bytes = static_cast<double>(blocks * problem.block_bytes) * static_cast<double>(terms);
  run_tasks(queue, threads_for(bytes, kBytesPerThread), ceil_div(blocks, per_task), terms * sizeof(void*),
            [&](int64_t task, std::byte* scratch) {
              write_blocks(problem, sum, task * per_task, lesser((task + 1) * per_task, blocks),
                           reinterpret_cast<const std::byte**>(scratch));
            });
}

}  // namespace brickwork::cpu
