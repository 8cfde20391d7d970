// One attention call and its gradients, checked against plain float64 loops.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "support/operand.h"
#include "support/tiers.h"

namespace brickwork::test {

constexpr DType kHalf = DType::kFloat16;
constexpr DType kBFloat = DType::kBFloat16;
inline constexpr std::array kBlocks = {16, 32, 64, 128, 256};

enum class Input : std::uint8_t { kQ, kK, kV, kGradOut, kBias };

struct BiasCase {
  Dims shape;
  /// By default that of q.
  std::optional<DType> dtype;
  Storage storage;
  /// The share of entries that are -inf.
  double masked = 0;
  bool wants_gradient = true;
};

struct RelativeCase {
  int64_t lowest = -5;
  int64_t highest = 9;
  Dims table_batch = {1, 1};
  Dims positions_batch = {1, 1};
  DType positions_dtype = DType::kInt64;
  bool has_query_valid = false;
  bool has_key_valid = false;
  /// Positions count the tokens in steps of this, and next to all are valid. With 0 they are random.
  int64_t step = 0;
};

struct AttentionCase {
  DType dtype = DType::kFloat32;
  bool allow_tf32 = false;
  int block = 16;
  int64_t batches = 1;
  int64_t heads = 2;
  /// These three default to the field before them.
  std::optional<int64_t> key_heads;
  int64_t queries = 100;
  std::optional<int64_t> keys;
  int64_t dim = 64;
  std::optional<int64_t> value_dim;

  /// The batch that the layout or the pattern is built for, and the one that a layout is then expanded to.
  Dims mask_batch;
  std::optional<Dims> expanded_batch;
  /// The layout is a transposed view.
  bool transposed = false;
  /// Without `blocks` they are random, and the last is stored.
  double density = 0.6;
  Grid::Rule blocks;
  /// Makes a pattern, of the pairs that this keeps inside those blocks.
  Grid::Rule pairs;

  bool causal = false;
  std::vector<int64_t> lengths;
  DType lengths_dtype = DType::kInt64;
  /// Every input holds NaN past the lengths.
  bool poisons_padding = true;
  std::optional<BiasCase> bias;
  std::vector<RelativeCase> relative;
  std::optional<double> scale;
  double dropout = 0;
  bool has_grad_lse = false;
  bool deterministic = false;
  /// The forward pass alone, without statistics.
  bool inference = false;
  /// OpenMP threads, where 0 leaves the default.
  int threads = 0;

  /// Of the inputs in their order, without the bias, and of all outputs.
  std::array<Memory, 4> memory = {};
  Memory output_memory = Memory::kContiguous;
  /// q, k, v, grad_out and the outputs lie in memory as [batch, tokens, heads, dim].
  bool tokens_first = false;
  /// Replaces random inputs.
  std::function<double(Input, const Place&, double drawn)> value;

  Dims q_shape() const { return {batches, heads, queries, dim}; }
  Dims k_shape() const { return {batches, key_heads.value_or(heads), keys.value_or(queries), dim}; }
  Dims v_shape() const { return {batches, k_shape()[1], k_shape()[2], value_dim.value_or(dim)}; }
  Dims out_shape() const { return {batches, heads, queries, v_shape()[3]}; }
  Dims scores_shape() const { return {batches, heads, queries, k_shape()[2]}; }
};

std::ostream& operator<<(std::ostream& out, const AttentionCase& test);

/// Keeps the black blocks of a chessboard whole, and two thirds of the pairs of the others.
Grid::Rule scattered_pairs(int block);

/// The weights that dropout keeps, [batch, heads, queries, keys], read off the output for v = identity.
Grid recover_dropout_mask(const Dims& shape, double dropout, std::uint64_t seed,
                          std::optional<int64_t> seed_offset = {}, Device device = {});

class AttentionTest : public OnTier {
 protected:
  static bool on_gpu() { return device().is_cuda(); }
  /// The CPU's share of a sweep must fit in seconds.
  template <class T>
  static std::vector<T> sweep(std::vector<T> everywhere, const std::vector<T>& only_on_gpus) {
    if (on_gpu()) everywhere.insert(everywhere.end(), only_on_gpus.begin(), only_on_gpus.end());
    return everywhere;
  }

  void check(const AttentionCase& test);
  /// On a GPU, in bfloat16 and float32 at every tuned block size. On the CPU, in the next of those.
  void check_variants(const AttentionCase& test);
  /// The two must differ only in what cannot affect a result.
  void check_same_bits(const AttentionCase& first, const AttentionCase& second);

  Random random;

 private:
  int variants_checked_ = 0;
};

}  // namespace brickwork::test
