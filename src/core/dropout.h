// Which attention weights dropout keeps: a hash of the seed and the place, so that no mask is stored and
// every kernel, whichever way it walks, finds the same one.
#pragma once

#include "core/arithmetic.h"

namespace brickwork {

struct Dropout {
  bool active = false;
  /// A weight is kept if its hash is at least this, and is then multiplied by `factor`.
  uint32_t threshold = 0;
  double factor = 1.0;
  uint64_t seed = 0;
  const int64_t* seed_offset = nullptr;

  /// `matrix` is batch * heads + head.
  BW_HOST_DEVICE uint64_t matrix_key(int64_t matrix) const {
    const uint64_t offset = seed_offset == nullptr ? 0 : static_cast<uint64_t>(*seed_offset);
    return mix(mix(seed + offset) + static_cast<uint64_t>(matrix));
  }

  BW_HOST_DEVICE static uint32_t query_key(uint64_t matrix_key, int32_t query) {
    return token_key(static_cast<uint32_t>(matrix_key), query);
  }
  BW_HOST_DEVICE static uint32_t key_key(uint64_t matrix_key, int32_t key) {
    return token_key(static_cast<uint32_t>(matrix_key >> 32), key);
  }

  /// The hash of a pair is `scramble(query_key + key_key)`. `Word` is uint32_t or a vector of it.
  template <class Word>
  BW_HOST_DEVICE static Word scramble(Word x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    return (x ^ (x >> 15)) * 0x846ca68bU;
  }

  BW_HOST_DEVICE bool keeps(uint32_t query_key, uint32_t key_key) const {
    return scramble(query_key + key_key) >= threshold;
  }

 private:
  BW_HOST_DEVICE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30) ^ 0x9e3779b97f4a7c15ULL) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  /// One-to-one in `token`, so no two rows of a matrix share a mask.
  BW_HOST_DEVICE static uint32_t token_key(uint32_t key, int32_t token) {
    const uint32_t x = scramble(static_cast<uint32_t>(token) * 0x9e3779b9U + key);
    return x ^ (x >> 16) ^ key;
  }
};

}  // namespace brickwork
