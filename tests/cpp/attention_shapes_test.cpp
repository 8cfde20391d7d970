// Attention without extras, over dtypes, sizes, layouts and memory.
#include "support/attention_case.h"
#include "support/elements.h"

namespace brickwork::test {
namespace {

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

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionShapes, testing::ValuesIn(all_tiers()), tier_name);

}  // namespace
}  // namespace brickwork::test
