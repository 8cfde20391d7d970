// Gather, one bundle of fibres at a time.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/bundles.h"
#include "cpu/scalars.h"

namespace brickwork::cpu {
namespace {

constexpr TileShape kBundleShape{16, 64};
alignas(16) constexpr std::byte kZeros[kStandInElements * 16] = {};

/// Brings a run into the cache. Loads, unlike a burst of prefetches, are never dropped.
void touch_run(const std::byte* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) *static_cast<const volatile std::byte*>(first + at);
}

template <class T, class Index>
void gather_tile(const IndexedProblem& problem, const Bundles& bundles, const IndexTile& tile,
                 const TileSlot* slots) {
  const int64_t stride = problem.index.row_stride;
  const TileShape shape = bundles.index_tile();
  T* out = static_cast<T*>(problem.elements) + tile.offset;
  for (int64_t row = 0; row < shape.rows; ++row) std::memset(out + row * stride, 0, shape.cols * sizeof(T));
  bundles.for_each_target<T, Index>(
      tile, slots, problem.table.row_stride,
      [=](int64_t row, int64_t col, const T& found) { out[row * stride + col] = found; });
}

}  // namespace

void gather(const Queue& queue, const IndexedProblem& problem) {
  const int bytes = element_size(problem.dtype);
  const auto kernel = with_bits_type(bytes, [&]<class T>() {
    return problem.wide_index ? &gather_tile<T, int64_t> : &gather_tile<T, int32_t>;
  });
  const auto zeros = [](std::byte*) { return const_cast<std::byte*>(kZeros); };
  const Bundles bundles(problem, kBundleShape);
  const Operand& table = problem.table;
  // Reading in order beats missing the cache at random, if most cache lines of the table will be read.
  const bool reads_most = problem.index.index.nnz() * problem.index.block_stride * (kCacheLine / bytes) >=
                          table.index.nnz() * table.block_stride;
  const TileShape touched = reads_most ? bundles.table_tile() : TileShape{};
  bundles.run(queue, 0, zeros, [&](const Coordinates& bundle, TileSlot* slots, std::byte* scratch) {
    bundles.for_each_table_tile(bundle, [&](int64_t slot, int64_t offset) {
      slots[slot] = {static_cast<std::byte*>(table.data) + offset * bytes, -1};
      for (int64_t row = 0; row < touched.rows; ++row)
        touch_run(slots[slot].data + row * table.row_stride * bytes, touched.cols * bytes);
    });
    bundles.for_each_index_tile(bundle,
                                [&](const IndexTile& tile) { kernel(problem, bundles, tile, slots); });
    bundles.for_each_table_tile(
        bundle, [&](int64_t slot, int64_t) { slots[slot] = {zeros(scratch), kStandInElements - 1}; });
  });
}

}  // namespace brickwork::cpu
