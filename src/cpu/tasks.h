// Runs independent tasks on OpenMP threads, each thread with scratch of its own.
#pragma once

#include <omp.h>

#include <cstddef>

#include "core/arithmetic.h"
#include "core/queue.h"

namespace brickwork::cpu {

/// As many threads as get `work_per_thread` each, which should outweigh waking one.
inline int threads_for(double work, double work_per_thread) {
  if (work < 2 * work_per_thread || omp_in_parallel() != 0) return 1;
  return static_cast<int>(lesser<double>(work / work_per_thread, omp_get_max_threads()));
}

/// Calls `run(task, scratch)` for every task below `count`. The scratch is aligned to 64 bytes.
template <class Run>
void run_tasks(const Queue& queue, int threads, int64_t count, int64_t scratch_bytes, const Run& run) {
  // The allocator may call into Python, which would double the time of a small operation.
  constexpr int64_t kStackBytes = 48 << 10;
  // Enough claims to even out unequal tasks, and few enough to cost nothing.
  constexpr int64_t kClaimsPerThread = 64;

  threads = static_cast<int>(lesser<int64_t>(threads, count));
  const int64_t pitch = round_up(scratch_bytes, 64);
  const Buffer heap = pitch > kStackBytes ? queue.allocate(threads * pitch) : nullptr;
  auto* shared = static_cast<std::byte*>(heap.get());
  if (threads <= 1) {
    alignas(64) std::byte stack[kStackBytes];
    for (int64_t task = 0; task < count; ++task) run(task, heap ? shared : stack);
    return;
  }
  const int64_t chunk = greater<int64_t>(count / (threads * kClaimsPerThread), 1);
#pragma omp parallel num_threads(threads)
  {
    alignas(64) std::byte stack[kStackBytes];
    std::byte* scratch = heap ? shared + omp_get_thread_num() * pitch : stack;
#pragma omp for schedule(dynamic, chunk) nowait
    for (int64_t task = 0; task < count; ++task) run(task, scratch);
  }
}

}  // namespace brickwork::cpu
