// Gather and scatter. Each takes its output first.
#include "python/bindings.h"

namespace brickwork::python {
namespace {

constexpr Choice<ScatterMode> kModes[] = {
    {"sum", ScatterMode::kSum}, {"max", ScatterMode::kMax}, {"overwrite", ScatterMode::kOverwrite}};

void call_gather(nb::handle out, nb::handle values, nb::handle layout, nb::handle index,
                 nb::handle index_layout, int axis, bool check) {
  const Reader read("gather", Reader::Use::kMovement);
  const TensorView table = read.tensor("values", values);
  const LayoutView table_blocks = read.layout(layout);
  const TensorView places = read.tensor("index", index);
  const LayoutView place_blocks = read.layout(index_layout);
  const TensorView result = read.tensor("out", out);
  run_on(table.device, [&](const Context& on) {
    gather(table, table_blocks, axis, places, place_blocks, result, check, on);
  });
}

void call_scatter(nb::handle out, nb::handle values, nb::handle out_layout, nb::handle index,
                  nb::handle index_layout, int axis, bool check, const char* mode_name, bool deterministic) {
  const ScatterMode mode = Reader("scatter").choice("reduce", mode_name, kModes);
  const Reader read("scatter",
                    mode == ScatterMode::kOverwrite ? Reader::Use::kMovement : Reader::Use::kArithmetic);
  const TensorView sent = read.tensor("values", values);
  const TensorView places = read.tensor("index", index);
  const LayoutView place_blocks = read.layout(index_layout);
  const TensorView table = read.tensor("out", out);
  const LayoutView table_blocks = read.layout(out_layout);
  run_on(sent.device, [&](Context on) {
    on.deterministic = deterministic;
    scatter(mode, sent, axis, places, place_blocks, table, table_blocks, check, on);
  });
}

}  // namespace

void bind_indexed_access(nb::module_& module) {
  module.def("gather", &call_gather);
  module.def("scatter", &call_scatter);
}

}  // namespace brickwork::python
