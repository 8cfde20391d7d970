// Where one call of an operation runs, and where its scratch comes from.
#pragma once

#include <cstddef>

#include "brickwork/context.h"

namespace brickwork {

struct Queue {
  /// Starts every error message.
  const char* op;
  Device device;
  /// Its allocator is never null.
  Context context;

  Buffer allocate(std::size_t bytes) const {
    return context.allocator->allocate(bytes, device, context.stream);
  }
};

}  // namespace brickwork
