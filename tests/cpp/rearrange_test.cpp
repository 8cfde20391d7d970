#include "support/rearrange_case.h"

namespace brickwork::test {
namespace {

using How = Rearrangement;

class Rearrange : public RearrangeTest {
 protected:
  DType any_float() { return any_of(kFloatTypes, random); }

  /// Into the derived layout, and into an unrelated one.
  void sweep(RearrangeCase test) {
    check(test);
    test.target = {.block = test.x.block};
    check(test);
  }

  /// For a batch of one axis of even size, and even numbers of block rows and columns.
  static std::vector<How> every_kind() {
    return {How::split(2),     How::split(2, -2),      How::merge(2),
            How::merge(2, -2), How::repeat({2, 1, 2}), How::repeat_interleave(3)};
  }
};

TEST_P(Rearrange, EveryDtype) {
  for (const DType dtype : kAllTypes) {
    for (const How& how : {How::split(2), How::repeat({3, 1, 2})})
      check({.how = how,
             .shape = {2, 16, 64},
             .dtype = dtype,
             .x = {.block = 16},
             .target = {{.block = 16, .density = 0.8}}});
  }
}

TEST_P(Rearrange, EveryKindAndBlockSize) {
  for (const int block : {16, 32, 64}) {
    for (const How& how : every_kind())
      sweep({.how = how, .shape = {2, 2 * block, 2 * block}, .dtype = any_float(), .x = {.block = block}});
  }
  for (const int block : {128, 256}) {
    check({.how = How::split(2), .shape = {block, 2 * block}, .x = {.block = block}});
    check({.how = How::repeat({2, 1}),
           .shape = {block, block},
           .dtype = DType::kBFloat16,
           .x = {.block = block}});
  }
}

TEST_P(Rearrange, SplitAndMerge) {
  for (const int axis : {-1, -2}) {
    for (const int parts : {1, 2, 3, 6}) {
      const auto shape = [&](const Dims& batch, int64_t along, int64_t other) {
        return axis == -1 ? with_matrix(batch, other, along) : with_matrix(batch, along, other);
      };
      // The other axis is ragged.
      for (const Dims& batch : {Dims{}, Dims{2, 3}})
        sweep({.how = How::split(parts, axis),
               .shape = shape(batch, 96, 21),
               .dtype = any_float(),
               .x = {.block = 16}});
      sweep({.how = How::merge(parts, axis),
             .shape = shape({2, 6}, 32, 21),
             .dtype = any_float(),
             .x = {.block = 16}});
    }
  }
  sweep({.how = How::split(2, 1), .shape = {2, 64, 32}, .x = {.block = 16}});
  sweep({.how = How::merge(1), .shape = {21, 37}, .x = {.block = 16}});
}

TEST_P(Rearrange, Repeat) {
  for (const Dims& counts : {Dims{1, 1, 1, 1}, Dims{2, 1, 1, 1}, Dims{1, 3, 1, 1}, Dims{1, 1, 2, 1},
                             Dims{1, 1, 1, 3}, Dims{2, 2, 2, 2}, Dims{2, 1, 1, 2, 1, 1}}) {
    sweep({.how = How::repeat(counts), .shape = {2, 3, 16, 32}, .dtype = any_float(), .x = {.block = 16}});
  }
  sweep({.how = How::repeat({3, 2, 1}), .shape = {2, 32, 37}, .x = {.block = 16}});
  sweep({.how = How::repeat({2, 1, 3}), .shape = {21, 32}, .dtype = DType::kFloat16, .x = {.block = 16}});
}

TEST_P(Rearrange, RepeatInterleave) {
  for (const int axis : {0, 1, 2, -3, -5}) {
    for (const int count : {1, 3})
      sweep({.how = How::repeat_interleave(count, axis),
             .shape = {2, 3, 2, 9, 20},
             .dtype = any_float(),
             .x = {.block = 16}});
  }
}

TEST_P(Rearrange, BlockRowsOfSeveralMaskWords) {
  const Storage x{.block = 16, .density = 0.3};
  sweep({.how = How::split(3), .shape = {2, 3, 99 * 16}, .x = x});
  sweep({.how = How::merge(3), .shape = {6, 3, 31 * 16}, .x = x});
  sweep({.how = How::repeat({1, 5}), .shape = {18, 13 * 16}, .x = x});
  sweep({.how = How::repeat({5, 1}), .shape = {13 * 16, 18}, .x = x});
}

TEST_P(Rearrange, ExpandedLayouts) {
  for (const Dims& batch : {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}}) {
    const Storage expanded{.block = 16, .source_batch = batch};
    for (const How& how : {How::split(2), How::merge(2), How::repeat_interleave(2, 1)})
      check({.how = how, .shape = {2, 3, 2, 5, 64}, .dtype = any_float(), .x = expanded});
    check({.how = How::repeat({2, 1, 1, 1, 2}),
           .shape = {1, 3, 2, 5, 32},
           .x = {.block = 16},
           .target = expanded});
  }
}

TEST_P(Rearrange, NothingToMove) {
  const Storage empty{.block = 16, .blocks = [](auto...) { return false; }};
  for (const How& how : every_kind()) {
    sweep({.how = how, .shape = {2, 32, 32}, .x = empty});
    check({.how = how, .shape = {2, 32, 32}, .x = {.block = 16}, .target = empty});
    for (const Dims& shape : {Dims{0, 32, 32}, Dims{2, 0, 32}, Dims{2, 32, 0}})
      check({.how = how, .shape = shape, .x = {.block = 16}});
  }
  for (const How& how :
       {How::repeat({0, 1, 1}), How::repeat({2, 0, 1}), How::repeat({1, 2, 0}), How::repeat_interleave(0)})
    sweep({.how = how, .shape = {2, 32, 32}, .x = {.block = 16}});
}

TEST_P(Rearrange, GradientsKeepNanAndInfinities) {
  for (const DType dtype : kFloatTypes)
    check({.how = How::repeat({3, 1, 1}),
           .shape = {20, 40},
           .dtype = dtype,
           .x = {.block = 16},
           .gradient = Draw::kSpecial});
}

// Large enough for several threads, and for several tasks on each.
TEST_P(Rearrange, ManyBlocks) {
  check({.how = How::split(4), .shape = {2, 256, 512}, .x = {.block = 16, .density = 0.7}});
}

TEST_P(Rearrange, HalfGradientsDoNotSaturate) {
  // Adding one stops changing a bfloat16 at 256, and a float16 at 2048.
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    check({.how = How::repeat_interleave(2304),
           .shape = {1, 2, 16},
           .dtype = dtype,
           .x = {.block = 16},
           .target = {{.block = 16, .density = 1}},
           .gradient = Draw::kOnes});
  }
}

TEST_P(Rearrange, IrregularMemory) {
  for (const Memory memory : kIrregularMemories) {
    for (const DType dtype : kOneTypePerSize) {
      check({.how = How::repeat({2, 1, 2}),
             .shape = {21, 32},
             .dtype = dtype,
             .x = {.block = 16, .memory = memory},
             .target = {{.block = 16, .memory = writable(memory)}}});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Rearrange, testing::ValuesIn(cpu_tiers_and_one_gpu_tier()), tier_name);

}  // namespace
}  // namespace brickwork::test
