// How a product is cut into tasks. All sizes count cells (see cell_set.h).
//
// A task owns `panel_cols` columns of one output matrix, and every `row_groups`-th stripe of its rows. If it
// packs its factors, it sweeps the inner axis in slabs. Each element is one running sum in the order of the
// inner axis, so the plan has no effect on the result.
#pragma once

#include "core/problems.h"
#include "cpu/cell_set.h"

namespace brickwork::cpu {

/// Neighbouring rows share cache lines and blocks, so they go to tasks in stripes.
constexpr int kStripeRows = 4;
/// The kernels that read in place are compiled for each block size up to this one.
constexpr int kMaxInPlaceBlock = 128;

/// What a tier's kernel for packed cells asks of the plan.
struct PackedKernel {
  static constexpr int kMaxLinks = 64;

  /// Of an element of `a` or `b` once packed.
  int element_bytes = 0;
  /// The cells along the inner axis that one instruction multiplies.
  int depth = 1;
  /// The most rows of a patch, and links of a chain.
  int patch_rows = 1;
  int most_links = 0;
  /// The cell products from a prefetch to its use.
  int lead_products = 0;
  /// What the chains of a slab should take of one row of `a`, and what a panel of `b` should fill.
  int chain_bytes = 0;
  int panel_bytes = 0;
};

/// A run of a cell is a cache line or half of one, and memory serves two neighbours faster than each alone.
/// So if both cells will be needed, they are packed together.
enum class Pairing : std::uint8_t { kNone, kAlongInner, kAcrossLines };

/// The part of the output that one task owns.
struct ProductTask {
  int64_t batch;
  int64_t first_row;
  int64_t first_col;
  int cols;
};

struct ProductPlan {
  /// Of the output, with the padding of its edge blocks.
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t inner = 0;

  PackedKernel kernel;
  /// Powers of two, which divide a stripe and a panel.
  int patch_rows = 1;
  int patch_cols = 1;
  Pairing a_pairs = Pairing::kNone;
  Pairing b_pairs = Pairing::kNone;
  int panel_cols = 0;
  int slab_depth = 0;
  int64_t panels = 0;
  int64_t row_groups = 0;
  /// With one slab and one term, a patch's sums are final at once and the next patch reuses their memory.
  bool single_pass = false;

  int threads = 1;
  /// Of one packed cell, and of one cell of sums.
  int cell_bytes = 0;
  int sum_bytes = 0;
  /// A task's scratch holds its sums, then a patch's rows of `a`, then a panel of `b`. In bytes.
  int64_t a_offset = 0;
  int64_t b_offset = 0;
  int64_t scratch_bytes = 0;

  BW_HOST_DEVICE int64_t tasks_per_matrix() const { return panels * row_groups; }
  BW_HOST_DEVICE int panel_unit() const { return b_pairs == Pairing::kAcrossLines ? 2 : patch_cols; }
  BW_HOST_DEVICE int64_t stripe_step() const { return row_groups * kStripeRows; }

  BW_HOST_DEVICE ProductTask task(int64_t number) const {
    const int64_t batch = number / tasks_per_matrix();
    const int64_t local = number % tasks_per_matrix();
    const int64_t first_col = local / row_groups * panel_cols;
    return {batch, local % row_groups * kStripeRows, first_col,
            static_cast<int>(lesser<int64_t>(panel_cols, cols - first_col))};
  }
};

/// The share of the blocks that are stored.
double density_of(const Operand& operand);

ProductPlan plan_product(const ProductProblem& problem, const PackedKernel& kernel);

/// For a product that packs nothing. Each task has one stripe, and there are neither slabs nor scratch.
ProductPlan plan_in_place_product(const ProductProblem& problem);

}  // namespace brickwork::cpu
