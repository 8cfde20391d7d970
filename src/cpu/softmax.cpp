// Cuts softmax into strips of rows.
#include "cpu/backend.h"
#include "cpu/tasks.h"
#include "cpu/tiers.h"

namespace brickwork::cpu {
namespace {

// A strip is read more than once, so it should stay in L2.
constexpr int64_t kStripElements = 32 << 10;
constexpr double kElementsPerThread = 32 << 10;

class Strips {
 public:
  explicit Strips(const SoftmaxProblem& problem) : x_(problem.x), batches_(problem.batches) {
    const AxisIndex& rows = x_.index.rows;
    for (int64_t line = 0; line < x_.index.source_batches * rows.lines; ++line) {
      longest_row_ =
          greater(longest_row_, int64_t{rows.offsets[line + 1] - rows.offsets[line]} << x_.block_shift);
    }
    while (height_ > 1 && most_elements() > kStripElements) height_ /= 2;
  }

  int64_t most_elements() const { return height_ * longest_row_; }

  /// Calls `visit(strip, scratch)` for every strip.
  template <class Visit>
  void run(const Queue& queue, int64_t scratch_bytes, const Visit& visit) const {
    const int64_t rows = int64_t{x_.index.rows.lines} << x_.block_shift;
    const int threads =
        threads_for(static_cast<double>(x_.index.nnz() * x_.block_stride), kElementsPerThread);
    run_tasks(queue, threads, batches_ * rows / height_, scratch_bytes,
              [&](int64_t task, std::byte* scratch) {
                const int64_t row = task * height_ % rows;
                visit(RowStrip{task * height_ / rows, static_cast<int32_t>(row >> x_.block_shift),
                               static_cast<int>(row & (x_.block_size() - 1)), height_},
                      scratch);
              });
  }

 private:
  const Operand& x_;
  int64_t batches_;
  int64_t longest_row_ = 0;
  int height_ = kMaxStripRows;
};

}  // namespace

void softmax(const Queue& queue, CpuTier tier, const SoftmaxProblem& problem) {
  const auto kernel = with_tier(tier, []<CpuTier kTier>() { return &softmax_task<kTier>; });
  const Strips strips(problem);
  strips.run(queue, strips.most_elements() * greater(element_size(problem.dtype), 4),
             [&](const RowStrip& strip, std::byte* scratch) { kernel(problem, strip, scratch); });
}

void softmax_backward(const Queue& queue, CpuTier tier, const SoftmaxProblem& problem) {
  const auto kernel = with_tier(tier, []<CpuTier kTier>() { return &softmax_backward_task<kTier>; });
  Strips(problem).run(queue, 0, [&](const RowStrip& strip, std::byte*) { kernel(problem, strip); });
}

}  // namespace brickwork::cpu
