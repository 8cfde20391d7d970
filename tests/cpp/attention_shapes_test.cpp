// Attention without extras, over dtypes, sizes, layouts and memory.
#include "support/attention_case.h"
#include "support/elements.h"

namespace brickwork::test {
namespace {

constexpr DType kHalf = DType::kFloat16;
constexpr DType kBFloat = DType::kBFloat16;
constexpr std::array kBlocks = {16, 32, 64, 128, 256};

class AttentionShapes : public AttentionTest {};

TEST_P(AttentionShapes, OneBlock) {
  for (const int block : {16, 32, 64, 128}) {
    for (const int64_t dim : sweep<int64_t>({64}, {128})) {
      check({.dtype = kBFloat, .block = block, .heads = 1, .queries = block, .dim = dim});
    }
  }
}

TEST_P(AttentionShapes, EveryDtypeAndBlockSize) {
  for (const int block : kBlocks) {
    for (const int64_t queries : sweep<int64_t>({block + 37}, {512})) {
      AttentionCase test{
          .block = block, .heads = on_gpu() ? 2 : 1, .queries = queries, .dim = on_gpu() ? 64 : 16};
      for (const DType dtype : kFloatTypes) {
        test.dtype = dtype;
        check(test);
      }
      test.dtype = DType::kFloat32;
      test.allow_tf32 = true;
      if (on_gpu()) check(test);
    }
  }
}

TEST_P(AttentionShapes, HeadDimensions) {
  for (const int64_t dim : {0, 1, 8, 16, 20, 32, 64, 80, 96, 128, 192, 256, 320}) {
    AttentionCase test{.heads = 1, .queries = on_gpu() ? 300 : 70, .dim = dim};
    check_variants(test);
    test.block = any_of(kBlocks, random);
    for (const DType dtype : sweep<DType>({any_of(kFloatTypes, random)}, {kHalf, DType::kFloat64})) {
      test.dtype = dtype;
      check(test);
    }
    test.dtype = DType::kFloat32;
    test.allow_tf32 = true;
    if (on_gpu()) check(test);
  }
}

TEST_P(AttentionShapes, ValueDimensionDiffers) {
  for (const auto& [dim, value_dim] :
       {std::pair{64, 128}, {128, 64}, {192, 128}, {16, 320}, {320, 8}, {33, 7}, {0, 24}, {24, 0}}) {
    check_variants({.heads = 1,
                    .queries = on_gpu() ? 200 : 50,
                    .dim = dim,
                    .value_dim = value_dim,
                    .has_grad_lse = true});
  }
}

TEST_P(AttentionShapes, TokenCounts) {
  for (const int64_t tokens : sweep<int64_t>({1, 2, 15, 17, 100, 129}, {63, 64, 65, 127, 128, 193, 257})) {
    check_variants({.queries = tokens});
  }
  check_variants({.heads = 1, .queries = 1000, .dim = on_gpu() ? 64 : 8, .density = 0.3});
}

TEST_P(AttentionShapes, CrossAttention) {
  for (const auto& [queries, keys] :
       {std::pair{1, 1000}, {1000, 1}, {3, 517}, {70, 300}, {300, 70}, {8, 130}}) {
    check_variants({.queries = queries, .keys = keys, .dim = on_gpu() ? 64 : 24});
  }
}

TEST_P(AttentionShapes, FewQueriesAgainstALongCache) {
  for (const int64_t queries : {1, 2, 5}) {
    check_variants({.heads = 1, .queries = queries, .keys = 5000, .dim = 32, .causal = true});
    check_variants({.heads = 8, .key_heads = 2, .queries = queries, .keys = 700, .causal = true});
    check_variants({.heads = 4, .key_heads = 1, .queries = queries, .keys = 300, .mask_batch = {1, 4}});
  }
}

TEST_P(AttentionShapes, Decoding) {
  for (int i = 0; i < 24; ++i) {
    AttentionCase test{
        .dtype = kFloatTypes[i % 4], .block = any_of(kBlocks, random), .batches = 2, .key_heads = 1};
    test.heads = any_of(std::array{1, 1, 2, 4, 12}, random);
    test.queries = 1 + random.below(2);
    test.keys = i % 3 == 0 ? 3100 : 1 + random.below(300);
    test.dim = any_of(std::array{16, 20, on_gpu() ? 128 : 32}, random);
    if (random.chance(0.2)) test.value_dim = 40;
    test.mask_batch = {2, 1};
    test.causal = random.chance(0.5);
    if (random.chance(0.3)) test.pairs = scattered_pairs(test.block);
    if (random.chance(0.3)) test.lengths = {1, 1500};
    test.tokens_first = random.chance(0.3);
    test.inference = true;
    check(test);
  }
}

// Hopper has a kernel for up to 16 rows, and the number of their tiles decides on its clusters.
TEST_P(AttentionShapes, DecodingInHalfTypes) {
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
TEST_P(AttentionShapes, EveryHalfKernel) {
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
TEST_P(AttentionShapes, OneBackwardPass) {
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
TEST_P(AttentionShapes, HalvedColumns) {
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

// Their tokens lie a multiple of 1024 bytes apart, which the CPU does not read in place.
TEST_P(AttentionShapes, ManyHeadsSideBySide) {
  for (const DType dtype : {kBFloat, DType::kFloat32}) {
    check({.dtype = dtype, .heads = 8, .queries = 20, .keys = 50, .tokens_first = true});
  }
}

TEST_P(AttentionShapes, NothingToDo) {
  check_variants({.batches = 0});
  check_variants({.heads = 0});
  check_variants({.heads = 0, .key_heads = 2});
  check_variants({.queries = 0});
  check_variants({.queries = 0, .keys = 40, .bias = BiasCase{{1, 40}}, .relative = {{}}});
  check_variants({.keys = 0, .has_grad_lse = true});
  check_variants({.keys = 0, .bias = BiasCase{{100, 1}}, .relative = {{}}});
}

TEST_P(AttentionShapes, EmptyRowsColumnsAndLayouts) {
  for (const int block : {16, 32, 64, 128}) {
    AttentionCase test{.dtype = block == 32 ? DType::kFloat32 : kBFloat,
                       .block = block,
                       .heads = 1,
                       .queries = int64_t{3} * block,
                       .dim = on_gpu() ? 64 : 16,
                       .has_grad_lse = true};
    test.blocks = [](int64_t, int64_t row, int64_t col) { return row != 1 && col != 1 && row + col < 4; };
    check(test);
    test.blocks = [](int64_t, int64_t, int64_t) { return false; };
    check(test);
  }
  check_variants(
      {.heads = 3, .mask_batch = {1, 3}, .blocks = [](int64_t head, int64_t, int64_t) { return head == 1; }});
}

TEST_P(AttentionShapes, GroupedHeadsAndLayoutBatches) {
  for (const Dims& batch : {Dims{}, Dims{1, 1}, Dims{2, 1}, Dims{1, 6}, Dims{2, 6}, Dims{1, 2}, Dims{2, 2}}) {
    AttentionCase test{.batches = 2,
                       .heads = 6,
                       .key_heads = 2,
                       .queries = on_gpu() ? 270 : 70,
                       .dim = on_gpu() ? 64 : 8,
                       .mask_batch = batch};
    check_variants(test);
    test.pairs = scattered_pairs(32);
    check_variants(test);
  }
  for (const int64_t heads : {2, 4, 8, 9})
    check_variants({.heads = heads, .key_heads = 1, .queries = 75, .dim = 32});
}

TEST_P(AttentionShapes, ExpandedAndTransposedLayouts) {
  for (const Dims& batch : {Dims{}, Dims{2, 1}, Dims{1, 3}}) {
    for (const bool transposed : {false, true}) {
      check_variants({.batches = 2,
                      .heads = 3,
                      .queries = on_gpu() ? 260 : 70,
                      .keys = 150,
                      .dim = on_gpu() ? 64 : 8,
                      .mask_batch = batch,
                      .expanded_batch = Dims{2, 3},
                      .transposed = transposed});
    }
  }
  check_variants({.queries = 130, .keys = 200, .mask_batch = {1, 2}, .transposed = true});
}

TEST_P(AttentionShapes, IrregularMemory) {
  for (const Memory memory : kIrregularMemories) {
    const bool repeats = writable(memory) != memory;
    for (int input = 0; input < (repeats ? 4 : 2); ++input) {
      AttentionCase test{.dtype = input % 2 == 0 ? kBFloat : DType::kFloat32,
                         .block = 16 << random.below(3),
                         .batches = 2,
                         .queries = on_gpu() ? 150 : 40,
                         .dim = on_gpu() ? 64 : 20,
                         .has_grad_lse = true,
                         .output_memory = writable(memory)};
      test.memory[input] = memory;
      if (!repeats) test.memory.fill(memory);
      check(test);
    }
  }
  for (const int64_t dim : {20, 64}) {
    check_variants(
        {.batches = 2, .heads = 4, .key_heads = 2, .queries = 70, .dim = dim, .tokens_first = true});
  }
}

TEST_P(AttentionShapes, HeadsThatShareALayoutFillOneTile) {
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
TEST_P(AttentionShapes, HeadsThatShareALayoutShareTheirLoads) {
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

TEST_P(AttentionShapes, FewLongLines) {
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
TEST_P(AttentionShapes, GlobalTokens) {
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
TEST_P(AttentionShapes, EveryKernelForCutLines) {
  for (const DType dtype : sweep<DType>({DType::kFloat32}, {kHalf, kBFloat})) {
    const int64_t tokens = dtype == DType::kFloat32 ? 1100 : 4200;
    AttentionCase test{.dtype = dtype, .heads = 1, .queries = 19, .keys = tokens, .dim = 5};
    check(test);
    std::swap(test.queries, *test.keys);
    check(test);
  }
}

TEST_P(AttentionShapes, CutLinesInFloat32) {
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
TEST_P(AttentionShapes, LongLinesOfUnequalLength) {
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
TEST_P(AttentionShapes, ScatteredSmallBlocks) {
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
TEST_P(AttentionShapes, ManyTiles) {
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

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionShapes, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
