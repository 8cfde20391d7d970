// Cuts lines of blocks that are longer than a worker's share of all work. Only the device knows which those
// are, so the first workers each look at the line of one evenly spaced entry, and take a slice if it is long.
// The others have a line each, and leave it if it is long.
#pragma once

#include "core/operand.h"
#include "cuda/common/launch.cuh"

namespace brickwork::cuda {

struct LineSlice {
  /// Counts the block rows of the whole batch.
  int64_t line = 0;
  uint32_t index = 0;
  /// Of the line's slices, whose workers are neighbours. 0 for a worker without work.
  uint32_t count = 0;
};

class LineSlicing {
 public:
  /// For the block rows of `x`, whose workers' threads read it in vectors.
  LineSlicing(const Queue& queue, const Operand& x, int64_t batches, int element_bytes,
              int64_t worker_threads)
      : lines_(batches * x.index.rows.lines) {
    constexpr int64_t kResidentThreads = 1024;
    const auto blocks_of = [&](int vectors_per_thread) {
      return ceil_div(vectors_per_thread * worker_threads * kVectorBytes,
                      int64_t{element_bytes} << (2 * x.block_shift));
    };
    // Shorter lines do not pay for the cut, nor shorter slices for their workers.
    const int64_t fewest_cut = blocks_of(48);
    const int64_t fewest_each = blocks_of(4);
    const LayoutIndex& index = x.index;
    const int64_t room = kResidentThreads * device_facts(queue.device.index).multiprocessors / worker_threads;
    const int64_t share = greater(ceil_div(index.nnz(), greater<int64_t>(room, 1)), fewest_each);
    const int64_t longest = lesser<int64_t>(index.cols.lines, index.source_nnz);
    const int64_t mean = index.nnz() / lines_;
    const bool are_few = mean >= greater(2 * share, fewest_cut);
    const bool may_be_uneven =
        longest > greater(share, 2 * fewest_cut) && longest >= lesser(8 * mean, 4 * share);
    if (!are_few && !may_be_uneven) return;
    spacing_ = static_cast<uint32_t>(share);
    longest_whole_ = static_cast<int32_t>(greater(share, are_few ? fewest_cut / 2 : fewest_cut));
    source_slices_ = static_cast<uint32_t>(ceil_div(index.source_nnz, share));
    slices_ = static_cast<uint32_t>(source_slices_ * index.repeats);
  }

  /// The workers that may take one.
  BW_HOST_DEVICE int64_t slices() const { return slices_; }
  int64_t workers() const { return slices_ + lines_; }

  __device__ LineSlice at(const LayoutIndex& index, int64_t worker) const {
    if (worker >= slices_) return {worker - slices_, 0, worker - slices_ < lines_ ? 1U : 0U};
    const uint32_t repeat = static_cast<uint32_t>(worker) / source_slices_;
    const uint32_t number = static_cast<uint32_t>(worker) - repeat * source_slices_;
    const int32_t line = index.rows.line_of[number * spacing_];
    const int32_t first = index.rows.offsets[line];
    const int32_t end = index.rows.offsets[line + 1];
    if (end - first <= longest_whole_) return {};
    const auto slices_before = [&](uint32_t entry) { return (entry + spacing_ - 1) / spacing_; };
    const int32_t source = line / index.rows.lines;
    return {line + (index.batch_of(source, repeat) - source) * index.rows.lines,
            number - slices_before(first), slices_before(end) - slices_before(first)};
  }

  /// For a worker whose line has turned out to hold `blocks`.
  __device__ bool leaves_line(int64_t worker, int32_t blocks) const {
    return blocks > longest_whole_ && worker >= slices_;
  }

 private:
  int64_t lines_;
  uint32_t slices_ = 0;
  uint32_t source_slices_ = 0;
  uint32_t spacing_ = 0;
  int32_t longest_whole_ = std::numeric_limits<int32_t>::max();
};

}  // namespace brickwork::cuda
