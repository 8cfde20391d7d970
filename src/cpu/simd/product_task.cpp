// One task of a product (see product_plan.h). For each slab it packs a panel of `b`; then, stripe by stripe,
// it packs cells of `a` and adds their products to the sums. Only cells that meet a partner are packed.
#include "cpu/product_plan.h"
#include "cpu/simd/cell_transfer.h"
#include "cpu/simd/microkernel.h"

namespace brickwork::cpu::BRICKWORK_TIER {
namespace {

using Panel = CellTable<CellSet::kCapacity>;

/// The output cells of some rows, and the cells of `a` that they need from one slab.
struct Stripe {
  int64_t first_row;
  CellTable<kMaxStripeRows> out;
  CellTable<kMaxStripeRows> a;
};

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
    CellSet cols = CellSet::none();
    for_each_row([&](int64_t row) { cols = cols | out_row(row); });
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

  template <class Visit>
  BW_HOST_DEVICE void for_each_row(const Visit& visit) const {
    for (int64_t stripe = task_.first_row; stripe < plan_.rows; stripe += plan_.stripe_step()) {
      for (int64_t row = stripe; row < lesser(stripe + plan_.stripe_rows, plan_.rows); ++row) visit(row);
    }
  }

  CellSet out_row(int64_t row) const {
    return CellSet::of_row(problem_.out, out_, row, task_.first_col, task_.cols);
  }

  CellSet a_row(const Slab& slab, int64_t row) const {
    return row < a_rows_ ? CellSet::of_row(problem_.a, slab.a, row, slab.first, slab.depth) : CellSet::none();
  }

  /// The stored cells of `b` that lie between a cell of `a` and one of the output. Only `cols` have outputs.
  void list_panel(const Slab& slab, CellSet cols, Panel& panel) const {
    CellSet needed[CellSet::kCapacity];
    CellSet shared = problem_.a.sparse ? CellSet::none() : CellSet::first(slab.depth);
    for (int line = 0; line < task_.cols; ++line) needed[line] = CellSet::none();
    if (problem_.a.sparse) {
      for_each_row([&](int64_t row) {
        const CellSet inner = a_row(slab, row);
        if (!problem_.out.sparse) {
          shared = shared | inner;
          return;
        }
        for (CellSet outputs = out_row(row); !outputs.empty();) {
          CellSet& cells = needed[outputs.pop_front()];
          cells = cells | inner;
        }
      });
    }
    for (int line = 0; line < task_.cols; ++line) {
      const int64_t col = task_.first_col + line;
      const bool is_used = cols.has(line) && col * kCellSide < problem_.b.cols;
      panel.add_line(is_used ? (shared | needed[line]) &
                                   CellSet::of_row(b_transposed_, slab.b, col, slab.first, slab.depth)
                             : CellSet::none());
    }
  }

  void run_slab(const Slab& slab, CellSet cols) const {
    Panel panel;
    list_panel(slab, cols, panel);
    if (panel.size == 0 && !slab.is_first && !slab.is_last) return;
    pack_cells<T>({b_transposed_, slab.b, task_.first_col, slab.first}, panel, true, packed_b_);

    Real* sums = sums_;
    for (Stripe stripe = stripe_at(task_.first_row, slab, panel); stripe.out.lines > 0;) {
      const Stripe next = stripe_at(stripe.first_row + plan_.stripe_step(), slab, panel);
      if (stripe.out.size > 0) run_stripe(slab, panel, stripe, next, sums);
      if (!plan_.single_pass) sums += int64_t{stripe.out.size} * kCellElements;
      stripe = next;
    }
  }

  /// The places along the inner axis where the panel has a cell in a column of `outputs`.
  static CellSet partners(const Panel& panel, CellSet outputs) {
    CellSet inner = CellSet::none();
    while (!outputs.empty() && inner != panel.any) inner = inner | panel.cells[outputs.pop_front()];
    return inner;
  }

  /// Has no lines past the last row.
  Stripe stripe_at(int64_t first_row, const Slab& slab, const Panel& panel) const {
    Stripe stripe{.first_row = first_row};
    for (int64_t row = first_row; row < lesser(first_row + plan_.stripe_rows, plan_.rows); ++row) {
      const CellSet outputs = out_row(row);
      stripe.out.add_line(outputs);
      stripe.a.add_line(outputs.empty() ? CellSet::none() : partners(panel, outputs) & a_row(slab, row));
    }
    return stripe;
  }

  static void look_ahead(const Region<T>& region, const CellTable<kMaxStripeRows>& table,
                         Lookahead& lookahead) {
    const int64_t stride = region.stride();
    visit_cells(region, table, [&](const CellPlace<T>& place) {
      for (int run = 0; run < place.runs; run += Lookahead::kRuns) {
        lookahead.add(place.data + run * stride + kCellSide - 1, stride * sizeof(T));
      }
    });
  }

  void run_stripe(const Slab& slab, const Panel& panel, const Stripe& stripe, const Stripe& next,
                  Real* sums) const {
    const Region<T> a_region{problem_.a, slab.a, stripe.first_row, slab.first};
    const Region<T> out_region{problem_.out, out_, stripe.first_row, task_.first_col};
    const auto& [first_row, out, a] = stripe;
    Lookahead lookahead;
    if (slab.is_last) look_ahead(out_region, out, lookahead);
    // The processor finds stored blocks by itself, as they are contiguous.
    if (!problem_.a.sparse) look_ahead({problem_.a, slab.a, next.first_row, slab.first}, next.a, lookahead);

    pack_cells(a_region, a, false, packed_a_);
    for (int line = 0; line < out.lines; ++line) {
      const Chain<Format> chain{.a = packed_a_ + int64_t{a.starts[line]} * kCellWords,
                                .sums = sums + int64_t{out.starts[line]} * kCellElements,
                                .resume = !slab.is_first,
                                .lookahead = &lookahead};
      if (a_region.along_lines()) {
        multiply_row<true>(chain, a.cells[line], panel, out.cells[line]);
      } else {
        multiply_row<false>(chain, a.cells[line], panel, out.cells[line]);
      }
    }
    if (slab.is_last) store_cells(out_region, out, sums);
  }

  /// Returns the length of the chain.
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
      const int64_t elements = is_pair ? 2 * kCellElements : kCellElements;
      chain.b = column(col);
      chain.b_gap = is_pair ? column(outputs.pop_front()) - chain.b : kLanes;
      chain.sums_gap = is_pair ? kCellElements : kLanes;
      chain.next_b = outputs.empty() ? packed_b_ : column(outputs.front());
      if (chain.length > 0) {
        const int64_t inside =
            lesser<int64_t>(problem_.out.cols - (task_.first_col + col) * kCellSide, kCellSide);
        multiply_columns<kLineByLine>(chain, is_pair ? 2 * kCellSide : static_cast<int>(inside));
      } else if (!chain.resume) {
        __builtin_memset(chain.sums, 0, elements * sizeof(Real));
      }
      chain.sums += elements;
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
