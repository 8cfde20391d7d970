#include "cuda/sm80/attention.h"

#include "cuda/common/runtime.h"

namespace brickwork::cuda::sm80 {
namespace {

constexpr int kPaddingBytes = 16;

int row_terms_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? sizeof(RowTerms<double>) : sizeof(RowTerms<float>);
}

AttentionMemory arrange(DType dtype, Pass pass, bool resident, int depth) {
  const int bytes = element_size(dtype);
  const int padding = kPaddingBytes / bytes;
  const int step_tokens = step_cells(pass, bytes) * kCellTokens;
  const int stages = resident ? 2 : 1;
  AttentionMemory memory{.resident = resident, .depth = depth, .own_pitch = depth + padding};
  memory.other_pitch = (resident ? depth : greater(depth, summed_columns(bytes))) + padding;
  memory.own_bytes = kOwnTokens * memory.own_pitch * bytes;
  memory.other_offset = (pass == Pass::kForward ? 1 : 2) * memory.own_bytes;
  // Sums take two squares at a time, so they may read one past the last row, and drop what it gives.
  memory.other_bytes = (step_tokens * memory.other_pitch + kCellTokens) * bytes;
  memory.row_terms_offset = memory.other_offset + 2 * stages * memory.other_bytes;
  memory.factors_offset = memory.row_terms_offset + stages * step_tokens * row_terms_bytes(dtype);
  memory.bytes = memory.factors_offset + (bytes == 2 ? 0 : kOwnTokens * (kCellTokens + padding) * bytes);
  return memory;
}

AttentionMemory arrange(const Queue& queue, const AttentionProblem& p, Pass pass) {
  constexpr int kSliceBytes = 256;
  constexpr int kMaxResidentDepth = 512;
  const auto depth = static_cast<int>(round_up(greater(greater(p.dim, p.value_dim), 1), kCellTokens));
  if (depth <= kMaxResidentDepth) {
    const AttentionMemory whole = arrange(p.dtype, pass, true, depth);
    if (whole.bytes <= device_facts(queue.device.index).shared_bytes_per_block) return whole;
  }
  return arrange(p.dtype, pass, false, kSliceBytes / element_size(p.dtype));
}

AttentionParams make_params(const Queue& queue, const AttentionProblem& p, Pass pass,
                            const PassSequel& sequel) {
  int32_t columns = greater(p.dim, p.value_dim);
  if (pass != Pass::kKeyGradients) columns = pass == Pass::kForward ? p.value_dim : p.dim;
  return {.problem = p,
          .memory = arrange(queue, p, pass),
          .grid = TileGrid(p, pass, kOwnTokens),
          .column_runs =
              static_cast<int32_t>(ceil_div(greater(columns, 1), summed_columns(element_size(p.dtype)))),
          .sequel = sequel};
}

/// Follows the shapes alone, so that results are the same for a layout whose blocks were not counted.
TaskList plan_list(const Queue& queue, Pass pass, const AttentionParams& params) {
  // What registers allow.
  constexpr int kMostResident = 2;
  constexpr int64_t kMostScratch = 12 << 20;
  // Shorter tiles would not make up for the two launches.
  constexpr int kFewestParts = 8;
  const AttentionProblem& p = params.problem;
  const int bytes = element_size(p.dtype);
  const int shortest_part = bytes == 2 ? 512 : 128;
  const int64_t longest = tokens_to_cut(p, pass);
  if (p.dtype == DType::kFloat64 || longest < int64_t{kFewestParts} * shortest_part) return {};
  const DeviceFacts& device = device_facts(queue.device.index);
  const int resident =
      device.multiprocessors * lesser(device.shared_bytes_per_block / params.memory.bytes, kMostResident);
  const int64_t slot_bytes =
      int64_t{kOwnTokens} * count_results(pass) * (greater(p.dim, p.value_dim) + kCellTokens) * bytes;
  const auto slots =
      static_cast<int32_t>(lesser<int64_t>(resident / params.column_runs, kMostScratch / slot_bytes));
  // Even an empty tile takes as long as a step or two, so among very many no single one matters.
  if (slots < 2 || params.grid.tiles > lesser<int64_t>(longest / kOwnTokens * slots, INT32_MAX)) return {};
  return {.slots = slots, .shortest_part = static_cast<float>(shortest_part), .parts = {.grid = params.grid}};
}

/// Returns the bytes that it has used.
int64_t carve(void* memory, const AttentionProblem& p, Pass pass, TaskList& list) {
  Carver carver(memory);
  list.counts = carver.take<TaskCounts>(1);
  list.tasks = carver.take<TileTask>(list.parts.grid.tiles + list.slots);
  list.lengths = carver.take<float>(list.parts.grid.tiles);
  list.parts.cut_count = list.counts == nullptr ? nullptr : &list.counts->cut_tiles;
  list.parts.cut_tiles = carver.take<TileTask>(list.slots);
  list.parts.carve_slots(carver, p, pass, list.slots);
  return carver.bytes();
}

void launch_tiles(const Queue& queue, Pass pass, const AttentionParams& params) {
  if (params.grid.tiles == 0) return;
  with_precision(params.problem.dtype, queue.context.allow_tf32,
                 [&]<Precision kPrecision>() { launch_attention<kPrecision>(queue, pass, params); });
}

void run(const Queue& queue, Pass pass, AttentionParams params) {
  if (params.sequel.flag_count == 0 && params.grid.tiles > 0) params.list = plan_list(queue, pass, params);
  if (params.list.slots == 0) return launch_tiles(queue, pass, params);
  const Buffer scratch = queue.allocate(carve(nullptr, params.problem, pass, params.list));
  carve(scratch.get(), params.problem, pass, params.list);
  make_task_list(queue, pass, params);
  launch_tiles(queue, pass, params);
  join_cut_tiles(queue, pass, params);
}

/// Heads that add to one matrix of the bias's gradient get a launch each if their order matters.
void run_query_gradient(const Queue& queue, AttentionParams params) {
  const AttentionProblem& p = params.problem;
  const bool in_order = queue.context.deterministic && p.bias.wants_gradient;
  const int32_t batch_launches = in_order && p.bias.batches_share_sums ? p.batches : 1;
  const int32_t head_launches = in_order && p.bias.heads_share_sums ? p.heads : 1;
  if (batch_launches == 1 && head_launches == 1) return run(queue, Pass::kQueryGradient, params);
  params.grid.head_runs /= head_launches;
  params.grid.tiles /= int64_t{batch_launches} * head_launches;
  for (params.first_batch = 0; params.first_batch < batch_launches; ++params.first_batch) {
    for (params.first_head = 0; params.first_head < head_launches; ++params.first_head) {
      launch_tiles(queue, Pass::kQueryGradient, params);
    }
  }
}

}  // namespace

void attention(const Queue& queue, const AttentionProblem& problem, const Sequels& sequels) {
  run(queue, Pass::kForward, make_params(queue, problem, Pass::kForward, sequels.passes[0]));
}

void attention_backward(const Queue& queue, const AttentionProblem& problem, const Sequels& sequels) {
  const Buffer row_terms = queue.allocate(Dims{
      problem.batches, problem.heads, round_up(problem.queries, kCellTokens), row_terms_bytes(problem.dtype)}
                                              .product());
  AttentionParams by_queries = make_params(queue, problem, Pass::kQueryGradient, sequels.passes[0]);
  AttentionParams by_keys = make_params(queue, problem, Pass::kKeyGradients, sequels.passes[1]);
  by_queries.row_terms = by_keys.row_terms = row_terms.get();
  run_query_gradient(queue, by_queries);
  run(queue, Pass::kKeyGradients, by_keys);
}

}  // namespace brickwork::cuda::sm80
