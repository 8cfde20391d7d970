// Gather, scatter and the layout that a scatter needs.
#include "brickwork/indexed.h"

#include "core/value_sources.h"
#include "ops/checks.h"
#include "ops/layout_builder.h"
#include "ops/staging.h"

namespace brickwork {
namespace {

/// The checked index of one call into a tensor of `shape`.
class Indexing {
 public:
  IndexedProblem problem;

  Indexing(const Call& call, const BlockView& index, int axis, const Dims& shape, bool check_indices)
      : call_(call), axis_(check(call, index, axis, shape)), index_(call, index) {
    const LayoutView& layout = Checks(call.op).stored_layout("index", index);
    problem.index = make_operand(index_.load(), {layout.batch()});
    problem.wide_index = index.values.dtype == DType::kInt64;
    problem.extent = shape[axis_];
    Dims batch = batch_of(shape);
    const Dims strides = contiguous_strides(batch);
    if (axis_ < batch.rank()) {
      problem.axis = IndexedAxis::kBatch;
      problem.batch_step = strides[axis_];
      batch[axis_] = 1;
    } else {
      problem.axis = axis_ == batch.rank() ? IndexedAxis::kRows : IndexedAxis::kCols;
    }
    problem.table_batch = BatchSpace{layout.batch()}.map(batch, strides);

    call.dispatch([](auto&) {}, [&](auto& on) { check_indices = check_indices && !cuda::is_capturing(on); });
    if (!check_indices || layout.nnz() == 0) return;
    bad_ = call.allocate(sizeof(BadIndex));
    problem.bad = static_cast<BadIndex*>(bad_.get());
    call.clear(problem.bad, sizeof(BadIndex));
  }

  void set_values(const BlockView& table, const BlockView& elements) {
    problem.table = make_operand(table, {batch_of(table.shape())});
    problem.elements = elements.values.data;
    problem.dtype = elements.values.dtype;
  }

  /// Waits for the device if indices are checked.
  void throw_if_out_of_range() const {
    if (problem.bad == nullptr) return;
    if (const BadIndex bad = call_.read(problem.bad); bad.found != 0) {
      fail<IndexError>(call_.op, "index holds ", bad.value, ", expected at least 0 and less than ",
                       problem.extent, ", the size of dimension ", axis_);
    }
  }

 private:
  static int check(const Call& call, const BlockView& index, int axis, const Dims& shape) {
    const Checks check(call.op);
    check.operand("index", index);
    check.index_dtype("index", index.values.dtype);
    check.same("device", "index", index.values.device, "the indexed tensor", call.device);
    const Dims own = index.shape();
    check.same("rank", "index", own.rank(), "the indexed tensor", shape.rank());
    const int indexed = check.axis(axis, shape);
    for (int other = 0; other < shape.rank(); ++other) {
      if (other != indexed && own[other] > shape[other]) {
        fail(call.op, "index has shape ", own, ", expected at most ", shape[other], " in dimension ", other,
             " to fit the indexed shape ", shape);
      }
    }
    return indexed;
  }

  const Call& call_;
  int axis_;
  Staged index_;
  Buffer bad_;
};

}  // namespace

void gather(const BlockView& x, int axis, const BlockView& index, const TensorView& out, bool check_indices,
            const Context& context) {
  const Call call("gather", x.values.device, context);
  const Checks check(call.op);
  const LayoutView& layout = check.stored_layout("values", x);
  const LayoutView& index_layout = check.stored_layout("index", index);
  check.operand("values", x);
  Indexing indexing(call, index, axis, layout.shape, check_indices);
  check.output("out", {out, index_layout});
  check.alike("out", out, "values", x.values);
  if (index_layout.nnz() == 0) return;

  const Staged staged_values(call, x);
  const Staged staged_out(call, {out, index_layout}, Staged::Use::kWrite);
  indexing.set_values(staged_values.load(), staged_out.view());
  call.dispatch([&](auto& on) { cpu::gather(on, indexing.problem); },
                [&](auto& on) { cuda::gather(on, indexing.problem); });
  staged_out.store();
  indexing.throw_if_out_of_range();
}

void scatter(ScatterMode mode, const TensorView& values, int axis, const BlockView& index,
             const BlockView& out, bool check_indices, const Context& context) {
  const Call call("scatter", values.device, context);
  const Checks check(call.op);
  const LayoutView& index_layout = check.stored_layout("index", index);
  const LayoutView& out_layout = check.stored_layout("out", out);
  check.operand("values", {values, index_layout});
  check.output("out", out);
  check.alike("out", out.values, "values", values);
  if (mode == ScatterMode::kMax && values.dtype > DType::kFloat64) {
    fail(call.op, "values has dtype ", values.dtype, ", expected a real one for a maximum");
  }
  Indexing indexing(call, index, axis, out_layout.shape, check_indices);

  const Staged staged_values(call, {values, index_layout});
  const Staged staged_out(call, out, Staged::Use::kWrite);
  indexing.set_values(staged_out.view(), staged_values.load());
  if (index_layout.nnz() == 0) {
    call.clear(indexing.problem.table.data, out.values.shape.product() * element_size(values.dtype));
  } else {
    call.dispatch([&](auto& on) { cpu::scatter(on, on.cpu_tier(), indexing.problem, mode); },
                  [&](auto& on) { cuda::scatter(on, indexing.problem, mode); });
  }
  staged_out.store();
  indexing.throw_if_out_of_range();
}

Layout Layout::from_indices(const BlockView& index, int axis, const Dims& shape, const Context& context) {
  const Call call("Layout.from_indices", index.values.device, context);
  const LayoutView& index_layout = Checks(call.op).stored_layout("index", index);
  const Indexing indexing(call, index, axis, shape, true);
  LayoutBuilder builder(call, shape, index_layout.block_size);
  builder.clear();
  call.for_each(MarkIndexed::Run::count(indexing.problem.index, 0),
                MarkIndexed{builder.index().rows, indexing.problem});
  indexing.throw_if_out_of_range();
  return builder.finish();
}

}  // namespace brickwork
