// Moves sets of cells between an operand and contiguous scratch.
#pragma once

#include "cpu/simd/cell_formats.h"

namespace brickwork::cpu::BRICKWORK_TIER {

/// Some cells of a rectangle, numbered line by line. Their numbers are their places in scratch.
template <int kMaxLines>
struct CellTable {
  CellSet cells[kMaxLines];
  int starts[kMaxLines];
  int lines = 0;
  int size = 0;
  /// The union of the lines.
  CellSet any = CellSet::none();

  void add_line(CellSet line) {
    cells[lines] = line;
    starts[lines++] = size;
    size += line.size();
    any = any | line;
  }
};

/// A rectangle of one matrix. Lines are its rows; the first line and column count cells.
template <class T>
struct Region {
  const Operand& operand;
  Matrix matrix;
  int64_t first_line;
  int64_t first_col;

  bool along_lines() const { return operand.col_stride == 1; }
  /// The stride that is not 1.
  int64_t stride() const { return along_lines() ? operand.row_stride : operand.col_stride; }
};

/// A cell in an operand's memory: `runs` runs of `length` contiguous elements lie inside the matrix.
template <class T>
struct CellPlace {
  T* data;
  int number;
  int runs;
  int length;

  bool is_whole() const { return runs == kCellSide && length == kCellSide; }
};

template <class T>
BW_HOST_DEVICE CellPlace<T> place_of(const Region<T>& region, int line, int col, int number) {
  const Operand& operand = region.operand;
  const int64_t first_row = (region.first_line + line) * kCellSide;
  const int64_t first_col = (region.first_col + col) * kCellSide;
  const auto rows = static_cast<int>(clamped<int64_t>(operand.rows - first_row, 0, kCellSide));
  const auto cols = static_cast<int>(clamped<int64_t>(operand.cols - first_col, 0, kCellSide));
  return {operand.locate<T>(region.matrix, first_row, first_col), number, region.along_lines() ? rows : cols,
          region.along_lines() ? cols : rows};
}

/// Calls `visit(place)` for the cells of a table, in the order of memory.
template <class T, int kMaxLines, class Visit>
BW_HOST_DEVICE void visit_cells(const Region<T>& region, const CellTable<kMaxLines>& table,
                                const Visit& visit) {
  if (region.along_lines()) {
    for (int line = 0; line < table.lines; ++line) {
      int number = table.starts[line];
      for (CellSet rest = table.cells[line]; !rest.empty();)
        visit(place_of(region, line, rest.pop_front(), number++));
    }
    return;
  }
  int taken[kMaxLines];
  for (int line = 0; line < table.lines; ++line) taken[line] = table.starts[line];
  for (CellSet rest = table.any; !rest.empty();) {
    const int col = rest.pop_front();
    for (int line = 0; line < table.lines; ++line) {
      if (table.cells[line].has(col)) visit(place_of(region, line, col, taken[line]++));
    }
  }
}

/// Copies the part of a cell that lies inside the matrix.
template <class T>
void copy_inside(const CellPlace<T>& place, const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  for (int run = 0; run < place.runs; ++run, from += from_stride, to += to_stride) {
    // In pieces of constant size, which need no call.
    int done = 0;
#pragma GCC unroll 5
    for (int piece = kCellSide; piece > 0; piece /= 2) {
      if ((place.length & piece) == 0) continue;
      __builtin_memcpy(to + done, from + done, piece * sizeof(T));
      done += piece;
    }
  }
}

template <class T>
[[gnu::noinline]] void pack_cell(const Region<T>& region, const CellPlace<T>& place, const T* upcoming,
                                 bool as_steps, typename CellFormat<T>::Word* cell) {
  using Format = CellFormat<T>;
  PrefetchingReader<T> from{place.data, region.stride(), upcoming};
  alignas(64) T padded[kCellElements];
  if (!place.is_whole()) {
    __builtin_memset(padded, 0, sizeof(padded));
    copy_inside(place, place.data, region.stride(), padded, kCellSide);
    from = {padded, kCellSide, padded};
  }
  if (!region.along_lines()) {
    Format::pack_steps(from, cell);
  } else if (as_steps) {
    Format::pack_lines_as_steps(from, cell);
  } else {
    Format::pack_lines(from, cell);
  }
}

/// Packs cells as they lie in memory, or step by step if `as_steps`. What is outside the matrix becomes zero.
template <class T, int kMaxLines>
void pack_cells(const Region<T>& region, const CellTable<kMaxLines>& table, bool as_steps,
                typename CellFormat<T>::Word* packed) {
  constexpr int64_t kCellWords = CellFormat<T>::kSteps * kCellSide;
  // Each cell prefetches the one this far ahead: the runs are too short for the processor to see them coming.
  constexpr unsigned kDelay = 4;
  CellPlace<T> waiting[kDelay];
  unsigned count = 0;
  visit_cells(region, table, [&](const CellPlace<T>& upcoming) {
    CellPlace<T>& place = waiting[count % kDelay];
    if (count++ >= kDelay)
      pack_cell(region, place, upcoming.data, as_steps, packed + place.number * kCellWords);
    place = upcoming;
  });
  for (unsigned i = count < kDelay ? 0 : count - kDelay; i < count; ++i) {
    const CellPlace<T>& place = waiting[i % kDelay];
    pack_cell(region, place, place.data, as_steps, packed + place.number * kCellWords);
  }
}

template <class T>
[[gnu::noinline]] void store_cell(const Region<T>& region, const CellPlace<T>& place, const RealOf<T>* sums) {
  const SumsReader<RealOf<T>> from{sums};
  alignas(64) T rounded[kCellElements];
  T* to = place.is_whole() ? place.data : rounded;
  const int64_t stride = region.stride();
  if (region.along_lines()) {
    convert_cell(from, to, place.is_whole() ? stride : kCellSide);
  } else {
    transpose_cell(from, to, place.is_whole() ? stride : kCellSide);
  }
  if (place.is_whole()) return;
  if (region.operand.sparse) {
    for (int run = 0; run < kCellSide; ++run)
      __builtin_memset(place.data + run * stride, 0, kCellSide * sizeof(T));
  }
  copy_inside(place, rounded, kCellSide, place.data, stride);
}

/// Rounds cells of sums into the output, with zeros in its padding.
template <class T, int kMaxLines>
void store_cells(const Region<T>& region, const CellTable<kMaxLines>& table, const RealOf<T>* sums) {
  visit_cells(region, table, [&](const CellPlace<T>& place) {
    store_cell(region, place, sums + int64_t{place.number} * kCellElements);
  });
}

}  // namespace brickwork::cpu::BRICKWORK_TIER
