// Building, combining and reading patterns.
#include "python/bindings.h"

namespace brickwork::python {
namespace {

nb::tuple causal(std::int64_t tokens, int block_size, nb::handle device) {
  const Device place = Reader("patterns.causal").device(device);
  return build_on(place, [&](const Context& on) { return Pattern::causal(tokens, block_size, place, on); });
}

nb::tuple window(std::int64_t tokens, int block_size, std::int64_t size, nb::handle device) {
  const Device place = Reader("patterns.window").device(device);
  return build_on(place,
                  [&](const Context& on) { return Pattern::window(tokens, block_size, size, place, on); });
}

nb::tuple global_tokens(std::int64_t tokens, int block_size, std::int64_t count, nb::handle device) {
  const Device place = Reader("patterns.global_tokens").device(device);
  return build_on(
      place, [&](const Context& on) { return Pattern::global_tokens(tokens, block_size, count, place, on); });
}

nb::tuple strided(std::int64_t tokens, int block_size, std::int64_t stride, nb::handle device) {
  const Device place = Reader("patterns.strided").device(device);
  return build_on(place,
                  [&](const Context& on) { return Pattern::strided(tokens, block_size, stride, place, on); });
}

nb::tuple documents(nb::handle ids, int block_size) {
  const TensorView view = Reader("patterns.documents").tensor("ids", ids);
  return build_on(view.device, [&](const Context& on) { return Pattern::documents(view, block_size, on); });
}

nb::tuple from_strips(nb::handle make_strip, nb::handle shape, int block_size, nb::handle device) {
  const Reader read("patterns.from_mask_mod");
  const Dims sizes = read.dims(shape);
  const Device place = read.device(device);
  nb::object latest;
  const auto view_strip = [&](const MaskStrip& strip) {
    const nb::gil_scoped_acquire gil;
    latest.reset();
    latest = make_strip(strip.first_matrix, strip.matrices, strip.first_row, strip.rows);
    return read.tensor("mask", latest);
  };
  return build_on(place, [&](const Context& on) {
    return Pattern::from_strips(view_strip, sizes, block_size, place, on);
  });
}

nb::tuple from_mask(nb::handle mask, int block_size) {
  const TensorView view = Reader("patterns.from_mask").tensor("mask", mask);
  return build_on(view.device, [&](const Context& on) { return Pattern::from_mask(view, block_size, on); });
}

template <Pattern (*kFunction)(const PatternView&, const PatternView&, const Context&)>
nb::tuple combine(nb::handle a, nb::handle b) {
  const Reader read("Pattern");
  const PatternView left = read.pattern(a);
  const PatternView right = read.pattern(b);
  return build_on(left.layout.device, [&](const Context& on) { return kFunction(left, right, on); });
}

void fill_mask(nb::handle out, nb::handle pattern) {
  const Reader read("Pattern.to_mask");
  const PatternView view = read.pattern(pattern);
  const TensorView mask = read.tensor("mask", out);
  run_on(view.layout.device, [&](const Context& on) { write_mask(view, mask, on); });
}

}  // namespace

void bind_patterns(nb::module_& module) {
  module.def("pattern_causal", &causal);
  module.def("pattern_window", &window);
  module.def("pattern_global_tokens", &global_tokens);
  module.def("pattern_strided", &strided);
  module.def("pattern_documents", &documents);
  module.def("pattern_from_strips", &from_strips);
  module.def("pattern_from_mask", &from_mask);
  module.def("pattern_union", &combine<unite>);
  module.def("pattern_intersection", &combine<intersect>);
  module.def("write_mask", &fill_mask);
}

}  // namespace brickwork::python
