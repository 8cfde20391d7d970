// Checks the type and the message of an error.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "brickwork/errors.h"

namespace brickwork::test {

template <class Expected = ArgumentError>
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view op,
                                 std::string_view fault) {
  try {
    call();
  } catch (const Expected& error) {
    const std::string_view message = error.what();
    if (message.starts_with(op) && message.find(fault) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace brickwork::test
