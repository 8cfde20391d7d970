// Arithmetic kernels want regular memory (see core/problems.h). Anything else goes through scratch, here.
#pragma once

#include <optional>

#include "brickwork/block_view.h"
#include "ops/call.h"

namespace brickwork {

class Staged {
 public:
  enum class Use : std::uint8_t { kRead, kWrite };
  /// Of a dense operand: whether its stride of 1 must lie along its rows.
  enum class Order : std::uint8_t { kEither, kByRows };

  /// Allocates scratch if the kernels cannot use `original` in place.
  Staged(const Call& call, const BlockView& original, Use use = Use::kRead, Order order = Order::kEither);

  /// For an input: fills the scratch, if any, and returns what the kernel should read.
  const BlockView& load() const;
  /// For an output: what the kernel should write. Call `store` after it.
  const BlockView& view() const { return view_; }
  void store() const;

 private:
  const Call& call_;
  BlockView view_;
  /// The original values, if they are staged.
  std::optional<TensorView> irregular_;
  Buffer scratch_;
};

}  // namespace brickwork
