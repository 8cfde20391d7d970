// Attention on extreme scores, on NaN that it must not see, and past the limits of a launch.
#include "support/attention_case.h"

namespace brickwork::test {
namespace {

class AttentionExtremes : public AttentionTest {
 protected:
  static int64_t dim() { return on_gpu() ? 64 : 8; }
};

TEST_P(AttentionExtremes, PaddingOfEdgeBlocksHasNoWeight) {
  check_variants({.density = 1, .value = [](Input input, const Place&, double drawn) {
                    return input == Input::kQ ? 0 : input == Input::kV ? 1 : drawn;
                  }});
}

TEST_P(AttentionExtremes, OnlyTheFirstBlockColumnCounts) {
  for (const int block : {16, 32, 64, 128}) {
    check({.dtype = DType::kBFloat16,
           .block = block,
           .heads = 1,
           .queries = 256,
           .dim = dim(),
           .blocks = [](int64_t, int64_t, int64_t col) { return col == 0; },
           .value = [=](Input input, const Place& place,
                        double drawn) { return input != Input::kV  ? drawn
                                               : place.row < block ? 1
                                                                   : 100; }});
  }
}

/// The first columns make the score, and q and k share no other, so their gradients are not trivial.
auto huge_scores(double key) {
  return [=](Input input, const Place& place, double drawn) {
    if (input != Input::kQ && input != Input::kK) return drawn;
    if (place.col == 0) return input == Input::kQ ? 512 : key;
    return (place.col % 2 == 0) == (input == Input::kQ) ? drawn : 0;
  };
}

TEST_P(AttentionExtremes, EveryScoreIsHuge) {
  for (const double key : {-512.0, 512.0}) {
    for (const bool causal : {false, true})
      check_variants({.queries = 150, .dim = dim(), .causal = causal, .scale = 1, .value = huge_scores(key)});
  }
}

TEST_P(AttentionExtremes, HugeBiasOnWholeRows) {
  for (const int64_t cols : {1, 150}) {
    for (const double bias : {-1e9, static_cast<double>(std::numeric_limits<float>::lowest())}) {
      const auto value = [=](Input input, const Place& place, double drawn) {
        return input == Input::kBias && (place.row % 3 == 1 || place.col % 4 == 3) ? bias : drawn;
      };
      check_variants({.queries = 150,
                      .dim = dim(),
                      .bias = BiasCase{.shape = {150, cols}, .dtype = DType::kFloat32},
                      .value = value});
    }
  }
}

// Masks are often written so, and whole steps of a row may see nothing else.
TEST_P(AttentionExtremes, HugeBiasOnTheFirstKeys) {
  for (const double bias : {-1e4, -1e9, static_cast<double>(std::numeric_limits<float>::lowest())}) {
    const auto value = [=](Input input, const Place& place, double drawn) {
      return input == Input::kBias && place.col < 140 ? bias : drawn;
    };
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      check({.dtype = dtype,
             .queries = 200,
             .dim = dim(),
             .density = 1,
             .bias = BiasCase{.shape = {200, 200}, .dtype = DType::kFloat32},
             .value = value});
    }
  }
}

TEST_P(AttentionExtremes, ScoresRiseOrFallSteeplyAlongARow) {
  for (const double slope : {-0.5, 0.02, 0.5}) {
    const auto value = [=](Input input, const Place& place, double drawn) {
      if (place.col != 0 || (input != Input::kQ && input != Input::kK)) return drawn;
      return input == Input::kQ ? 8 : slope * static_cast<double>(place.row);
    };
    AttentionCase test{.heads = 1, .queries = 70, .keys = 700, .dim = dim(), .scale = 0.125, .value = value};
    check_variants(test);
    test.queries = 2;
    test.keys = 2100;
    test.inference = true;
    check_variants(test);
  }
}

TEST_P(AttentionExtremes, NaNPastTheLengthsChangesNoBit) {
  for (const int block : sweep<int>({32}, {16, 64, 128})) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      for (const bool has_extras : {false, true}) {
        AttentionCase test{.dtype = dtype, .block = block, .batches = 3, .queries = 150, .dim = dim()};
        test.density = 0.9;
        test.lengths = {5, 71, 128};
        test.has_grad_lse = true;
        if (has_extras) test.bias = {test.scores_shape()};
        if (has_extras) test.relative = {{}};
        AttentionCase clean = test;
        clean.poisons_padding = false;
        check_same_bits(test, clean);
      }
    }
  }
}

// Kernels that merge neighbouring block rows, or columns, must not multiply such a block by 0.
TEST_P(AttentionExtremes, NaNReachesOnlyTheBlocksThatKeepIt) {
  for (const Input poisoned : {Input::kQ, Input::kK, Input::kV, Input::kGradOut}) {
    for (const int block : sweep<int>({16, 32}, {64, 128})) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
        check({.dtype = dtype,
               .block = block,
               .heads = 1,
               .queries = int64_t{6} * block,
               .dim = dim(),
               .blocks = [](int64_t, int64_t row, int64_t col) { return col == row || col == (row + 3) % 6; },
               .value =
                   [=](Input input, const Place& place, double drawn) {
                     return input == poisoned && place.row / block == 1 ? kNaN : drawn;
                   }});
      }
    }
  }
}

// Rows this long take one backward pass on Hopper.
TEST_P(AttentionExtremes, NaNAndHugeScoresInLongRowsOfLargeBlocks) {
  for (const int64_t dim : sweep<int64_t>({8}, {72})) {
    AttentionCase test{
        .dtype = DType::kBFloat16, .block = 128, .heads = 1, .queries = 256, .keys = 768, .dim = dim};
    test.blocks = [](int64_t, int64_t row, int64_t col) { return row == 1 || col != 5; };
    test.value = [](Input input, const Place& place, double drawn) {
      return input == Input::kK && place.row >= 640 ? kNaN : drawn;
    };
    check(test);
    test.scale = 1;
    test.value = huge_scores(512);
    check(test);
  }
}

// On a GPU, some parts of these rows have no weight, and some have NaN.
TEST_P(AttentionExtremes, NaNAndHugeScoresInRowsThatAreCut) {
  AttentionCase test{.block = 32, .heads = 1, .queries = 64, .keys = 1280, .dim = 8};
  test.blocks = [](int64_t, int64_t row, int64_t col) { return row == 1 || col < 30; };
  for (const Input poisoned : {Input::kK, Input::kV}) {
    test.value = [=](Input input, const Place& place, double drawn) {
      return input == poisoned && place.row >= 960 ? kNaN : drawn;
    };
    check(test);
  }
  test.scale = 1;
  test.value = huge_scores(-512);
  check(test);
  test.bias = {test.scores_shape()};
  for (const double bias : {-1e9, double{std::numeric_limits<float>::lowest()}, -kInfinity}) {
    test.value = [=](Input input, const Place& place, double drawn) {
      return input == Input::kBias && (place.col < 700 || place.row % 5 == 1) ? bias : drawn;
    };
    check(test);
  }
}

// NaN makes the Hopper tier compute a pass again, after it has added to these gradients.
TEST_P(AttentionExtremes, NaNInOneHeadLeavesTheOthersGradientsOfTermsRight) {
  for (const bool has_bias : {false, true}) {
    AttentionCase test{.dtype = DType::kBFloat16, .queries = 96, .dim = dim()};
    test.value = [](Input input, const Place& place, double drawn) {
      return input == Input::kV && place.matrix == 0 ? kNaN : drawn;
    };
    if (has_bias) test.bias = {test.scores_shape()};
    if (!has_bias) test.relative = {{.table_batch = {1, test.heads}}};
    check(test);
  }
}

TEST_P(AttentionExtremes, NaNInTokensThatNoBlockCoversHasNoEffect) {
  for (const int block : {16, 32, 64, 128}) {
    check({.dtype = DType::kBFloat16,
           .block = block,
           .heads = 1,
           .queries = int64_t{3} * block,
           .dim = dim(),
           .blocks = [](int64_t, int64_t row, int64_t col) { return row != 1 && col != 1; },
           .value = [=](Input, const Place& place,
                        double drawn) { return place.row / block == 1 ? kNaN : drawn; }});
  }
}

TEST_P(AttentionExtremes, OneNaNScoreSpoilsItsRowAlone) {
  for (const int64_t key : {0, 77, 149}) {
    check_variants({.heads = 1,
                    .queries = 150,
                    .dim = dim(),
                    .density = 1,
                    .bias = BiasCase{{150, 150}},
                    .value = [=](Input input, const Place& place, double drawn) {
                      return input == Input::kBias && place.row == 33 && place.col == key ? kNaN : drawn;
                    }});
  }
}

TEST_P(AttentionExtremes, ThousandsOfBlocksInALine) {
  for (const int64_t blocks : sweep<int64_t>({2049}, {1025})) {
    for (const int block : sweep<int>({16}, {64})) {
      AttentionCase test{.dtype = DType::kBFloat16, .block = block, .heads = 1, .dim = on_gpu() ? 16 : 2};
      test.density = 1;
      test.queries = 17;
      test.keys = blocks * block;
      check(test);
      std::swap(test.queries, *test.keys);
      check(test);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionExtremes, testing::ValuesIn(all_tiers()), tier_name);

class AttentionLaunchLimits : public AttentionTest {
 protected:
  static constexpr int64_t kMany = 65'537;

  static AttentionCase base() {
    return {.dtype = DType::kBFloat16, .heads = 1, .queries = 2, .dim = on_gpu() ? 8 : 1};
  }
};

TEST_P(AttentionLaunchLimits, ManyBatchesOrHeads) {
  AttentionCase test = base();
  test.batches = kMany;
  test.mask_batch = {kMany, 1};
  check(test);
  test = base();
  test.heads = kMany;
  check(test);
}

TEST_P(AttentionLaunchLimits, ManyBlockRowsOrColumns) {
  AttentionCase test = base();
  test.density = 0.01;
  test.queries = kMany * test.block;
  test.keys = 3;
  check(test);
  std::swap(test.queries, *test.keys);
  check(test);
}

/// The CPU tiers share the code that deals out tasks.
std::vector<Tier> gpu_tiers_and_one_cpu_tier() {
  std::vector<Tier> tiers = all_tiers();
  std::erase_if(tiers, [](const Tier& tier) { return !tier.device.is_cuda() && tier.name != "baseline"; });
  return tiers;
}

INSTANTIATE_TEST_SUITE_P(Tiers, AttentionLaunchLimits, testing::ValuesIn(gpu_tiers_and_one_cpu_tier()),
                         tier_name);

}  // namespace
}  // namespace brickwork::test
