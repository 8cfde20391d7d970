// The three attention passes on mma.sync, or on plain FMAs for exact float32 and for float64.
#pragma once

#include "cuda/common/attention_join.cuh"
#include "cuda/sm80/attention_stream.cuh"

namespace brickwork::cuda::sm80 {

__device__ __forceinline__ float exponential(float x) { return power_of_two(x * kLog2E); }
__device__ __forceinline__ double exponential(double x) { return exp(x); }

/// Adds a step to the `sums` of its rows' weights and to `out`, and raises their `shifts` if need be.
template <class Stream, class A = typename Stream::A>
__device__ __forceinline__ void attend_step(const AttentionProblem& p, const Stream& stream,
                                            A (&scores)[Stream::kCells][kSquareSums], A (&shifts)[2],
                                            A (&sums)[2], typename Stream::Sums& out) {
  A highest[2] = {shifts[0], shifts[1]};
#pragma unroll
  for (int i = 0; i < Stream::kCells * kSquareSums; ++i) {
    highest[row_slot(i)] = fmax(highest[row_slot(i)], scores[i / kSquareSums][i % kSquareSums]);
  }
  if (__any_sync(kAllLanes, highest[0] > shifts[0] || highest[1] > shifts[1])) {
    A factors[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      highest[slot] = row_max(highest[slot]);
      factors[slot] = exponential(shifts[slot] - highest[slot]);
      shifts[slot] = highest[slot];
      sums[slot] *= factors[slot];
    }
#pragma unroll
    for (int i = 0; i < Stream::kSquares * kSquareSums; ++i)
      out[i / kSquareSums][i % kSquareSums] *= factors[row_slot(i)];
  }
#pragma unroll
  for (int cell = 0; cell < Stream::kCells; ++cell) {
    if (!stream.has(cell)) continue;
    A* weights = scores[cell];
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i)
      sums[row_slot(i)] += weights[i] = exponential(weights[i] - shifts[row_slot(i)]);
    if (p.dropout.active)
      drop_out(weights, stream.extras(cell).survivors(p.dropout.matrix_key(stream.matrix())));
    stream.accumulate(out, weights, 1, cell);
  }
}

template <class Stream>
__device__ __forceinline__ void attend(const AttentionProblem& p, Stream& stream, bool is_first_run) {
  using A = typename Stream::A;
  constexpr A kLowest = std::numeric_limits<A>::lowest();
  A shifts[2] = {kLowest, kLowest};
  A totals[2] = {};
  do {
    const A earlier_shifts[2] = {shifts[0], shifts[1]};
    typename Stream::Sums out = {};
    A sums[2] = {};
    stream.run_leg(
        [&](typename Stream::Products& products) { attend_step(p, stream, products[0], shifts, sums, out); });
    A fading[2];
    A factors[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      fading[slot] = stream.is_first_leg() ? 0 : exponential(earlier_shifts[slot] - shifts[slot]);
      totals[slot] = totals[slot] * fading[slot] + row_sum(sums[slot]);
      factors[slot] = totals[slot] == 0 ? 0 : static_cast<A>(p.dropout.factor) / totals[slot];
    }
    stream.store(0, out, factors, fading);
  } while (!stream.has_ended());
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t query = stream.own_token() + row_at(slot);
    const RowStatistics<A> statistics{totals[slot] == 0 ? 0 : shifts[slot], log(totals[slot])};
    if (is_first_run && lane_member() == 0 && query < p.queries) stream.store_statistics(query, statistics);
  }
}

/// Turns the scores of a cell into its weights after dropout, without that one's factor, and the gradients of
/// the weights into those of the scores. `terms_of(sum)` gives the RowTerms of a sum's query.
template <class Stream, class TermsOf>
__device__ __forceinline__ void differentiate(const AttentionProblem& p, const Stream& stream,
                                              typename Stream::Products& products, int cell,
                                              bool is_first_run, const TermsOf& terms_of) {
  using A = typename Stream::A;
  A* weights = products[0][cell];
  A* gradients = products[1][cell];
  uint32_t survivors = ~0U;
  if (p.dropout.active) {
    survivors = stream.extras(cell).survivors(p.dropout.matrix_key(stream.matrix()));
    drop_out(gradients, survivors);
  }
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) {
    const RowTerms<A> terms = terms_of(i);
    const bool dropped = (stream.kept(cell) & (1U << i)) == 0;
    weights[i] = dropped ? 0 : exponential(weights[i] - terms.shift - terms.log_sum);
    gradients[i] = dropped ? 0 : weights[i] * (gradients[i] * static_cast<A>(p.dropout.factor) - terms.delta);
  }
  if (Stream::kByKeys && p.dropout.active) drop_out(weights, survivors);
  if ((p.bias.wants_gradient || p.relative.count > 0) && is_first_run)
    stream.extras(cell).add_gradients(gradients);
}

/// For the four lanes of a row.
template <class T>
__device__ RowTerms<Accumulator<T>> find_row_terms(const AttentionProblem& p, const Tile& tile, int32_t query,
                                                   bool is_live) {
  using A = Accumulator<T>;
  const int64_t row = (int64_t{tile.batch} * p.heads + tile.head) * p.queries + query;
  const T* out = p.out.at<const T>(tile.batch, tile.head, query, 0);
  const T* grad = p.grad_out.at<const T>(tile.batch, tile.head, query, 0);
  constexpr int kWidth = Vector<T>::kSize;
  A delta = 0;
  for (int32_t at = lane_member() * kWidth; is_live && at < p.value_dim; at += 4 * kWidth) {
    if (at + kWidth > p.value_dim) {
      for (int32_t i = at; i < p.value_dim; ++i) delta += static_cast<A>(out[i]) * static_cast<A>(grad[i]);
      break;
    }
    const auto left = reinterpret_cast<const Vector<T>&>(out[p.out.column_offset(at)]);
    const auto right = reinterpret_cast<const Vector<T>&>(grad[p.grad_out.column_offset(at)]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) delta += static_cast<A>(left.at[i]) * static_cast<A>(right.at[i]);
  }
  delta = row_sum(delta);
  if (!is_live) return {0, INFINITY, 0};
  const auto statistics = static_cast<const RowStatistics<A>*>(p.statistics)[row];
  if (statistics.log_sum == -INFINITY) return {0, INFINITY, 0};
  return {statistics.shift, statistics.log_sum, p.grad_lse == nullptr ? delta : delta - p.grad_lse[row]};
}

template <class Stream>
__device__ __forceinline__ void differentiate_queries(const AttentionParams& params, Stream& stream,
                                                      const Tile& tile, bool is_first_run,
                                                      bool is_first_part) {
  using A = typename Stream::A;
  const AttentionProblem& p = params.problem;
  const int64_t padded_queries = round_up(p.queries, kCellTokens);
  RowTerms<A> terms[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t query = stream.own_token() + row_at(slot);
    terms[slot] = find_row_terms<typename Stream::T>(p, tile, query, query < stream.range().own_end);
    if (is_first_run && is_first_part && lane_member() == 0 && query < padded_queries) {
      static_cast<RowTerms<A>*>(
          params.row_terms)[(int64_t{tile.batch} * p.heads + tile.head) * padded_queries + query] =
          terms[slot];
    }
  }
  // An empty row stays 0 under any scale.
  const auto factor = [&](int slot) { return terms[slot].log_sum == INFINITY ? 0 : static_cast<A>(p.scale); };
  do {
    typename Stream::Sums grad_q = {};
    stream.run_leg([&](typename Stream::Products& products) {
#pragma unroll
      for (int cell = 0; cell < Stream::kCells; ++cell) {
        if (!stream.has(cell)) continue;
        differentiate(p, stream, products, cell, is_first_run, [&](int sum) { return terms[row_slot(sum)]; });
        stream.accumulate(grad_q, products[1][cell], 0, cell);
      }
    });
    stream.store(0, grad_q, {factor(0), factor(1)});
  } while (!stream.has_ended());
}

template <class Stream>
__device__ __forceinline__ void differentiate_keys(const AttentionProblem& p, Stream& stream,
                                                   bool is_first_run) {
  using A = typename Stream::A;
  const auto dropout_factor = static_cast<A>(p.dropout.factor);
  A scale = 0;
  do {
    typename Stream::Sums grad_k = {};
    typename Stream::Sums grad_v = {};
    stream.run_leg([&](typename Stream::Products& products) {
      scale = static_cast<A>(p.scale);
#pragma unroll
      for (int cell = 0; cell < Stream::kCells; ++cell) {
        if (!stream.has(cell)) continue;
        differentiate(p, stream, products, cell, is_first_run,
                      [&](int sum) { return stream.row_terms(cell, col_of_sum(sum)); });
        stream.accumulate(grad_v, products[0][cell], 1, cell);
        stream.accumulate(grad_k, products[1][cell], 0, cell);
      }
    });
    stream.store(0, grad_k, {scale, scale});
    stream.store(1, grad_v, {dropout_factor, dropout_factor});
  } while (!stream.has_ended());
}

template <Precision kPrecision, Pass kPass>
__global__ void __launch_bounds__(kAttentionWarps* kWarpSize)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  using Stream = AttentionStream<kPrecision, kPass>;
  extern __shared__ __align__(kVectorBytes) char shared[];
  if constexpr (kIsHalf<typename Stream::T>) {
    if (params.sequel.flag_count > 0 && !follow_up<typename Stream::T, kPass>(params.problem, params.sequel))
      return;
  }
  const TaskList& list = params.list;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const auto run = static_cast<int32_t>(item % params.column_runs);
    int64_t number = item / params.column_runs;
    TileTask task{};
    if (Stream::kMayBeCut && list.slots > 0) {
      if (number >= list.counts->listed) return;
      task = list.tasks[number];
      number = task.tile;
    } else if (!Stream::kByKeys) {
      // Under a causal mask this starts with each head's longest tiles.
      number = params.grid.tiles - 1 - number;
    }
    Tile tile = params.grid.at(number);
    tile.batch += params.first_batch;
    tile.head += params.first_head;
    Stream stream(params, shared, tile, task, run * Stream::kSquares * kSquare);
    if constexpr (kPass == Pass::kForward) attend(params.problem, stream, run == 0);
    if constexpr (kPass == Pass::kQueryGradient)
      differentiate_queries(params, stream, tile, run == 0, task.part == 0);
    if constexpr (kPass == Pass::kKeyGradients) differentiate_keys(params.problem, stream, run == 0);
  }
}

template <Precision kPrecision>
void launch_attention(const Queue& queue, Pass pass, const AttentionParams& params) {
  const DeviceFacts& facts = device_facts(queue.device.index);
  with_pass(pass, [&]<Pass kPass>() {
    constexpr auto kKernel = attention_kernel<kPrecision, kPass>;
    constexpr int kThreads = kAttentionWarps * kWarpSize;
    allow_shared_memory<kKernel>(queue, facts.shared_bytes_per_block);
    if (params.sequel.flag_count == 0) {
      launch<kKernel>(queue, lesser(params.items(), kMaxThreadBlocks), kThreads, params.memory.bytes, params);
    } else {
      // Unless it joins every tile it will most likely do little, so it is small enough to start before all
      // multiprocessors are free.
      const bool joins_all = params.sequel.parts[0].even_parts > 1;
      launch_early<kKernel>(queue, (joins_all ? 4 : 3) * facts.multiprocessors / 2, kThreads,
                            params.memory.bytes, params);
    }
  });
}

}  // namespace brickwork::cuda::sm80
