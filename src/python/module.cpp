// The module brickwork._C: its errors and what it says about kernel tiers.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace brickwork::python {
namespace {

/// Any other brickwork::Error is a std::runtime_error, which nanobind turns into RuntimeError.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  }
}

void bind_tiers(nb::module_& module) {
  module.def("version", &version);
  module.def("built_tiers",
             [](bool cuda) { return built_tiers(cuda ? DeviceType::kCuda : DeviceType::kCpu); });
  module.def("available_tiers",
             [](nb::handle device) { return available_tiers(Reader("info").device(device)); });
  module.def("active_tier", [](nb::handle device) { return active_tier(Reader("info").device(device)); });
  module.def("force_tiers", &force_tiers);
}

}  // namespace
}  // namespace brickwork::python

NB_MODULE(_C, module) {
  namespace python = brickwork::python;
  python::import_torch();
  nanobind::register_exception_translator(python::translate);
  python::bind_tiers(module);
  python::bind_layouts(module);
  python::bind_patterns(module);
  python::bind_operations(module);
  python::bind_rearrangements(module);
  python::bind_indexed_access(module);
  python::bind_attention(module);
}
