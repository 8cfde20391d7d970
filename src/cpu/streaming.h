// Stores that bypass the caches, so that the lines of a large output are not fetched only to be overwritten.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/operand.h"
#include "cpu/rectangles.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace brickwork::cpu {

/// Whether a sparse output is large enough to stream, and aligned for it.
inline bool should_stream(const Operand& out, int element_bytes) {
  constexpr int64_t kStreamingBytes = 8 << 20;
  return out.index.nnz() * out.block_size() * out.block_size() * element_bytes >= kStreamingBytes &&
         (reinterpret_cast<std::uintptr_t>(out.data) | out.block_stride * element_bytes) % kMoveBytes == 0;
}

/// Copies kMoveBytes.
template <bool kStreams>
BW_HOST_DEVICE void copy_piece(const std::byte* from, std::byte* to) {
#ifdef __SSE2__
  if constexpr (kStreams) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    return;
  }
#endif
  std::memcpy(to, from, kMoveBytes);
}

/// Must follow a task's last streaming store.
inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace brickwork::cpu
