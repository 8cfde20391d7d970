// Copies and fills rectangles of elements of kBytes bytes, at any strides and alignment.
#pragma once

#include <cstddef>
#include <cstring>
#include <type_traits>

#include "cpu/vector.h"

namespace brickwork::cpu {

/// A corner of a rectangle. Strides are in bytes.
struct Corner {
  std::byte* data;
  int64_t row_stride;
  int64_t col_stride;

  Corner at(int64_t row, int64_t col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
};

constexpr int kCacheLine = 64;
/// The widest move that every processor has.
constexpr int kMoveBytes = 16;
using Move = Vector<unsigned char, kMoveBytes>;
/// From here on the C library's wider moves are worth a call.
constexpr int64_t kLongRunBytes = 1024;

BW_HOST_DEVICE void prefetch_run(const std::byte* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
}

template <int kBytes>
BW_HOST_DEVICE void copy_run(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes >= kLongRunBytes) {
    std::memcpy(to, from, bytes);
    return;
  }
  int64_t at = 0;
  for (; at + 2 * int64_t{kMoveBytes} <= bytes; at += 2 * int64_t{kMoveBytes}) {
    const auto first = load_bytes<Move>(from + at);
    const auto second = load_bytes<Move>(from + at + kMoveBytes);
    store_bytes(to + at, first);
    store_bytes(to + at + kMoveBytes, second);
  }
  if (at + kMoveBytes <= bytes) {
    std::memcpy(to + at, from + at, kMoveBytes);
    at += kMoveBytes;
  }
  for (; at < bytes; at += kBytes) std::memcpy(to + at, from + at, kBytes);
}

/// `fill` is the element, repeated.
template <int kBytes>
BW_HOST_DEVICE void fill_run(Move fill, std::byte* to, int64_t bytes) {
  int64_t at = 0;
#pragma GCC unroll 2
  for (; at + kMoveBytes <= bytes; at += kMoveBytes) store_bytes(to + at, fill);
  for (; at < bytes; at += kBytes) std::memcpy(to + at, &fill, kBytes);
}

template <int kBytes>
void fill_rectangle(Move fill, Corner to, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows && cols > 0; ++row) {
    if (to.col_stride == kBytes) {
      fill_run<kBytes>(fill, to.at(row, 0).data, cols * kBytes);
    } else {
      for (int64_t col = 0; col < cols; ++col) std::memcpy(to.at(row, col).data, &fill, kBytes);
    }
  }
}

template <int kBytes>
void copy_elements(Corner from, Corner to, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col)
      std::memcpy(to.at(row, col).data, from.at(row, col).data, kBytes);
  }
}

/// Prefetches runs of `bytes` bytes, `stride` apart, a cache line at a time.
struct LinePrefetcher {
  const std::byte* run;
  int64_t bytes;
  int64_t stride;
  int64_t offset = 0;

  BW_HOST_DEVICE void next() {
    prefetch_run(run + offset, kCacheLine);
    offset += kCacheLine;
    if (offset < bytes) return;
    offset = 0;
    run += stride;
  }
};

/// As many rows and columns as fill one move.
template <int kBytes>
BW_HOST_DEVICE void transpose_square(const std::byte* from, int64_t from_stride, std::byte* to,
                                     int64_t to_stride) {
  constexpr int kSide = kMoveBytes / kBytes;
  using Narrow = std::conditional_t<kBytes == 1, std::uint8_t, uint16_t>;
  using Wide = std::conditional_t<kBytes == 4, uint32_t, uint64_t>;
  using Line = Vector<std::conditional_t<kBytes <= 2, Narrow, Wide>, kSide>;
  Line square[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) square[i] = load_bytes<Line>(from + i * from_stride);
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) store_bytes(to + i * to_stride, square[i]);
}

/// `from` is contiguous down its columns, and `to` along its rows. Each cache line of `from` is used up at
/// once, since at strides that are powers of two L1 holds only a few.
template <int kBytes>
void copy_transposing(Corner from, Corner to, int64_t rows, int64_t cols, const std::byte* upcoming) {
  constexpr int kSide = kMoveBytes / kBytes;
  constexpr int kBandRows = kCacheLine / kBytes;
  const int64_t whole_rows = rows / kSide * kSide;
  const int64_t whole_cols = cols / kSide * kSide;
  LinePrefetcher next_source{upcoming, rows * kBytes, from.col_stride};
  LinePrefetcher next_target{to.at(kBandRows, 0).data, cols * kBytes, to.row_stride};
  for (int64_t band = 0; band < whole_rows; band += kBandRows) {
    const int64_t band_end = lesser(band + kBandRows, whole_rows);
    for (int64_t col = 0; col < whole_cols; col += kSide) {
      for (int line = 0; line < kSide; ++line) {
        next_source.next();
        next_target.next();
      }
      for (int64_t row = band; row < band_end; row += kSide) {
        transpose_square<kBytes>(from.data + row * kBytes + col * from.col_stride, from.col_stride,
                                 to.data + row * to.row_stride + col * kBytes, to.row_stride);
      }
    }
  }
  if (whole_cols < cols)
    copy_elements<kBytes>(from.at(0, whole_cols), to.at(0, whole_cols), whole_rows, cols - whole_cols);
  if (whole_rows < rows)
    copy_elements<kBytes>(from.at(whole_rows, 0), to.at(whole_rows, 0), rows - whole_rows, cols);
}

/// Prefetches a rectangle like `from` at `upcoming`, run by run: a burst of prefetches is mostly dropped.
template <int kBytes>
void copy_rectangle(Corner from, Corner to, int64_t rows, int64_t cols, const std::byte* upcoming) {
  if (to.col_stride == kBytes && from.col_stride == kBytes) {
    const auto copy_rows = [&](int64_t bytes) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows; ++row) {
        prefetch_run(upcoming + row * from.row_stride, bytes);
        copy_run<kBytes>(from.at(row, 0).data, to.at(row, 0).data, bytes);
      }
    };
    // The rows of small blocks are shorter than the loops that would copy them.
    if (cols == 16) {
      copy_rows(int64_t{16} * kBytes);
    } else if (cols == 32) {
      copy_rows(int64_t{32} * kBytes);
    } else {
      copy_rows(cols * kBytes);
    }
    return;
  }
  if constexpr (kBytes < kMoveBytes) {
    if (to.col_stride == kBytes && from.row_stride == kBytes) {
      copy_transposing<kBytes>(from, to, rows, cols, upcoming);
      return;
    }
  }
  copy_elements<kBytes>(from, to, rows, cols);
}

}  // namespace brickwork::cpu
