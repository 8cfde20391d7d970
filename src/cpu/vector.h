// Vector types of any width, and transposition in registers. Always inlined, so every tier may use it.
#pragma once

#include <cstddef>
#include <utility>

#include "core/arithmetic.h"

namespace brickwork::cpu {

template <class T, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

/// Unlike memcpy, this keeps the type, and with it GCC keeps a vector in one register.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <class V>
BW_HOST_DEVICE V load_bytes(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}
template <class V>
BW_HOST_DEVICE void store_bytes(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

/// Within each group of kGroup lanes, alternates chunks of kChunk lanes from one half of `a` and of `b`.
template <int kGroup, int kChunk, int kHalf, class V, int... kLane>
BW_HOST_DEVICE V zip(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(
      a, b,
      (kLane / kChunk % 2 * static_cast<int>(sizeof...(kLane)) + kLane / kGroup * kGroup +
       kHalf * kGroup / 2 + kLane % kGroup / (2 * kChunk) * kChunk + kLane % kChunk)...);
}

/// Transposes every square of chunks that spans kGroup lanes of kGroup / kChunk rows, kChunk rows apart.
template <int kGroup, int kChunk, class V, int kLanes>
BW_HOST_DEVICE void transpose_chunks(V (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (int span = kChunk; span < kGroup; span *= 2) {
    V zipped[kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      const int from = row / kGroup * kGroup + row % kGroup / (2 * kChunk) * kChunk + row % kChunk;
      const V a = rows[from];
      const V b = rows[from + kGroup / 2];
      zipped[row] =
          row / kChunk % 2 == 0 ? zip<kGroup, kChunk, 0>(a, b, kAll) : zip<kGroup, kChunk, 1>(a, b, kAll);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
}

/// Inside 16-byte groups first and then between them, as x86 has one instruction for each such step.
template <class V, int kLanes>
BW_HOST_DEVICE void transpose(V (&rows)[kLanes]) {
  constexpr int kGroup = kLanes * 16 / sizeof(V);
  if constexpr (kGroup > 1) transpose_chunks<kGroup, 1>(rows);
  if constexpr (kLanes > kGroup) transpose_chunks<kLanes, kGroup>(rows);
}

}  // namespace brickwork::cpu
