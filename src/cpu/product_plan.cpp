#include "cpu/product_plan.h"

#include "cpu/product_cells.h"
#include "cpu/tasks.h"

namespace brickwork::cpu {
namespace {

// The most that a panel of `b` may grow to for a sparse output.
constexpr double kMaxPanelBytes = 4 << 20;
// A sparse panel is read in the order of memory, and may spill out of L2.
constexpr double kSparsePanelBytes = 2 << 20;
// Products that each packed cell should take part in, to pay for its packing.
constexpr double kUsesOfA = 16;
// With output blocks of one cell, neighbouring rows share little of the panel, so a narrow one is worth more.
constexpr double kUsesOfAInSmallBlocks = 6;
// What the sums of one task should fill, when they must outlive a slab.
constexpr double kSumsBytes = 4 << 20;
constexpr double kCellProductsPerThread = 256;
// Without packing, a task costs next to nothing, and a panel of `b` need only stay in L3.
constexpr int kInPlaceTasksPerThread = 8;
constexpr double kInPlacePanelBytes = 16 << 20;

int64_t cells_along(const Operand& out, int64_t elements) {
  return ceil_div(out.sparse ? round_up(elements, out.block_size()) : elements, kCellSide);
}

/// The size of equal parts of `total` that is nearest below `wanted`, in whole units, and fits a CellSet.
int part_size(int64_t total, double wanted, int unit = 1) {
  const auto limit = static_cast<int64_t>(clamped<double>(wanted, unit, CellSet::kCapacity) / unit);
  const int64_t units = ceil_div(total, unit);
  return static_cast<int>(ceil_div(units, ceil_div(units, limit))) * unit;
}

/// The sizes and the threads.
ProductPlan outline(const ProductProblem& problem) {
  ProductPlan plan;
  plan.rows = cells_along(problem.out, problem.out.rows);
  plan.cols = cells_along(problem.out, problem.out.cols);
  plan.inner = ceil_div(problem.a.cols, kCellSide);
  const double out_cells = density_of(problem.out) * static_cast<double>(problem.batches) *
                           static_cast<double>(plan.rows) * static_cast<double>(plan.cols);
  const double chain =
      density_of(problem.a) * density_of(problem.b) * static_cast<double>(plan.inner * problem.terms);
  plan.threads = threads_for(out_cells * (chain + 1), kCellProductsPerThread);
  return plan;
}

/// Along the axis of `cells` cells that a factor shares with the output.
int patch_side(const Operand& factor, const Operand& out, int64_t cells) {
  int side = lesser(patch_side_in(factor), patch_side_in(out));
  while (side >= 2 * cells) side /= 2;
  return side;
}

void choose_pairs(const ProductProblem& problem, ProductPlan& plan) {
  // With so many uses on average, nearly every cell has one.
  constexpr double kUsesOfAll = 3;
  if (problem.dtype == DType::kFloat64) return;
  const double out_density = density_of(problem.out);
  const double uses_of_a = out_density * density_of(problem.b) * static_cast<double>(plan.cols);
  const double uses_of_b = out_density * density_of(problem.a) * static_cast<double>(plan.rows);
  if (!problem.a.sparse && runs_are_rows(problem.a) && uses_of_a >= kUsesOfAll)
    plan.a_pairs = Pairing::kAlongInner;
  if (problem.b.sparse || uses_of_b < kUsesOfAll) return;
  if (!runs_are_rows(problem.b)) {
    plan.b_pairs = Pairing::kAlongInner;
  } else if (plan.patch_cols == 1) {
    plan.b_pairs = Pairing::kAcrossLines;
  }
}

/// Cuts tasks until the threads are evenly loaded. Each cut of the columns packs `a` once more, and each
/// cut of the rows `b`, so the cheaper one is taken.
void share_among_threads(const ProductProblem& problem, double a_density, double b_density,
                         ProductPlan& plan) {
  const int64_t stripes = ceil_div(plan.rows, kStripeRows);
  while (true) {
    const int64_t tasks = problem.batches * plan.tasks_per_matrix();
    if (8 * tasks >= 7 * round_up(tasks, plan.threads)) return;
    const bool can_cut_rows = plan.row_groups < stripes;
    const bool can_cut_cols = plan.panel_cols > greater(plan.patch_cols, 2);
    const double a_share = a_density * static_cast<double>(plan.rows) / static_cast<double>(plan.row_groups);
    if (can_cut_rows && (!can_cut_cols || problem.out.sparse || a_share >= b_density * plan.panel_cols)) {
      ++plan.row_groups;
    } else if (can_cut_cols) {
      plan.panel_cols = part_size(plan.cols, plan.panel_cols - 1, plan.panel_unit());
      plan.panels = ceil_div(plan.cols, plan.panel_cols);
    } else {
      return;
    }
  }
}

/// Tasks with a handful of blocks each are far from equal, so the threads need more of them.
void spread_few_blocks(const ProductProblem& problem, ProductPlan& plan) {
  constexpr int kFewBlocks = 8;
  constexpr int kTasksPerThread = 4;
  const int block_cells = problem.out.block_size() / kCellSide;
  while (problem.out.sparse && plan.threads > 1 &&
         plan.panel_cols >= 2 * greater(block_cells, plan.panel_unit())) {
    const int64_t tasks = problem.batches * plan.panels;
    if (tasks >= int64_t{kTasksPerThread} * plan.threads || problem.out.index.nnz() >= kFewBlocks * tasks)
      return;
    plan.panel_cols = part_size(plan.cols, plan.panel_cols / 2.0, plan.panel_unit());
    plan.panels = ceil_div(plan.cols, plan.panel_cols);
  }
}

/// The most output cells that any task holds at once.
int64_t most_sums(const ProductProblem& problem, const ProductPlan& plan) {
  const Operand& out = problem.out;
  if (plan.single_pass) return int64_t{plan.patch_rows} * plan.patch_cols;
  if (!out.sparse)
    return lesser(plan.rows, ceil_div(plan.rows, plan.stripe_step()) * kStripeRows) * plan.panel_cols;
  int64_t most = 0;
  for (int64_t number = 0; number < out.index.source_batches * plan.tasks_per_matrix(); ++number) {
    const ProductTask task = plan.task(number);
    const Matrix source{.first_row_line = task.batch * out.index.rows.lines};
    int64_t cells = 0;
    for (int64_t stripe = task.first_row; stripe < plan.rows; stripe += plan.stripe_step()) {
      for (int64_t row = stripe; row < lesser(stripe + kStripeRows, plan.rows); ++row) {
        cells += CellSet::of_row(out, source, row, task.first_col, task.cols).size();
      }
    }
    most = greater(most, cells);
  }
  return most;
}

/// The most cells of `b` that any panel holds in one slab.
int64_t most_panel_cells(const ProductProblem& problem, const ProductPlan& plan) {
  if (!problem.b.sparse) return int64_t{plan.panel_cols} * plan.slab_depth;
  const Operand columns = problem.b.transposed();
  const int64_t cols = ceil_div(problem.b.cols, kCellSide);
  int64_t most = 0;
  for (int64_t batch = 0; batch < columns.index.source_batches; ++batch) {
    const Matrix source{.first_row_line = batch * columns.index.rows.lines};
    for (int64_t panel = 0; panel < cols; panel += plan.panel_cols) {
      for (int64_t slab = 0; slab < plan.inner; slab += plan.slab_depth) {
        const auto depth = static_cast<int>(lesser<int64_t>(plan.slab_depth, plan.inner - slab));
        int64_t cells = 0;
        for (int64_t col = panel; col < lesser(panel + plan.panel_cols, cols); ++col) {
          cells += CellSet::of_row(columns, source, col, slab, depth).size();
        }
        most = greater(most, cells);
      }
    }
  }
  return most;
}

}  // namespace

double density_of(const Operand& operand) {
  if (!operand.sparse) return 1;
  const LayoutIndex& index = operand.index;
  return static_cast<double>(index.source_nnz) /
         (static_cast<double>(index.source_batches) * index.rows.lines * index.cols.lines);
}

ProductPlan plan_product(const ProductProblem& problem, const PackedKernel& kernel) {
  const double a_density = density_of(problem.a);
  const double b_density = density_of(problem.b);
  const double out_density = density_of(problem.out);
  const int cell_bytes = kCellElements * kernel.element_bytes;
  const int sum_bytes = kCellElements * greater(kernel.element_bytes, 4);

  ProductPlan plan = outline(problem);
  plan.kernel = kernel;
  plan.inner = round_up(plan.inner, kernel.depth);
  plan.patch_rows = lesser(patch_side(problem.a, problem.out, plan.rows), kernel.patch_rows);
  plan.patch_cols = patch_side(problem.b, problem.out, plan.cols);
  choose_pairs(problem, plan);
  plan.cell_bytes = cell_bytes;
  plan.sum_bytes = sum_bytes;
  // An even depth keeps pairs of cells, and the tiles that span them, in one slab.
  plan.slab_depth = part_size(plan.inner, kernel.chain_bytes / (cell_bytes * a_density * b_density), 2);
  plan.single_pass = plan.slab_depth >= plan.inner && problem.terms == 1;

  const double line_bytes = static_cast<double>(plan.slab_depth) * cell_bytes;
  const double column_bytes = b_density * line_bytes;
  const double cached_cols = (problem.b.sparse ? kSparsePanelBytes : kernel.panel_bytes) / column_bytes;
  const double uses_of_a = problem.out.block_size() == kCellSide ? kUsesOfAInSmallBlocks : kUsesOfA;
  const double wanted_cols = problem.out.sparse ? greater(cached_cols, uses_of_a / out_density) : cached_cols;
  plan.panel_cols =
      part_size(plan.cols, lesser(wanted_cols, kMaxPanelBytes / column_bytes), plan.panel_unit());
  plan.panels = ceil_div(plan.cols, plan.panel_cols);
  spread_few_blocks(problem, plan);

  const double out_cells = out_density * static_cast<double>(plan.rows) * static_cast<double>(plan.cols);
  const double panel_sums = out_cells * sum_bytes / static_cast<double>(plan.panels);
  plan.row_groups = plan.single_pass ? 1 : static_cast<int64_t>(panel_sums / kSumsBytes) + 1;

  share_among_threads(problem, a_density, b_density, plan);

  plan.a_offset = most_sums(problem, plan) * sum_bytes;
  plan.b_offset = plan.a_offset + int64_t{plan.patch_rows} * plan.slab_depth * cell_bytes;
  plan.scratch_bytes = plan.b_offset + most_panel_cells(problem, plan) * cell_bytes;
  return plan;
}

ProductPlan plan_in_place_product(const ProductProblem& problem) {
  ProductPlan plan = outline(problem);
  plan.row_groups = ceil_div(plan.rows, kStripeRows);
  const double column_bytes =
      density_of(problem.b) * static_cast<double>(plan.inner) * kCellElements * element_size(problem.dtype);
  const int64_t wanted_panels = plan.threads == 1 ? 1
                                                  : ceil_div(int64_t{kInPlaceTasksPerThread} * plan.threads,
                                                             problem.batches * plan.row_groups);
  plan.panel_cols = part_size(plan.cols, lesser(kInPlacePanelBytes / column_bytes,
                                                static_cast<double>(ceil_div(plan.cols, wanted_panels))));
  plan.panels = ceil_div(plan.cols, plan.panel_cols);
  return plan;
}

}  // namespace brickwork::cpu
