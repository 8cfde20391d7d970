// One task of a product (see product_plan.h). For each slab it packs a panel of `b`; then, stripe by stripe,
// it packs cells of `a` and adds their products to the sums. Only cells that meet a partner are packed.
#include "cpu/product_plan.h"
#include "cpu/simd/cell_transfer.h"
#include "cpu/simd/microkernel.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

using Stripe = CellTable<kStripeRows>;
using Panel = CellTable<CellSet::kCapacity>;

/// One term, and a range of its inner axis.
struct Slab {
  Matrix a;
  Matrix b;
  int64_t first;
  int depth;
  bool is_first;
  bool is_last;
};

template <class T>
class TaskRunner {
 public:
  TaskRunner(const ProductProblem& problem, const ProductPlan& plan, int64_t task, std::byte* scratch)
      : problem_(problem),
        plan_(plan),
        task_(plan.task(task)),
        b_transposed_(problem.b.transposed()),
        out_(problem.out.matrix(task_.batch)),
        a_rows_(ceil_div(problem.a.rows, kCellSide)),
        sums_(reinterpret_cast<Real*>(scratch)),
        packed_a_(reinterpret_cast<Word*>(scratch + plan.a_offset)),
        packed_b_(reinterpret_cast<Word*>(scratch + plan.b_offset)) {}

  void run() const {
    const CellSet cols = cells_in_any_row(problem_.out, out_, task_.first_col, task_.cols);
    if (cols.empty()) return;
    for (int64_t term = 0; term < problem_.terms; ++term) {
      const int64_t batch = task_.batch * problem_.terms + term;
      Slab slab{.a = problem_.a.matrix(batch), .b = b_transposed_.matrix(batch)};
      for (; slab.first < plan_.inner; slab.first += slab.depth) {
        slab.depth = static_cast<int>(lesser<int64_t>(plan_.slab_depth, plan_.inner - slab.first));
        slab.is_first = term == 0 && slab.first == 0;
        slab.is_last = term + 1 == problem_.terms && slab.first + slab.depth == plan_.inner;
        run_slab(slab, cols);
      }
    }
  }

 private:
  using Format = CellFormat<T>;
  using Word = typename Format::Word;
  using Real = typename Format::Real;
  static constexpr int kCellWords = Format::kSteps * kCellSide;
  static constexpr int kLanes = kLanesOf<Real>;

  /// The union over this task's rows.
  CellSet cells_in_any_row(const Operand& operand, const Matrix& matrix, int64_t first, int count) const {
    const CellSet all = CellSet::first(count);
    if (!operand.sparse) return all;
    CellSet cells = CellSet::none();
    for (int64_t stripe = task_.first_row; stripe < plan_.rows && cells != all;
         stripe += plan_.stripe_step()) {
      for (int64_t row = stripe; row < lesser(stripe + kStripeRows, plan_.rows); ++row) {
        cells = cells | CellSet::of_row(operand, matrix, row, first, count);
      }
    }
    return cells;
  }

  void run_slab(const Slab& slab, CellSet cols) const {
    const CellSet inner = cells_in_any_row(problem_.a, slab.a, slab.first, slab.depth);
    Panel panel;
    for (int line = 0; line < task_.cols; ++line) {
      const int64_t col = task_.first_col + line;
      const bool is_used = cols.has(line) && col * kCellSide < problem_.b.cols;
      panel.add_line(is_used ? inner & CellSet::of_row(b_transposed_, slab.b, col, slab.first, slab.depth)
                             : CellSet::none());
    }
    if (panel.size == 0 && !slab.is_first && !slab.is_last) return;
    pack_cells<T>({b_transposed_, slab.b, task_.first_col, slab.first}, panel, true, packed_b_);

    Real* sums = sums_;
    for (int64_t row = task_.first_row; row < plan_.rows; row += plan_.stripe_step()) {
      const int64_t cells = run_stripe(slab, panel, row, sums);
      if (!plan_.single_pass) sums += cells * kCellElements;
    }
  }

  /// Returns the number of output cells in the stripe.
  int run_stripe(const Slab& slab, const Panel& panel, int64_t first_row, Real* sums) const {
    Stripe out;
    Stripe a;
    for (int64_t row = first_row; row < lesser(first_row + kStripeRows, plan_.rows); ++row) {
      const CellSet outputs = CellSet::of_row(problem_.out, out_, row, task_.first_col, task_.cols);
      out.add_line(outputs);
      a.add_line(outputs.empty() || row >= a_rows_
                     ? CellSet::none()
                     : panel.any & CellSet::of_row(problem_.a, slab.a, row, slab.first, slab.depth));
    }
    const Region<T> a_region{problem_.a, slab.a, first_row, slab.first};
    pack_cells(a_region, a, false, packed_a_);
    for (int line = 0; line < out.lines; ++line) {
      const Chain<Format> chain{.a = packed_a_ + int64_t{a.starts[line]} * kCellWords,
                                .sums = sums + int64_t{out.starts[line]} * kCellElements,
                                .resume = !slab.is_first};
      if (a_region.along_lines()) {
        multiply_row<true>(chain, a.cells[line], panel, out.cells[line]);
      } else {
        multiply_row<false>(chain, a.cells[line], panel, out.cells[line]);
      }
    }
    if (slab.is_last) store_cells<T>({problem_.out, out_, first_row, task_.first_col}, out, sums);
    return out.size;
  }

  static int link(CellSet a, CellSet b, Link* links) {
    int length = 0;
    for (CellSet both = a & b; !both.empty();) {
      const int cell = both.pop_front();
      links[length++] = {a.rank(cell) * kCellWords, b.rank(cell) * kCellWords};
    }
    return length;
  }

  /// Runs the chains of one row of output cells. `chain` brings that row's `a` and `sums`.
  template <bool kLineByLine>
  void multiply_row(Chain<Format> chain, CellSet a, const Panel& panel, CellSet outputs) const {
    const auto column = [&](int col) { return packed_b_ + int64_t{panel.starts[col]} * kCellWords; };
    Link links[CellSet::kCapacity];
    chain.links = links;
    CellSet linked = CellSet::none();
    while (!outputs.empty()) {
      const int col = outputs.pop_front();
      if (panel.cells[col] != linked) {
        linked = panel.cells[col];
        chain.length = link(a, linked, links);
      }
      // Where one vector spans a cell, a second cell with the same chain halves the broadcasts.
      const bool is_pair = kLanes == kCellSide && !outputs.empty() && panel.cells[outputs.front()] == linked;
      chain.b = column(col);
      chain.b_gap = is_pair ? column(outputs.pop_front()) - chain.b : kLanes;
      chain.sums_gap = is_pair ? kCellElements : kLanes;
      if (chain.length > 0 || !chain.resume) {
        chain.next_b = chain.length == 0
                           ? chain.b
                           : (outputs.empty() ? packed_b_ : column(outputs.front())) + links[0].b;
        const int64_t inside = problem_.out.cols - (task_.first_col + col) * kCellSide;
        multiply_columns<kLineByLine>(
            chain, is_pair ? 2 * kCellSide : static_cast<int>(clamped<int64_t>(inside, 0, kCellSide)));
      }
      chain.sums += is_pair ? 2 * kCellElements : kCellElements;
    }
  }

  template <bool kLineByLine>
  BW_HOST_DEVICE static void multiply_columns(Chain<Format> chain, int columns) {
    for (; columns > kLanes; columns -= 2 * kLanes, chain.b += 2 * kLanes, chain.sums += 2 * kLanes) {
      multiply_chain<Format, kLineByLine, 2>(chain);
    }
    if (columns > 0) multiply_chain<Format, kLineByLine, 1>(chain);
  }

  const ProductProblem& problem_;
  const ProductPlan& plan_;
  ProductTask task_;
  /// Its rows are the lines of the panel, so both factors are packed alike.
  Operand b_transposed_;
  Matrix out_;
  int64_t a_rows_;
  Real* sums_;
  Word* packed_a_;
  Word* packed_b_;
};

}  // namespace
}  // namespace brickwork::cpu::BRICKWORK_TIER

namespace brickwork::cpu {

template <>
void product_task<BRICKWORK_TIER::kTier>(const ProductProblem& problem, const ProductPlan& plan, int64_t task,
                                         std::byte* scratch) {
  BRICKWORK_TIER::with_float_type(
      problem.dtype, [&]<class T>() { BRICKWORK_TIER::TaskRunner<T>(problem, plan, task, scratch).run(); });
}

}  // namespace brickwork::cpu
