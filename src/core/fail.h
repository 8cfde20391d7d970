// Throwing errors whose message starts with the operation.
#pragma once

#include <sstream>
#include <string_view>

#include "brickwork/errors.h"

namespace brickwork {

template <class Exception = ArgumentError, class... Parts>
[[noreturn]] void fail(std::string_view op, const Parts&... parts) {
  std::ostringstream message;
  message << op << ": ";
  (message << ... << parts);
  throw Exception(message.str());
}

}  // namespace brickwork
