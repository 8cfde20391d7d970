// The groups of functions in brickwork._C. python/brickwork/_C.pyi lists their signatures.
#pragma once

#include "python/convert.h"

namespace brickwork::python {

void bind_layouts(nb::module_& module);
void bind_patterns(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_rearrangements(nb::module_& module);
void bind_indexed_access(nb::module_& module);
void bind_attention(nb::module_& module);

/// Runs a builder of a Layout or a Pattern, and returns the parts of its result.
template <class Builder>
nb::tuple build_on(Device device, const Builder& builder) {
  return parts_of(run_on(device, builder));
}

}  // namespace brickwork::python
