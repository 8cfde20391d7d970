// Integer helpers for host and device code.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define BW_HOST_DEVICE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker cannot hand baseline code a copy compiled for a wider CPU tier.
#define BW_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace brickwork {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

template <class T>
BW_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
BW_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
BW_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

BW_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BW_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

BW_HOST_DEVICE int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

/// The index of the lowest set bit, which is the logarithm of a power of two. `bits` must not be 0.
BW_HOST_DEVICE int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

/// A word with its lowest `count` bits set; `count` may lie outside 0 to 32.
BW_HOST_DEVICE constexpr uint32_t low_bits(int64_t count) {
  if (count <= 0) return 0;
  return count >= 32 ? ~0U : (1U << count) - 1;
}

/// Sets bits in a word that other threads may be setting bits in.
BW_HOST_DEVICE void set_bits_atomically(uint32_t& word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  if ((*static_cast<volatile uint32_t*>(&word) & bits) != bits) atomicOr(&word, bits);
#else
  if ((__atomic_load_n(&word, __ATOMIC_RELAXED) & bits) != bits)
    __atomic_fetch_or(&word, bits, __ATOMIC_RELAXED);
#endif
}

/// Writes a word that other threads may be writing too.
BW_HOST_DEVICE void store_atomically(int64_t& word, int64_t value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile int64_t*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_RELAXED);
#endif
}

}  // namespace brickwork
