// Scatter. A thread collects one bundle of fibres in scratch, visiting the sources in ascending order along
// the axis, and then writes it to the table. So no result depends on the number of threads.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/bundles.h"
#include "cpu/memory_tasks.h"
#include "cpu/scalars.h"

namespace brickwork::cpu {
namespace {

struct Overwrite {
  template <class T>
  BW_HOST_DEVICE static T join(T /*held*/, T sent) {
    return sent;
  }
};

struct Add {
  template <class T>
  BW_HOST_DEVICE static T join(T held, T sent) {
    return compute<Arithmetic::kAdd>(held, sent);
  }
};

struct Maximum {
  template <class T>
  BW_HOST_DEVICE static T join(T held, T sent) {
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN.
    return sent != sent ? sent : greater(held, sent);
  }
};

using TileKernel = void (*)(const Bundles& bundles, const IndexTile& tile, const TileSlot* slots,
                            const void* values, int64_t stride);

template <class T, class Join, class Index>
void send_tile(const Bundles& bundles, const IndexTile& tile, const TileSlot* slots, const void* values,
               int64_t stride) {
  bundles.for_each_target<T, Index>(
      tile, slots, bundles.table_tile().cols, [=](int64_t row, int64_t col, T& held) {
        held = Join::join(held, static_cast<const T*>(values)[row * stride + col]);
      });
}

/// For the dtype that elements are collected in.
TileKernel choose_kernel(ScatterMode mode, DType dtype, bool wide_index) {
  const auto kernel_of = [&]<class T, class Join>(T, Join) -> TileKernel {
    return wide_index ? &send_tile<T, Join, int64_t> : &send_tile<T, Join, int32_t>;
  };
  if (mode == ScatterMode::kOverwrite)
    return with_bits_type(element_size(dtype), [&]<class T>() { return kernel_of(T{}, Overwrite{}); });
  if (mode == ScatterMode::kSum || dtype == DType::kBool) {
    if (dtype == DType::kFloat32) return kernel_of(float{}, Add{});
    if (dtype == DType::kFloat64) return kernel_of(double{}, Add{});
    return with_non_float_type(dtype, [&]<class T>() { return kernel_of(T{}, Add{}); });
  }
  if (dtype == DType::kUInt8) return kernel_of(std::uint8_t{}, Maximum{});
  if (dtype == DType::kUInt16) return kernel_of(uint16_t{}, Maximum{});
  if (dtype == DType::kUInt32) return kernel_of(uint32_t{}, Maximum{});
  if (dtype == DType::kUInt64) return kernel_of(uint64_t{}, Maximum{});
  if (dtype == DType::kInt8) return kernel_of(std::int8_t{}, Maximum{});
  if (dtype == DType::kInt16) return kernel_of(std::int16_t{}, Maximum{});
  if (dtype == DType::kInt32) return kernel_of(int32_t{}, Maximum{});
  if (dtype == DType::kInt64) return kernel_of(int64_t{}, Maximum{});
  return dtype == DType::kFloat32 ? kernel_of(float{}, Maximum{}) : kernel_of(double{}, Maximum{});
}

/// The most stored blocks of the table that one fibre runs through.
int64_t longest_fibre(const IndexedProblem& problem) {
  const LayoutIndex& table = problem.table.index;
  if (problem.axis == IndexedAxis::kBatch || table.nnz() == 0) return lesser(problem.extent, table.nnz());
  const AxisIndex& lines = problem.axis == IndexedAxis::kCols ? table.rows : table.cols;
  int64_t longest = 0;
  for (int64_t line = 0; line < table.source_batches * lines.lines; ++line)
    longest = greater<int64_t>(longest, lines.offsets[line + 1] - lines.offsets[line]);
  return longest;
}

/// Thinner where fibres are long, so that a bundle stays in L2. Conversions take 16 columns at a time.
TileShape bundle_shape(const IndexedProblem& problem, int64_t tiles) {
  constexpr int64_t kMostElements = 64 << 10;
  TileShape shape{16, 64};
  const auto too_large = [&] {
    return tiles * Bundles(problem, shape).table_tile().elements() > kMostElements;
  };
  while (shape.rows > 1 && too_large()) shape.rows /= 2;
  while (shape.cols > 16 && too_large()) shape.cols /= 2;
  return shape;
}

class Scatterer {
 public:
  Scatterer(CpuTier tier, const IndexedProblem& problem, ScatterMode mode)
      : problem_(problem),
        mode_(mode),
        most_tiles_(longest_fibre(problem)),
        bundles_(problem, bundle_shape(problem, most_tiles_)),
        widens_(is_half(problem.dtype) && mode != ScatterMode::kOverwrite),
        held_dtype_(widens_ ? DType::kFloat32 : problem.dtype),
        bytes_(element_size(problem.dtype)),
        tile_bytes_(bundles_.table_tile().elements() * element_size(held_dtype_)),
        widen_(with_tier(tier, []<CpuTier kTier>() { return &widen_task<kTier>; })),
        narrow_(with_tier(tier, []<CpuTier kTier>() { return &narrow_task<kTier>; })) {}

  void run(const Queue& queue) const {
    if (!bundles_.cover_table()) clear_table(queue);
    const int64_t widened_bytes = widens_ ? bundles_.index_tile().elements() * sizeof(float) : 0;
    bundles_.run(
        queue, kStandInBytes + widened_bytes + most_tiles_ * tile_bytes_,
        [](std::byte* scratch) { return static_cast<std::byte*>(std::memset(scratch, 0, kStandInBytes)); },
        [&](const Coordinates& bundle, TileSlot* slots, std::byte* scratch) {
          std::byte* const first = scratch + kStandInBytes + widened_bytes;
          std::byte* next = first;
          bundles_.for_each_table_tile(bundle, [&](int64_t slot, int64_t) {
            slots[slot] = {next, -1};
            next += tile_bytes_;
          });
          std::memset(first, 0, next - first);
          auto* widened = reinterpret_cast<float*>(scratch + kStandInBytes);
          // A maximum starts from any one of the values sent, and stays 0 where there is none.
          if (mode_ == ScatterMode::kMax) send(ScatterMode::kOverwrite, bundle, slots, widened);
          send(mode_, bundle, slots, widened);
          bundles_.for_each_table_tile(bundle, [&](int64_t slot, int64_t offset) {
            write_tile(slots[slot].data, offset);
            slots[slot] = {scratch, kStandInElements - 1};
          });
        });
  }

 private:
  static constexpr int64_t kStandInBytes = kStandInElements * 16;

  void clear_table(const Queue& queue) const {
    constexpr int64_t kTaskBytes = 256 << 10;
    const Operand& table = problem_.table;
    const int64_t bytes = table.index.nnz() * table.block_stride * bytes_;
    run_tasks(queue, threads_for(static_cast<double>(bytes), kTaskBytes), ceil_div(bytes, kTaskBytes), 0,
              [&](int64_t task, std::byte*) {
                std::memset(static_cast<std::byte*>(table.data) + task * kTaskBytes, 0,
                            lesser(kTaskBytes, bytes - task * kTaskBytes));
              });
  }

  void send(ScatterMode mode, const Coordinates& bundle, const TileSlot* slots, float* widened) const {
    const TileKernel kernel = choose_kernel(mode, held_dtype_, problem_.wide_index);
    const int64_t stride = problem_.index.row_stride;
    const int64_t cols = bundles_.index_tile().cols;
    bundles_.for_each_index_tile(bundle, [&](const IndexTile& tile) {
      const void* values = static_cast<std::byte*>(problem_.elements) + tile.offset * bytes_;
      if (widens_) {
        widen_(problem_.dtype, values, stride, widened, tile.inside.rows, cols);
        kernel(bundles_, tile, slots, widened, cols);
      } else {
        kernel(bundles_, tile, slots, values, stride);
      }
    });
  }

  void write_tile(const std::byte* held, int64_t offset) const {
    const TileShape shape = bundles_.table_tile();
    const int64_t stride = problem_.table.row_stride;
    std::byte* out = static_cast<std::byte*>(problem_.table.data) + offset * bytes_;
    if (widens_) {
      narrow_(problem_.dtype, reinterpret_cast<const float*>(held), out, stride, shape.rows, shape.cols);
    } else if (shape.cols == stride) {
      std::memcpy(out, held, tile_bytes_);
    } else {
      for (int64_t row = 0; row < shape.rows; ++row)
        std::memcpy(out + row * stride * bytes_, held + row * shape.cols * bytes_, shape.cols * bytes_);
    }
  }

  const IndexedProblem& problem_;
  ScatterMode mode_;
  int64_t most_tiles_;
  Bundles bundles_;
  bool widens_;
  DType held_dtype_;
  int64_t bytes_;
  int64_t tile_bytes_;
  decltype(&widen_task<CpuTier::kBaseline>) widen_;
  decltype(&narrow_task<CpuTier::kBaseline>) narrow_;
};

}  // namespace

void scatter(const Queue& queue, CpuTier tier, const IndexedProblem& problem, ScatterMode mode) {
  Scatterer(tier, problem, mode).run(queue);
}

}  // namespace brickwork::cpu
