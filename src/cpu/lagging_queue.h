// Holds back a few jobs, so that each can prefetch for a later one. Their runs of memory are too short for
// the processor to see them coming.
#pragma once

#include <array>
#include <cstddef>

namespace brickwork::cpu {

/// Calls `mover(job, newest)` for every job in order, where `newest` is the last one added so far.
template <class Mover>
class LaggingQueue {
 public:
  using Job = typename Mover::Job;

  explicit LaggingQueue(const Mover& mover = {}, std::size_t lag = Mover::kMaxLag)
      : mover_(mover), lag_(lag) {}

  void add(const Job& job) {
    jobs_[added_++ % jobs_.size()] = job;
    if (added_ - done_ > lag_) run_oldest();
  }

  void finish() {
    while (done_ < added_) run_oldest();
  }

 private:
  void run_oldest() {
    const Job& oldest = jobs_[done_++ % jobs_.size()];
    mover_(oldest, jobs_[(added_ - 1) % jobs_.size()]);
  }

  Mover mover_;
  std::array<Job, Mover::kMaxLag + 1> jobs_;
  std::size_t lag_;
  std::size_t added_ = 0;
  std::size_t done_ = 0;
};

/// A whole contiguous block to write, and where its source starts.
struct BlockMove {
  const std::byte* from;
  std::byte* to;
};

}  // namespace brickwork::cpu
