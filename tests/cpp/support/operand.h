// An operand in any storage that the library accepts, mirrored on the host.
//
// Its memory starts with all bits set, which is NaN in every float dtype. So are its padding, the gaps that
// its strides leave and a margin at each end, until something writes there.
#pragma once

#include <optional>
#include <vector>

#include "support/grid.h"
#include "support/mismatches.h"

namespace brickwork::test {

enum class Memory : std::uint8_t {
  kContiguous,
  /// Rows start at multiples of 16 elements, with gaps between them.
  kPitched,
  /// Contiguous from an odd element on.
  kMisaligned,
  /// Every second element of every axis.
  kStrided,
  /// The last two axes are swapped in the strides.
  kColumnMajor,
  /// All strides are negative.
  kReversed,
  /// The first axis has a stride of 0. For inputs only, as are the rest.
  kRepeated,
  /// All strides are 0.
  kOneElement,
  /// The stride between rows is 0, or that between columns.
  kOneRow,
  kOneColumn,
};

struct Storage {
  /// 0 is dense.
  int block = 0;
  /// The operand is the transpose of what is stored.
  bool transposed = false;
  double density = 0.5;
  Memory memory = Memory::kContiguous;
  /// Chooses the blocks of the operand, after transposition. Without it they are random, and the last is
  /// stored.
  Grid::Rule blocks;
  /// The layout is built for this batch and then expanded.
  std::optional<Dims> source_batch;
};

std::ostream& operator<<(std::ostream& out, const Storage& storage);

/// Elements of a batch of matrices in row-major order.
using Values = std::vector<double>;

/// What an output should hold.
struct Expected {
  Values values;
  Values tolerances;
};

class Operand {
 public:
  Operand(const Dims& shape, DType dtype, const Storage& storage, Device device, Random& random);
  /// Fresh memory in the same layout.
  Operand alike(Memory memory, std::optional<DType> dtype = {}) const;

  const Dims& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  int64_t index(const Place& place) const { return (place.matrix * rows_ + place.row) * cols_ + place.col; }
  bool is_padding(const Place& place) const { return place.row >= rows_ || place.col >= cols_; }
  bool has(const Place& place) const {
    return !grid_ || grid_->at(place.matrix, place.row >> block_shift_, place.col >> block_shift_);
  }

  /// Calls `visit(place, address)` for every element of the host's copy, padding included.
  template <class Visit>
  void for_each(const Visit& visit) {
    for (const Run& run : runs_) visit_run(run, run_length_, visit);
  }

  /// The same without the padding.
  template <class Visit>
  void for_each_inside(const Visit& visit) {
    for (const Run& run : runs_) {
      const int64_t left = storage_.transposed ? rows_ - run.first.row : cols_ - run.first.col;
      if (!is_padding(run.first)) visit_run(run, std::min(left, run_length_), visit);
    }
  }

  /// Stores about `value(place)` outside the padding and uploads it. Returns what was stored, 0 where absent.
  template <class Value>
  Values fill(const Value& value) {
    for_each_inside([&](const Place& place, std::byte* address) { encode(dtype_, value(place), address); });
    upload();
    return values();
  }
  Values values();

  void upload() { memory_ = host_.to(device_); }
  void download() { host_ = memory_.to(Device::cpu()); }
  BlockView view() const;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): throwing for a dense operand is the check.
  const Layout& layout() const { return layout_.value(); }

  /// Downloads and compares. NaN and infinities must match, and the padding must be zero.
  testing::AssertionResult holds(const Expected& expected);
  /// Whether the host's copy is unwritten outside its elements, which this overwrites.
  testing::AssertionResult surroundings_untouched();

 private:
  /// One row of the stored values. The offset counts bytes.
  struct Run {
    Place first;
    int64_t offset;
  };

  template <class Visit>
  void visit_run(const Run& run, int64_t length, const Visit& visit) {
    Place place = run.first;
    int64_t& along = storage_.transposed ? place.row : place.col;
    std::byte* address = host_.data<std::byte>() + run.offset;
    for (int64_t i = 0; i < length; ++i, ++along, address += run_step_) visit(place, address);
  }

  void build_layout(Random& random);
  void allocate();
  void list_runs();

  Dims shape_;
  int64_t rows_;
  int64_t cols_;
  DType dtype_;
  Storage storage_;
  Device device_;
  int block_shift_ = 0;
  /// The operand's blocks; `layout_` is that of what is stored.
  std::optional<Grid> grid_;
  std::optional<Layout> layout_;

  Dims stored_shape_;
  Dims strides_;
  int64_t origin_ = 0;
  Tensor host_{{0}, DType::kUInt8};
  Tensor memory_ = host_;
  std::vector<Run> runs_;
  int64_t run_length_ = 0;
  int64_t run_step_ = 0;
};

}  // namespace brickwork::test
