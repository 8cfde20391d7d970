// Hands out pieces of one allocation, as each costs microseconds.
#pragma once

#include <utility>

#include "core/arithmetic.h"

namespace brickwork::cuda {

/// Without memory it only adds up the sizes.
class Carver {
 public:
  explicit Carver(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    constexpr int kCacheLineBytes = 128;
    const int64_t offset = std::exchange(bytes_, bytes_ + round_up(count * sizeof(T), kCacheLineBytes));
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

}  // namespace brickwork::cuda
