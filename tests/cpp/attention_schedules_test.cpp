// Attention at the sizes that lead to each kernel of a GPU, and to each way of sharing or cutting its tiles.
#include "support/attention_case.h"
#include "support/elements.h"

namespace brickwork::test {
namespace {

class AttentionSchedules : public AttentionTest {};

// Hopper has a kernel for up to 16 rows, and the number of their tiles decides on its clusters.
TEST_P(AttentionSchedules, DecodingInHalfTypes) {
  const std::vector<std::pair<int, int>> rows = {{1, 1}, {1, 16}, {4, 1}, {4, 3}, {7, 2}, {24, 1}};
  for (int i = 0; i < (on_gpu() ? 60 : 4); ++i) {
    AttentionCase test{
        .dtype = i % 2 == 0 ? kHalf : kBFloat, .block = any_of(kBlocks, random), .key_heads = 2};
    const auto [group, queries] = any_of(rows, random);
    test.batches = i % 10 == 9 ? any_of(std::array{8, 25, 70, 140}, random) : 1 + random.below(3);
    test.heads = int64_t{2} * group;
    test.queries = queries;
    test.keys = 1 + random.below(i % 3 == 0 && test.batches < 25 ? 2500 : 450);
    test.dim = any_of(std::array{8, 64, 72, 128}, random);
    if (random.chance(0.3)) test.value_dim = any_of(std::array{24, 128}, random);
    test.mask_batch = {test.batches, any_of(std::array{int64_t{1}, int64_t{2}, test.heads}, random)};
    test.causal = random.chance(0.5);
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.3)) {
      for (int batch = 0; batch < test.batches; ++batch) test.lengths.push_back(random.below(*test.keys + 1));
    }
    test.tokens_first = random.chance(0.3);
    test.has_grad_lse = random.chance(0.5);
    check(test);
  }
  // Too few tiles for that kernel, and just enough.
  for (const int64_t batches : sweep<int64_t>({}, {1, 6})) {
    check({.dtype = kBFloat,
           .block = 64,
           .batches = batches,
           .heads = 4,
           .key_heads = 1,
           .queries = 2,
           .keys = 9000,
           .causal = true});
  }
}

// Hopper has kernels of their own for each of these. The sizes are small enough for NVIDIA's sanitizers.
TEST_P(AttentionSchedules, EveryHalfKernel) {
  for (const DType dtype : sweep<DType>({kBFloat}, {kHalf})) {
    for (const int64_t dim : sweep<int64_t>({24}, {72, 200})) {
      check({.dtype = dtype, .block = 32, .heads = 1, .queries = 3, .keys = 300, .dim = dim});
      check({.dtype = dtype, .block = 32, .heads = 1, .queries = 200, .dim = dim, .causal = true});
      check({.dtype = dtype,
             .block = 32,
             .heads = 1,
             .queries = 100,
             .dim = dim,
             .relative = {{.step = 1}},
             .dropout = 0.25});
      for (const bool deterministic : {false, true}) {
        check({.dtype = dtype,
               .block = 128,
               .heads = 1,
               .queries = 300,
               .keys = 570,
               .dim = dim,
               .density = 1,
               .deterministic = deterministic});
      }
    }
  }
}

// With large blocks, and at wide heads with many of them in a row, Hopper's backward pass is one.
TEST_P(AttentionSchedules, OneBackwardPass) {
  for (int i = 0; i < (on_gpu() ? 20 : 1); ++i) {
    AttentionCase test{.dtype = i % 2 == 0 ? kHalf : kBFloat, .block = i % 5 == 4 ? 256 : 128, .batches = 2};
    const bool is_wide = i % 4 >= 2;
    test.key_heads = 1 + random.below(2);
    test.heads = *test.key_heads * (i % 3 == 0 ? 3 : 1);
    test.keys = 1000 + random.below(300);
    test.queries = 1 + random.below(is_wide && i % 3 == 0 ? 330 : 1200);
    test.dim =
        is_wide ? any_of(std::array{128, 128, 100, 20}, random) : any_of(std::array{64, 64, 33, 8}, random);
    if (test.dim == 20 || random.chance(0.3)) test.value_dim = is_wide ? 75 : 21;
    test.mask_batch = {2, any_of(std::array{int64_t{1}, test.heads}, random)};
    test.density = is_wide ? 0.8 : 0.4;
    test.causal = random.chance(0.4);
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    test.tokens_first = random.chance(0.3);
    test.has_grad_lse = random.chance(0.5);
    check(test);
  }
  if (!on_gpu()) return;
  // Many tiles for each thread block, some of them empty; and long tiles, which are cut.
  for (const int64_t dim : {16, 72}) {
    const auto blocks = [](int64_t, int64_t row, int64_t col) { return col != 3 && (row + col) % 4 != 0; };
    check({.dtype = kBFloat,
           .block = 128,
           .batches = 4,
           .heads = 12,
           .queries = 300,
           .keys = 1100,
           .dim = dim,
           .value_dim = 8,
           .blocks = blocks,
           .causal = true});
    check({.dtype = kHalf,
           .block = 128,
           .heads = 1,
           .queries = 6000,
           .keys = 1100,
           .dim = dim,
           .value_dim = 8,
           .blocks = blocks});
  }
}

// Over 128 columns, Hopper's two consumers sum half of them each.
TEST_P(AttentionSchedules, HalvedColumns) {
  const std::vector<std::pair<int, int>> widths = {{256, 256}, {192, 128}, {129, 131}, {40, 250}, {200, 8}};
  for (int i = 0; i < (on_gpu() ? 30 : 1); ++i) {
    AttentionCase test{.dtype = i % 2 == 0 ? kHalf : kBFloat, .block = any_of(kBlocks, random), .batches = 2};
    std::tie(test.dim, test.value_dim) = widths[i % widths.size()];
    test.key_heads = 1;
    test.heads = any_of(std::array{1, 2, 4}, random);
    // Few tiles of many steps are cut.
    test.queries = 1 + random.below(i % 3 == 0 ? 40 : 300);
    test.keys = 1 + random.below(i % 3 == 0 ? 2500 : 300);
    if (i % 6 == 0) std::swap(test.queries, *test.keys);
    test.mask_batch = {2, any_of(std::array{int64_t{1}, test.heads}, random)};
    test.causal = random.chance(0.4);
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.4)) test.lengths = {37, 201};
    if (i % 7 == 1) test.dropout = 0.25;
    if (i % 7 == 2) test.bias = BiasCase{{i % 2 == 0 ? 1 : test.queries, *test.keys}};
    if (i % 7 == 3) test.relative = {{.step = i % 2}};
    test.tokens_first = random.chance(0.3);
    test.has_grad_lse = random.chance(0.5);
    check(test);
  }
  // Many tiles for each thread block: empty ones, short ones and one that alone is cut.
  for (const int block : sweep<int>({}, {32, 128})) {
    const auto blocks = [](int64_t, int64_t row, int64_t col) {
      return row != 3 && col != 3 && (row == col || row == 1 || col == 1);
    };
    check({.dtype = kBFloat, .block = block, .heads = 10, .queries = 2700, .dim = 136, .blocks = blocks});
  }
}

TEST_P(AttentionSchedules, HeadsThatShareALayoutFillOneTile) {
  for (int i = 0; i < (on_gpu() ? 16 : 4); ++i) {
    AttentionCase test{.dtype = i % 3 == 0 ? kHalf : kBFloat,
                       .block = 16 << i % 2,
                       .batches = 2,
                       .heads = i % 4 < 2 ? 8 : 4};
    test.key_heads = 2;
    test.queries = 70;
    test.keys = 150;
    test.dim = on_gpu() && i % 8 < 4 ? 128 : 24;
    test.mask_batch = {2, 2};
    test.density = 0.4;
    test.causal = random.chance(0.5);
    if (random.chance(0.4)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.4)) test.lengths = {37, 101};
    if (random.chance(0.3)) test.dropout = 0.25;
    test.has_grad_lse = random.chance(0.5);
    check(test);
  }
}

// With enough tiles, Hopper's two consumers take different heads of one. The last cases have long rows to
// cut.
TEST_P(AttentionSchedules, HeadsThatShareALayoutShareTheirLoads) {
  for (int i = 0; i < (on_gpu() ? 14 : 1); ++i) {
    AttentionCase test{
        .dtype = i % 2 == 0 ? kHalf : kBFloat, .block = 64 >> i % 3, .batches = on_gpu() ? 6 : 1};
    test.heads = 16;
    test.key_heads = 2;
    test.queries = 170;
    test.keys = i < 12 ? 230 : 2600;
    test.dim = i % 4 == 3 ? 24 : 72;
    test.value_dim = 16;
    test.mask_batch = {test.batches, 2};
    test.density = 0.5;
    if (i >= 12)
      test.blocks = [](int64_t matrix, int64_t row, int64_t col) {
        return (matrix == 3 && row == 1) || col == row;
      };
    test.causal = i % 12 >= 6;
    if (i % 5 == 1) test.pairs = scattered_pairs(test.block);
    if (i % 5 == 4) test.lengths = {37, 101, 230, 0, 64, 199};
    test.tokens_first = random.chance(0.3);
    test.has_grad_lse = true;
    check(test);
  }
}

TEST_P(AttentionSchedules, FewLongLines) {
  for (int i = 0; i < (on_gpu() ? 16 : 2); ++i) {
    AttentionCase test{
        .dtype = i % 3 == 0 ? kHalf : kBFloat, .block = 16 << i / 2 % 4, .batches = 2, .heads = 2};
    test.key_heads = 1 + random.below(2);
    test.queries = i % 2 == 0 ? 77 : 2100;
    test.keys = i % 2 == 0 ? 2100 : 77;
    test.dim = on_gpu() && i >= 8 ? 128 : 20;
    test.value_dim = 40;
    test.density = 0.8;
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.3)) test.lengths = {50, 1500};
    test.has_grad_lse = true;
    check(test);
  }
}

// A few lines are full and the others short. They lie in the first round of tiles and after it, and not first
// in their tiles.
TEST_P(AttentionSchedules, GlobalTokens) {
  for (int i = 0; i < (on_gpu() ? 12 : 1); ++i) {
    AttentionCase test{.dtype = i % 3 == 0 ? kHalf : kBFloat, .block = 16 << i % 4, .batches = 2};
    test.heads = on_gpu() ? 4 : 1;
    test.key_heads = i % 3 == 1 ? 1 : test.heads;
    test.queries = on_gpu() ? 2700 : 600;
    test.dim = i >= 8 ? 72 : 12;
    test.value_dim = 20;
    test.blocks = [last = (test.queries - 1) / test.block](int64_t, int64_t row, int64_t col) {
      return row == col || row == 1 || col == 1 || row == last || col == last;
    };
    test.causal = i % 6 == 5;
    if (i % 5 == 2) test.lengths = {2500, 300};
    if (i % 5 == 4) test.dropout = 0.25;
    test.has_grad_lse = true;
    check(test);
    if (i < 2) check_same_bits(test, test);
  }
}

// The sm80 kernel cuts lines from 1024 tokens on in float32, and from 4096 in half types.
TEST_P(AttentionSchedules, EveryKernelForCutLines) {
  for (const DType dtype : sweep<DType>({DType::kFloat32}, {kHalf, kBFloat})) {
    const int64_t tokens = dtype == DType::kFloat32 ? 1100 : 4200;
    AttentionCase test{.dtype = dtype, .heads = 1, .queries = 19, .keys = tokens, .dim = 5};
    check(test);
    std::swap(test.queries, *test.keys);
    check(test);
  }
}

TEST_P(AttentionSchedules, CutLinesInFloat32) {
  for (int i = 0; i < (on_gpu() ? 30 : 1); ++i) {
    AttentionCase test{.allow_tf32 = i % 5 == 4, .block = any_of(kBlocks, random), .batches = 2};
    test.key_heads = 1 + random.below(2);
    test.mask_batch = {2, 1 + random.below(2)};
    test.queries = i % 3 == 0 ? 1 + random.below(100) : 1100 + random.below(300);
    test.keys = i % 3 == 1 ? 1 + random.below(100) : 1100 + random.below(300);
    test.dim = i % 3 == 2 ? 9 : any_of(std::array{7, 64, 134, 300}, random);
    test.value_dim = i % 3 == 2 ? 14 : any_of(std::array{2, 64, 257}, random);
    if (i % 3 == 2) {
      test.blocks = [](int64_t matrix, int64_t row, int64_t col) {
        return row == col || row == 1 + matrix || col == 2;
      };
    }
    test.causal = random.chance(0.3);
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.3)) test.lengths = {37, 1050};
    if (i % 7 == 1) test.dropout = 0.25;
    if (i % 7 == 2) test.bias = BiasCase{{i % 2 == 0 ? 1 : test.queries, *test.keys}};
    if (i % 7 == 3) test.relative = {{.step = i % 2}};
    test.deterministic = i % 7 == 2 && i > 14;
    test.tokens_first = random.chance(0.3);
    test.has_grad_lse = random.chance(0.5);
    check(test);
    if (i % 7 != 2 || test.deterministic) check_same_bits(test, test);
  }
}

// Every tile is long, so that the parts compete for scratch.
TEST_P(AttentionSchedules, LongLinesOfUnequalLength) {
  for (const int block : sweep<int>({64}, {16, 128})) {
    const int64_t tokens = on_gpu() ? 9000 : 900;
    AttentionCase test{
        .dtype = kBFloat, .block = block, .batches = 5, .queries = 130, .keys = tokens, .dim = 8};
    test.heads = on_gpu() ? 8 : 1;
    test.density = 0.9;
    test.lengths = {tokens, 0, tokens / 3, 100, tokens - 7};
    check(test);
    std::swap(test.queries, *test.keys);
    check(test);
  }
}

// Large enough that Hopper gives each block row a warp.
TEST_P(AttentionSchedules, ScatteredSmallBlocks) {
  for (int i = 0; i < (on_gpu() ? 5 : 1); ++i) {
    AttentionCase test{.dtype = i % 2 == 0 ? kBFloat : kHalf, .batches = on_gpu() ? 13 : 1, .heads = 10};
    test.key_heads = i == 0 ? 10 : 2;
    test.queries = on_gpu() ? 690 : 40;
    test.keys = 2055;
    test.dim = i < 2 || i == 4 ? 10 : 66;
    test.value_dim = i == 3 ? 70 : 3;
    test.mask_batch = {1, 10};
    test.blocks = [](int64_t head, int64_t row, int64_t col) {
      return row != 5 && (col + 3 * row + head) % 8 == 0;
    };
    test.causal = i == 1 || i == 2;
    test.inference = i != 0;
    if (i == 4) test.scale = 3000;
    check(test);
  }
}

// Enough tiles that each thread block of a persistent kernel takes many.
TEST_P(AttentionSchedules, ManyTiles) {
  const int64_t tokens = on_gpu() ? 2048 : 512;
  const auto banded = [](int blocks) {
    return [=](int64_t, int64_t row, int64_t col) { return col <= row && row - col < blocks; };
  };
  const Grid::Rule global = [](int64_t, int64_t row, int64_t col) {
    return row == 0 || col == 0 || row == col;
  };
  const std::vector<AttentionCase> cases = {
      {.dtype = kBFloat, .block = 16, .mask_batch = {1, 2}, .density = 0.1},
      {.dtype = kHalf, .block = 32, .blocks = banded(5), .causal = true},
      {.dtype = kBFloat, .block = 64, .blocks = global},
      {.dtype = kHalf, .block = 64, .dim = 128, .mask_batch = {2, 2}, .density = 0.1},
      {.dtype = kBFloat, .block = 128, .dim = 128, .blocks = banded(2), .causal = true},
      {.dtype = kBFloat, .block = 128, .mask_batch = {2, 2}, .density = 0.15}};
  for (AttentionCase test : cases) {
    test.batches = 2;
    test.heads = on_gpu() ? 16 : 1;
    test.queries = tokens;
    if (!on_gpu()) test.dim /= 8;
    if (test.mask_batch.rank() != 0) test.mask_batch[1] = test.heads;
    check(test);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionSchedules, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
