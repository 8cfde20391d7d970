// The options of attention, alone and in random combinations.
#include "support/attention_case.h"
#include "support/elements.h"

namespace brickwork::test {
namespace {

class AttentionFeatures : public AttentionTest {
 protected:
  /// Two batches of two heads, with several blocks of every size on a GPU.
  static AttentionCase base() {
    return {
        .batches = 2, .queries = on_gpu() ? 200 : 70, .keys = on_gpu() ? 270 : 85, .dim = on_gpu() ? 64 : 12};
  }

  void check_bias(const BiasCase& bias) {
    AttentionCase test = base();
    test.bias = bias;
    test.has_grad_lse = true;
    check_variants(test);
  }

  int64_t one_or(int64_t size) { return random.chance(0.5) ? 1 : size; }

  AttentionCase draw_shapes() {
    const int64_t most_tokens = on_gpu() ? 400 : 120;
    AttentionCase test{.dtype = any_of(kFloatTypes, random), .block = 16 << random.below(5)};
    if (on_gpu() && random.chance(0.5)) test.dtype = kFloatTypes[random.below(2)];
    test.allow_tf32 = on_gpu() && random.chance(0.5);
    test.batches = 1 + random.below(2);
    test.key_heads = 1 + random.below(2);
    test.heads = *test.key_heads * (1 + random.below(3));
    test.queries = 1 + random.below(random.chance(0.2) ? 8 : most_tokens);
    test.keys = random.chance(0.4) ? test.queries : 1 + random.below(most_tokens);
    test.dim =
        on_gpu() ? any_of(std::array{16, 32, 40, 64, 64, 96, 128, 128, 160}, random) : 1 + random.below(40);
    if (random.chance(0.15)) test.value_dim = 1 + random.below(2 * test.dim);
    test.mask_batch = {one_or(test.batches), one_or(random.chance(0.5) ? test.heads : *test.key_heads)};
    test.density = random.uniform(0.2, 1.1);
    test.tokens_first = random.chance(0.3);
    return test;
  }

  void draw_options(AttentionCase& test) {
    const Dims scores = test.scores_shape();
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    test.causal = random.chance(0.4);
    test.has_grad_lse = random.chance(0.3);
    test.deterministic = random.chance(0.3);
    test.inference = random.chance(0.1);
    if (random.chance(0.3)) {
      for (int64_t i = 0; i < test.batches; ++i) test.lengths.push_back(random.below(scores[3] + 20));
    }
    if (random.chance(0.15)) test.dropout = 0.25;
    if (random.chance(0.15)) {
      test.bias = {{one_or(scores[0]), one_or(scores[1]), one_or(scores[2]), one_or(scores[3])}};
    } else if (random.chance(0.1)) {
      test.bias = {.shape = {one_or(scores[0]), one_or(scores[1]), scores[2], scores[3]},
                   .storage = {.block = 16 << random.below(4), .transposed = random.chance(0.5)}};
    }
    if (random.chance(0.1)) {
      test.relative = {{.table_batch = {1, one_or(test.heads)}, .has_key_valid = random.chance(0.5)}};
    }
  }
};

TEST_P(AttentionFeatures, Causal) {
  for (const auto& [queries, keys] :
       {std::pair{128, 128}, {150, 150}, {50, 201}, {201, 50}, {64, 192}, {1, 77}}) {
    for (const double density : {1.0, 0.6}) {
      check_variants(
          {.queries = queries, .keys = keys, .dim = on_gpu() ? 64 : 8, .density = density, .causal = true});
    }
  }
}

TEST_P(AttentionFeatures, Patterns) {
  const std::vector<Grid::Rule> rules = {
      [](int64_t, int64_t i, int64_t j) { return std::abs(i - j) < 21; },
      [](int64_t, int64_t i, int64_t j) { return i / 37 == j / 37; },
      [](int64_t, int64_t i, int64_t j) { return i % 3 != 0 && j % 5 == 2; },
      [](int64_t, int64_t i, int64_t j) { return j == (7 * i) % 83; },
      [](int64_t, int64_t, int64_t) { return true; },
      [](int64_t, int64_t, int64_t) { return false; },
      scattered_pairs(16),
      scattered_pairs(64)};
  for (const Grid::Rule& rule : rules) {
    AttentionCase test = base();
    test.pairs = rule;
    test.density = 0.9;
    test.causal = random.chance(0.3);
    check_variants(test);
  }
  check({.dtype = DType::kFloat16,
         .block = 256,
         .heads = 1,
         .queries = 300,
         .dim = 16,
         .pairs = scattered_pairs(256)});
}

TEST_P(AttentionFeatures, Lengths) {
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    for (const bool causal : {false, true}) {
      AttentionCase test = base();
      test.lengths = {0, 1, 37, 64, test.queries + 3, 100'000, -4};
      test.batches = std::ssize(test.lengths);
      test.heads = 1;
      test.lengths_dtype = dtype;
      test.causal = causal;
      test.density = 0.9;
      test.has_grad_lse = true;
      check_variants(test);
    }
  }
}

TEST_P(AttentionFeatures, Scales) {
  for (const double scale : {-0.2, 0.0, 0.01, 1.0}) {
    for (const bool causal : {false, true}) {
      AttentionCase test = base();
      test.scale = scale;
      test.causal = causal;
      check_variants(test);
    }
  }
}

TEST_P(AttentionFeatures, DenseBiasBroadcastsAlongEachAxis) {
  const Dims scores = base().scores_shape();
  for (int broadcast_axes = 0; broadcast_axes < 16; ++broadcast_axes) {
    Dims shape = scores;
    for (int axis = 0; axis < 4; ++axis) {
      if ((broadcast_axes >> axis & 1) != 0) shape[axis] = 1;
    }
    check_bias({shape});
  }
  check_bias({{scores[2], scores[3]}});
  check_bias({.shape = {2, scores[2], scores[3]}, .wants_gradient = false});
}

TEST_P(AttentionFeatures, BiasOfAnyDtypeAndMemory) {
  const Dims scores = base().scores_shape();
  for (const DType dtype : kFloatTypes) check_bias({.shape = scores, .dtype = dtype});
  for (const Memory memory : kIrregularMemories) {
    AttentionCase test = base();
    test.dtype = any_of(kFloatTypes, random);
    test.bias = {.shape = scores, .dtype = any_of(kFloatTypes, random), .storage = {.memory = memory}};
    test.output_memory = writable(memory);
    check(test);
  }
  for (const Dims& shape : {scores, Dims{1, scores[3]}, Dims{2, scores[2], 1}}) {
    check_bias({.shape = shape, .storage = {.transposed = true}});
  }
}

TEST_P(AttentionFeatures, SparseBias) {
  const Dims scores = base().scores_shape();
  for (const int block : {16, 64, 128}) {
    for (const bool transposed : {false, true}) {
      check_bias({.shape = {one_or(2), one_or(2), scores[2], scores[3]},
                  .storage = {.block = block, .transposed = transposed}});
    }
  }
  check_bias(
      {.shape = scores, .dtype = DType::kFloat16, .storage = {.block = 32, .memory = Memory::kStrided}});
  check_bias({.shape = scores, .storage = {.block = 32, .source_batch = Dims{2, 1}}});
  check_bias(
      {.shape = scores, .storage = {.block = 32, .blocks = [](int64_t, int64_t, int64_t) { return false; }}});
}

TEST_P(AttentionFeatures, BiasOfMinusInfinity) {
  const Dims scores = base().scores_shape();
  for (const double share : {0.3, 0.98, 1.0}) check_bias({.shape = scores, .masked = share});
  check_bias({.shape = {2, 1, scores[2], 1}, .masked = 0.5});
  check_bias({.shape = {2, 1, 1, scores[3]}, .masked = 0.5});
}

TEST_P(AttentionFeatures, RelativeTerms) {
  const std::vector<std::vector<RelativeCase>> terms = {
      {{}},
      {{.lowest = 0, .highest = 0}},
      {{.lowest = -40, .highest = 40, .table_batch = {1, 2}, .positions_dtype = DType::kInt32}},
      {{.table_batch = {2, 2}, .positions_batch = {2, 1}, .has_query_valid = true},
       {.lowest = 2, .highest = 6, .positions_batch = {2, 2}, .has_query_valid = true, .has_key_valid = true},
       {.lowest = -3, .highest = -1, .table_batch = {2, 1}, .has_key_valid = true}}};
  for (const std::vector<RelativeCase>& relative : terms) {
    AttentionCase test = base();
    test.relative = relative;
    if (relative.size() > 1) test.lengths = {50, 66};
    check_variants(test);
  }
  check({.dtype = DType::kFloat64, .key_heads = 1, .queries = 40, .dim = 8, .relative = {8, RelativeCase{}}});
}

// Most steps of a warp then clamp to one end of a table, but for a stray or invalid position here and there.
TEST_P(AttentionFeatures, RelativeTermsOfOrderedTokens) {
  for (int i = 0; i < (on_gpu() ? 16 : 2); ++i) {
    AttentionCase test{.dtype = kFloatTypes[i % 2], .block = 16 << i / 2 % 4, .batches = 2, .heads = 2};
    test.key_heads = 1;
    test.queries = 330;
    test.keys = 410;
    test.dim = on_gpu() && i >= 8 ? 72 : 8;
    const bool may_be_invalid = i % 3 == 0;
    test.relative = {{.positions_batch = {2, 1},
                      .has_query_valid = may_be_invalid,
                      .has_key_valid = may_be_invalid,
                      .step = 1}};
    if (i % 4 == 1)
      test.relative.push_back(
          {.lowest = -90, .highest = 2, .table_batch = {1, 2}, .step = i % 8 == 1 ? 3 : -1});
    if (i % 5 == 2) test.lengths = {201, 397};
    if (i % 5 == 3) test.dropout = 0.25;
    test.causal = i % 7 == 4;
    check(test);
  }
}

TEST_P(AttentionFeatures, TermsOnLongLinesAndInTilesOfSeveralHeads) {
  for (int i = 0; i < (on_gpu() ? 16 : 2); ++i) {
    AttentionCase test{.dtype = kFloatTypes[i % 2], .block = 16 << i / 2 % 4, .batches = 2, .heads = 4};
    test.key_heads = 1;
    test.queries = i % 2 == 0 ? 12 : 1100;
    test.keys = i % 2 == 0 ? 1100 : 12;
    test.dim = on_gpu() && i >= 8 ? 72 : 8;
    test.bias = {{one_or(2), one_or(4), test.queries, *test.keys}};
    if (i % 3 == 0) test.bias->storage = {.block = 16 << random.below(3), .transposed = random.chance(0.5)};
    if (i % 3 == 1) test.bias->shape[2 + i % 2] = 1;
    if (i % 5 == 0) test.relative = {{}};
    if (i % 7 == 0) test.dropout = 0.25;
    check(test);
  }
}

TEST_P(AttentionFeatures, DropoutFollowsItsMask) {
  for (const double dropout : {0.1, 0.5, 0.9, 1.0}) {
    AttentionCase test = base();
    test.key_heads = one_or(2);
    test.dropout = dropout;
    test.causal = dropout == 0.5;
    test.has_grad_lse = true;
    check_variants(test);
  }
}

TEST_P(AttentionFeatures, DropoutMasksAreRandomAndTheSameOnEveryDevice) {
  const Dims shape = {2, 2, 100, 150};
  const Grid mask = recover_dropout_mask(shape, 0.3, 5, {}, device());
  EXPECT_TRUE(same(mask, recover_dropout_mask(shape, 0.3, 5)));
  EXPECT_TRUE(same(mask, recover_dropout_mask(shape, 0.3, 7, -2, device())));
  const auto share = [&](const Grid& grid) {
    return static_cast<double>(grid.count()) / static_cast<double>(shape.product());
  };
  // Five standard deviations.
  constexpr double kMargin = 0.012;
  EXPECT_NEAR(share(mask), 0.7, kMargin);
  EXPECT_NEAR(share(mask & recover_dropout_mask(shape, 0.3, 6, {}, device())), 0.49, kMargin);
  for (const Place step :
       {Place{1, 0, 0}, Place{2, 0, 0}, Place{0, 1, 0}, Place{0, 0, 1}, Place{0, 16, 16}}) {
    const Grid shifted(shape, [&](int64_t matrix, int64_t row, int64_t col) {
      return mask.at((matrix + step.matrix) % 4, (row + step.row) % shape[2], (col + step.col) % shape[3]);
    });
    EXPECT_NEAR(share(mask & shifted), 0.49, 1.5 * kMargin) << "shifted by " << step;
  }
}

TEST_P(AttentionFeatures, RandomCombinations) {
  for (int i = 0; i < (on_gpu() ? 300 : 60); ++i) {
    AttentionCase test = draw_shapes();
    draw_options(test);
    check(test);
  }
}

TEST_P(AttentionFeatures, RepeatedRunsGiveTheSameBits) {
  const int64_t tokens = on_gpu() ? 1000 : 200;
  for (const int block : sweep<int>({32}, {16, 64, 128})) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      AttentionCase test{.dtype = dtype, .block = block, .batches = 2, .key_heads = 1, .queries = tokens};
      test.deterministic = block == 128 && dtype == DType::kBFloat16;
      check_same_bits(test, test);
      test.deterministic = false;
      test.dropout = 0.2;
      test.relative = {{}};
      test.bias = {.shape = {1, tokens}};
      check_same_bits(test, test);
      test.relative = {};
      test.bias = {.shape = {tokens, tokens}, .dtype = DType::kFloat32};
      test.deterministic = true;
      check_same_bits(test, test);
    }
  }
}

// Five threads outnumber the key heads, so the CPU's backward pass takes two sweeps instead of one.
TEST_P(AttentionFeatures, TheNumberOfThreadsChangesNoBit) {
  if (on_gpu()) return;
  const std::vector<std::optional<BiasCase>> biases = {
      {}, BiasCase{{130, 210}}, BiasCase{{2, 1, 130, 210}}, BiasCase{{1, 210}}, BiasCase{{130, 1}}};
  for (const std::optional<BiasCase>& bias : biases) {
    AttentionCase test{.batches = 2, .key_heads = 1, .queries = 130, .keys = 210, .dim = 32, .bias = bias};
    test.dtype = random.chance(0.5) ? DType::kBFloat16 : DType::kFloat32;
    test.block = 16 << random.below(4);
    test.causal = true;
    test.lengths = {190, 100};
    if (!bias) test.relative = {{}};
    test.threads = 5;
    check(test);
    AttentionCase alone = test;
    alone.threads = 1;
    check_same_bits(test, alone);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionFeatures, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
