// What an operation needs from its caller: a stream, memory and numerical settings.
#pragma once

#include <cstddef>
#include <memory>

#include "brickwork/types.h"

namespace brickwork {

/// Memory on some device, released with its last reference.
using Buffer = std::shared_ptr<void>;

/// The source of scratch and of the memory that Tensor, Layout and Pattern own.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Returns memory aligned to 64 bytes, or throws. An operation drops its scratch as soon as its
  /// kernels are queued, so GPU memory must be reused only in the order of `stream`.
  virtual Buffer allocate(std::size_t bytes, Device device, void* stream) = 0;
};

/// The last argument of all that allocates or runs a kernel.
struct Context {
  /// The cudaStream_t to queue work on. CPU operations ignore it and return when done.
  void* stream = nullptr;
  /// Null selects the heap and CUDA's stream-ordered pool.
  Allocator* allocator = nullptr;
  /// Lets float32 products on a GPU round their inputs to TF32.
  bool allow_tf32 = false;
  /// On a GPU, makes `scatter` and attention's gradients of q and of a shared bias give the same bits on
  /// every run, as all else always does.
  bool deterministic = false;
};

}  // namespace brickwork
