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

/// The widest move that every processor has.
constexpr int kMoveBytes = 16;
using Move = Vector<unsigned char, kMoveBytes>;
/// From here on the C library's wider moves are worth a call.
constexpr int64_t kLongRunBytes = 1024;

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

/// `from` is contiguous down its columns, and `to` along its rows.
template <int kBytes>
void copy_transposing(Corner from, Corner to, int64_t rows, int64_t cols) {
  constexpr int kSide = kMoveBytes / kBytes;
  using Narrow = std::conditional_t<kBytes == 1, std::uint8_t, uint16_t>;
  using Wide = std::conditional_t<kBytes == 4, uint32_t, uint64_t>;
  using Line = Vector<std::conditional_t<kBytes <= 2, Narrow, Wide>, kSide>;
  const int64_t whole_rows = rows / kSide * kSide;
  const int64_t whole_cols = cols / kSide * kSide;
  for (int64_t row = 0; row < whole_rows; row += kSide) {
    for (int64_t col = 0; col < whole_cols; col += kSide) {
      const std::byte* source = from.data + row * kBytes + col * from.col_stride;
      std::byte* target = to.data + row * to.row_stride + col * kBytes;
      Line square[kSide];
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) square[i] = load_bytes<Line>(source + i * from.col_stride);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) store_bytes(target + i * to.row_stride, square[i]);
    }
  }
  if (whole_cols < cols)
    copy_elements<kBytes>(from.at(0, whole_cols), to.at(0, whole_cols), whole_rows, cols - whole_cols);
  if (whole_rows < rows)
    copy_elements<kBytes>(from.at(whole_rows, 0), to.at(whole_rows, 0), rows - whole_rows, cols);
}

template <int kBytes>
void copy_rectangle(Corner from, Corner to, int64_t rows, int64_t cols) {
  if (to.col_stride == kBytes && from.col_stride == kBytes) {
    if (from.row_stride == cols * kBytes && to.row_stride == cols * kBytes) {
      cols *= rows;
      rows = 1;
    }
    for (int64_t row = 0; row < rows; ++row)
      copy_run<kBytes>(from.at(row, 0).data, to.at(row, 0).data, cols * kBytes);
    return;
  }
  if constexpr (kBytes < kMoveBytes) {
    if (to.col_stride == kBytes && from.row_stride == kBytes) {
      copy_transposing<kBytes>(from, to, rows, cols);
      return;
    }
  }
  copy_elements<kBytes>(from, to, rows, cols);
}

}  // namespace brickwork::cpu
