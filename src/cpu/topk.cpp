// Chooses the best blocks of each block row by finding the k-th largest key.
#include <algorithm>
#include <functional>

#include "cpu/backend.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

/// `keys` has room for the line.
void select_in_line(const TopkProblem& problem, int64_t line, uint64_t* keys) {
  const Operand& scores = problem.scores;
  const int64_t first = scores.matrix(line / scores.rows).offset + line % scores.rows * scores.row_stride;
  const auto key = [&](int64_t col) { return problem.key(first + col * scores.col_stride); };

  uint64_t threshold = ~uint64_t{0};
  int64_t ties = 0;
  if (problem.k > 0) {
    for (int64_t col = 0; col < scores.cols; ++col) keys[col] = key(col);
    std::nth_element(keys, keys + problem.k - 1, keys + scores.cols, std::greater<>());
    threshold = keys[problem.k - 1];
    ties = std::count(keys, keys + problem.k, threshold);
  }
  for (int64_t word = 0; word < problem.rows.words_per_line; ++word) {
    uint32_t bits = 0;
    for (int bit = 0; bit < lesser<int64_t>(kWordBits, scores.cols - word * kWordBits); ++bit) {
      const uint64_t own = key(word * kWordBits + bit);
      bits |= static_cast<uint32_t>(own > threshold) << bit;
      if (own == threshold && ties-- > 0) bits |= 1U << bit;
    }
    problem.rows.word(line, word).bits = bits;
  }
}

}  // namespace

void select_topk(const Queue& queue, const TopkProblem& problem) {
  constexpr double kScoresPerThread = 4 << 10;
  const int64_t lines = problem.batches * problem.scores.rows;
  run_tasks(queue, threads_for(static_cast<double>(lines * problem.scores.cols), kScoresPerThread), lines,
            problem.scores.cols * sizeof(uint64_t), [&](int64_t line, std::byte* scratch) {
              select_in_line(problem, line, reinterpret_cast<uint64_t*>(scratch));
            });
}

}  // namespace brickwork::cpu
