// Walks the inner axis for one output tile, visiting only the blocks where both sides store something.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm80/product.h"

namespace brickwork::cuda::sm80 {

/// Lanes per side: lane `side * kSideLanes + i` follows band i of that side, a band being kCell rows.
constexpr int kSideLanes = 8;

/// Every warp keeps its own copy, so the walk needs no shared memory and no barrier.
template <int kCell>
class InnerWalk {
 public:
  /// The current step covers the inner positions from `k` to `k + kCell`.
  int64_t k = 0;
  /// A bit per lane: its band has a block here.
  uint32_t present = 0;
  /// The offset of this lane's band at `k`.
  int64_t offset = 0;

  /// `row` is the first of this lane's band, and `wanted` says that the output needs it.
  __device__ InnerWalk(const ProductParams& p, uint32_t batch, int64_t row, bool wanted)
      : p_(p),
        side_(p.sides[lane_id() / kSideLanes % 2]),
        row_(row),
        wanted_(wanted),
        term_(batch * p.terms - 1) {
    terms_left_ = p.terms;
    first_cell_ = cells();
  }

  /// Moves to the next step. At the end, `present` stays 0.
  __device__ void advance() {
    k += kCell;
    if (present != 0 && (k & ((1 << p_.block_shift) - 1)) != 0 && k < p_.sides[0].cols) {
      offset += kCell * side_.col_stride;
      return;
    }
    present = 0;
    while (shared_cells_ == 0) {
      if (!load_next_word()) return;
    }
    const int bit = lowest_bit(shared_cells_);
    shared_cells_ &= shared_cells_ - 1;
    k = int64_t{first_cell_ + bit} << p_.block_shift;
    present = __ballot_sync(kAllLanes, word_.has(bit));
    if (!word_.has(bit)) return;
    if (side_.sparse) {
      offset = origin_ + side_.position_of({}, word_.entry(bit)) * side_.block_stride;
    } else {
      offset = origin_ + k * side_.col_stride;
    }
  }

 private:
  __device__ int32_t cells() const {
    return static_cast<int32_t>(((p_.sides[0].cols - 1) >> p_.block_shift) + 1);
  }

  __device__ bool load_next_word() {
    if (first_cell_ + kWordBits >= cells()) {
      if (terms_left_ == 0) return false;
      --terms_left_;
      first_cell_ = 0;
      const Matrix matrix = side_.matrix(++term_);
      line_ = static_cast<int32_t>(matrix.first_row_line + (row_ >> p_.block_shift));
      origin_ = side_.sparse ? side_.offset_in_block(matrix.shift, row_, 0)
                             : matrix.offset + row_ * side_.row_stride;
    } else {
      first_cell_ += kWordBits;
    }
    word_ = {};
    if (wanted_) {
      word_ = side_.sparse ? side_.index.rows.word(line_, first_cell_ / kWordBits)
                           : MaskWord{low_bits(cells() - first_cell_), 0};
    }
    const bool is_left = lane_id() < kSideLanes;
    shared_cells_ = __reduce_or_sync(kAllLanes, is_left ? word_.bits : 0) &
                    __reduce_or_sync(kAllLanes, is_left ? 0 : word_.bits);
    return true;
  }

  const ProductParams& p_;
  const Operand& side_;
  int64_t row_;
  bool wanted_;
  int64_t term_;
  int64_t terms_left_;
  int32_t line_ = 0;
  int64_t origin_ = 0;
  int32_t first_cell_;
  MaskWord word_{};
  /// The cells of the current word that are still to be visited.
  uint32_t shared_cells_ = 0;
};

}  // namespace brickwork::cuda::sm80
