// Turns a plan into the kernel's parameters, and launches it.
#include "cuda/sm90/product.h"

#include "cuda/backend.h"
#include "cuda/common/density.h"
#include "cuda/sm80/product.h"
#include "cuda/sm90/product_params.h"
#include "cuda/sm90/tensor_map.h"

namespace brickwork::cuda::sm90 {
namespace {

/// `piece` is the number of rows that are neighbours in memory. For `stacked_blocks` see Box.
Input make_input(const char* op, const Operand& operand, int piece, int depth, int stacked_blocks = 0) {
  const int64_t rows = operand.sparse ? operand.block_size() : operand.rows;
  const int64_t cols = operand.sparse ? operand.block_size() : operand.cols;
  Input input{.operand = with_batch_coordinate(operand), .depth_contiguous = operand.col_stride == 1};
  input.folded = !input.depth_contiguous && piece > kUnit && rows % kUnit == 0;
  input.box_rows = input.depth_contiguous || input.folded ? piece : lesser(piece, kUnit);

  Box box = input.depth_contiguous ? Box{depth, input.box_rows} : Box{input.box_rows, depth, input.folded};
  if (stacked_blocks != 0) {
    box.stacked_blocks = stacked_blocks;
    input.box_rows *= stacked_blocks;
    input.cell_stride = operand.stored_by_col ? operand.index.rows.lines : 1;
  }
  input.box_bytes = input.box_rows * depth * kElementBytes;
  input.run = lesser(box.inner, kUnit);
  input.descriptor = descriptor_bits(input.run, input.run * depth * kElementBytes);
  input.maps[0] = make_tensor_map(op, operand, rows, cols, box);
  const int64_t edge = operand.cols % cols;
  input.maps[1] = edge == 0 ? input.maps[0] : make_tensor_map(op, operand, rows, edge, box);
  return input;
}

Output make_output(const Queue& queue, const ProductProblem& p, int patch_narrow) {
  const Operand& operand = p.out;
  Output out{
      .operand = with_batch_coordinate(operand), .wide_contiguous = operand.col_stride != 1, .bias = p.bias};
  const int limit = operand.sparse ? operand.block_size() : kUnit;
  out.patch_outer = out.wide_contiguous ? patch_narrow : kUnit;
  out.box_inner = lesser(out.wide_contiguous ? kUnit : patch_narrow, limit);
  out.box_outer = lesser(out.patch_outer, limit);
  out.boxes = kUnit * patch_narrow / (out.box_inner * out.box_outer);
  for (int square = 0; square < kUnit / kSlice; ++square) {
    out.square_offsets[0][square] = out.offset_of(0, square * kSlice);
    out.square_offsets[1][square] = out.offset_of(square * kSlice, 0);
  }
  const double bytes =
      static_cast<double>(p.batches * operand.rows * operand.cols) * density(operand) * kElementBytes;
  // A result that cannot stay in L2 should not push the factors out.
  out.hint = bytes > device_facts(queue.device.index).l2_bytes ? kReadOnceHint : kUsualHint;
  out.map = make_tensor_map(queue.op, operand, operand.sparse ? limit : operand.rows,
                            operand.sparse ? limit : operand.cols, {out.box_inner, out.box_outer});
  return out;
}

/// The padding of a sparse output is written too.
TileOrder order_tiles(const Operand& out, const ProductPlan& plan) {
  int64_t rows = ceil_div(round_up(out.rows, out.block_size()), plan.wide);
  if (plan.schedule == Schedule::kRegions) rows = round_up(rows, 2);
  const int64_t cols = ceil_div(round_up(out.cols, out.block_size()), plan.narrow);
  return {static_cast<uint32_t>(rows), static_cast<uint32_t>(cols),
          static_cast<uint32_t>(lesser<int64_t>(plan.group, rows))};
}

int64_t count_slots(const Operand& out, const ProductPlan& plan) {
  return out.index.source_batches * out.index.cols.lines +
         (out.index.source_nnz << out.block_shift) / plan.wide;
}

/// How the operands lie in shared memory.
void shape_stages(ProductParams& params, const Queue& queue, const ProductProblem& p,
                  const ProductPlan& plan) {
  const char* op = queue.op;
  const bool strips = plan.schedule == Schedule::kStrips;
  const int block = 1 << p.block_shift;
  // Two whole blocks of a long panel would fill shared memory.
  const int deepest = plan.wide == kLongPanelWide ? kUnit / 2 : kUnit;
  params.depth = p.b.sparse && !strips ? lesser(block, deepest) : kUnit;
  const bool wide_in_blocks = p.a.sparse || plan.schedule == Schedule::kGathered;
  const int wide_depth = p.a.sparse ? lesser(block, params.depth) : params.depth;
  const int box_rows = lesser(plan.wide, kPanelWide);
  const bool stacks = p.a.sparse && is_full(p.a) && plan.schedule != Schedule::kGathered && block <= kUnit;
  params.wide = make_input(op, p.a, wide_in_blocks ? lesser(block, kMaxNarrow) : box_rows, wide_depth,
                           stacks ? box_rows / block : 0);
  params.narrow =
      make_input(op, p.b.transposed(), strips ? block : plan.narrow, strips ? block : params.depth);
  const int dense_cell_elements = block * (p.a.col_stride == 1 ? 1 : kUnit);
  params.wide_cell_bytes = (p.a.sparse ? plan.wide * block : dense_cell_elements) * kElementBytes;
  params.wide_unit_bytes = kUnit * wide_depth * kElementBytes;

  const int patch = patch_narrow(plan.narrow);
  params.out = make_output(queue, p, patch);
  params.patch_buffer_bytes = kWarpgroups * patch_buffers(patch) * kUnit * patch * kElementBytes;

  params.narrow_offset = plan.wide * params.depth * kElementBytes;
  params.stage_bytes = static_cast<int>(
      round_up(params.narrow_offset + plan.narrow * params.depth * kElementBytes, kStageAlignment));
  const int room = shared_budget(plan.blocks_per_multiprocessor) - params.shared_bytes();
  params.stages = lesser(strips ? kMaxProducers : kMaxStages, room / params.stage_bytes);
}

/// The consumers load the narrow side and store the sums themselves, through memory of their own.
void shape_lines(ProductParams& params, const char* op, const ProductProblem& p) {
  const int block = 1 << p.block_shift;
  params.wide = p.a.sparse ? make_input(op, p.a, block, block, kStripWide / block)
                           : make_input(op, p.a, kStripWide, kUnit);
  params.narrow = {.operand = p.b.transposed(), .depth_contiguous = p.b.row_stride == 1};
  params.out = {.operand = p.out, .bias = p.bias};
  params.patch_buffer_bytes = params.tile_narrow * kStripWide * kElementBytes;
  params.stage_bytes = kStripWide * kUnit * kElementBytes;
  params.stages = lesser(kMaxStages, (shared_budget(1) - params.shared_bytes()) / params.stage_bytes);
}

void shape_regions(ProductParams& params, const char* op, const ProductProblem& p) {
  const int block = 1 << p.block_shift;
  const auto input_of = [&](const Operand& side) {
    return side.sparse ? make_input(op, side, block, block, kUnit / block)
                       : make_input(op, side, kUnit, kRegionDepth);
  };
  params.wide = input_of(p.a);
  params.narrow = input_of(p.b.transposed());
  params.out = {.operand = p.out};
  params.cluster_size = 2;
  params.thread_blocks -= params.thread_blocks % 2;
  params.patch_buffer_bytes = region_warps(p.out.block_size()) * kSlice * kSlice * kElementBytes;
  params.narrow_offset = params.tile_wide * kRegionDepth * kElementBytes;
  params.stage_bytes = params.narrow_offset + params.tile_narrow * kRegionDepth * kElementBytes;
  params.stages = lesser(kMaxStages, (shared_budget(1) - params.shared_bytes()) / params.stage_bytes);
}

/// Only where tiles wait for their turn, and a sparse narrow side alone sets their length.
void weigh_columns(ProductParams& params, const ProductProblem& p) {
  const int64_t columns = p.batches * params.order.cols;
  if (params.schedule == Schedule::kGathered || !p.b.sparse || p.terms > 1 || columns > kMaxWeighedColumns) {
    return;
  }
  // Any choice of columns gives the right result, so the kernel takes the batch for the layout's own.
  const LayoutIndex& index = p.b.index;
  if (index.source_batches != 1 && index.source_batches != p.batches) return;
  const int64_t lines = ceil_div(params.tile_narrow, p.b.block_size());
  params.weighed_columns = static_cast<uint32_t>(columns);
  params.heavy_blocks = static_cast<int32_t>(lesser<int64_t>(
      INT32_MAX, 2 * lines * index.source_nnz / (index.source_batches * index.cols.lines) + 1));
}

void pace_zones(ProductParams& params, const ProductProblem& p, const ProductPlan& plan, Signals* signals) {
  // A little longer than a round takes.
  constexpr int kCyclesPerDepth = 24;
  params.zones = plan.zones;
  params.zone_lines = static_cast<int32_t>(ceil_div(p.out.rows, int64_t{plan.zones} << p.block_shift));
  const int64_t cycles = kCyclesPerDepth * p.a.cols * p.terms;
  params.pacing = {&signals->started_tiles, static_cast<uint32_t>(lesser<int64_t>(cycles, INT32_MAX))};
}

uint32_t resident_blocks(const Queue& queue, const ProductPlan& plan) {
  return device_facts(queue.device.index).multiprocessors * plan.blocks_per_multiprocessor;
}

/// Whether some tiles have to wait for others.
bool has_rounds(const Queue& queue, const ProductProblem& p, const ProductPlan& plan) {
  const int takers = plan.schedule == Schedule::kStrips ? 1 : plan.producers;
  return plan.parts == 1 && count_tiles(p, plan) > int64_t{resident_blocks(queue, plan)} * takers;
}

ProductParams make_params(const Queue& queue, const ProductProblem& p, const ProductPlan& plan,
                          Signals* signals) {
  const auto tiles = static_cast<uint32_t>(count_tiles(p, plan) * plan.parts);
  ProductParams params{
      .schedule = plan.schedule,
      .tile_wide = plan.wide,
      .tile_narrow = plan.narrow,
      .block_shift = p.block_shift,
      .terms = p.terms,
      .order = order_tiles(p.out, plan),
      .slots = static_cast<uint32_t>(count_slots(p.out, plan)),
      .tiles = tiles,
      .thread_blocks = static_cast<int>(plan.parts > 1 ? tiles : lesser(tiles, resident_blocks(queue, plan))),
      .producers = plan.producers,
      .takes_early = plan.takes_early,
      .parts = static_cast<uint32_t>(plan.parts),
      .cluster_size = plan.parts,
      .found_nan = plan.fills_zeros ? &signals->found_nan : nullptr};
  if (params.has_warpgroups()) shape_stages(params, queue, p, plan);
  if (plan.schedule == Schedule::kLines) shape_lines(params, queue.op, p);
  if (plan.schedule == Schedule::kRegions) shape_regions(params, queue.op, p);
  if (has_rounds(queue, p, plan)) {
    params.counter = &signals->taken_tiles;
    params.defers_short_tiles = plan.defers_short_tiles;
    if (plan.zones > 1) pace_zones(params, p, plan, signals);
    weigh_columns(params, p);
  }
  return params;
}

Survey survey_of(const ProductProblem& p, const ProductPlans& plans) {
  if (!plans.stand_in) return {};
  const bool has_lines = plans.usual.schedule == Schedule::kLines;
  const LayoutIndex index = has_lines ? p.b.index.transposed() : p.out.index;
  const double tiles =
      static_cast<double>(count_tiles(p, *plans.stand_in)) / static_cast<double>(index.repeats);
  return {.kind = has_lines ? Survey::Kind::kLines : Survey::Kind::kTiles,
          .rows = index.rows,
          .lines = static_cast<int32_t>(index.source_batches * index.rows.lines),
          .blocks = static_cast<int32_t>(index.source_nnz),
          .tile_rows = plans.stand_in->wide >> p.block_shift,
          .tile_cols = plans.stand_in->narrow >> p.block_shift,
          .most_tiles = static_cast<float>(plans.most_tile_share * tiles)};
}

void start_kernel(const Queue& queue, DType dtype, const ProductParams& params) {
  const auto run = [&]<DType kDType>() {
    if (params.schedule == Schedule::kLines) return launch_lines<kDType>(queue, params);
    if (params.schedule == Schedule::kRegions) return launch_regions<kDType>(queue, params);
    params.schedule == Schedule::kStrips ? launch_strips<kDType>(queue, params)
                                         : launch_panels<kDType>(queue, params);
  };
  dtype == DType::kFloat16 ? run.operator()<DType::kFloat16>() : run.operator()<DType::kBFloat16>();
}

}  // namespace

int64_t count_tiles(const ProductProblem& p, const ProductPlan& plan) {
  if (plan.schedule == Schedule::kGathered) {
    return Dims{count_slots(p.out, plan), p.out.index.repeats, p.out.block_size() / plan.narrow}.product();
  }
  const TileOrder order = order_tiles(p.out, plan);
  return Dims{p.batches, order.rows, order.cols}.product();
}

void product(const Queue& queue, const ProductProblem& problem, const ProductPlans& plans) {
  const ProductPlan& plan = plans.usual;
  const std::optional<ProductPlan>& stand_in = plans.stand_in;
  const ProductProblem p = plan.transposed ? problem.transposed() : problem;
  Buffer scratch;
  if (stand_in || plan.fills_zeros || has_rounds(queue, p, plan)) scratch = queue.allocate(sizeof(Signals));
  auto* signals = static_cast<Signals*>(scratch.get());
  ProductParams params = make_params(queue, p, plan, signals);
  if (signals != nullptr) reset_signals(queue, signals, survey_of(p, plans));
  if (stand_in) params.only_if = &signals->usual_serves;
  start_kernel(queue, p.dtype, params);
  if (stand_in) {
    params = make_params(queue, p, *stand_in, signals);
    params.only_if = &signals->stand_in_serves;
    start_kernel(queue, p.dtype, params);
  }
  if (plan.fills_zeros) sm80::product(queue, problem, params.found_nan);
}

}  // namespace brickwork::cuda::sm90
