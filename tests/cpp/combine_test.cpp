#include "support/combine_case.h"

namespace brickwork::test {
namespace {

class Combine : public CombineTest {
 protected:
  DType any_dtype() { return random.chance(0.6) ? any_of(kFloatTypes, random) : any_of(kAllTypes, random); }

  void check_any_arithmetic(CombineCase test) {
    test.arithmetic = any_of(arithmetic_of(test.dtype), random);
    check(test);
  }

  /// Sparse, dense, both transposed, a column, a row and a scalar.
  static std::vector<CombineOperand> every_operand(const Dims& shape, int block) {
    return {{{.block = block}},
            {{.block = block, .transposed = true}},
            {},
            {{.transposed = true}},
            {.shape = with_matrix(batch_of(shape), shape[-2], 1)},
            {.shape = with_matrix(batch_of(shape), 1, shape[-1])},
            {.shape = Dims{1, 1}}};
  }
};

TEST_P(Combine, EveryDtypeAndArithmetic) {
  const Dims shape = {2, 40, 48};
  for (const DType dtype : kAllTypes) {
    for (const Arithmetic arithmetic : arithmetic_of(dtype)) {
      for (const CombineOperand& y :
           {CombineOperand{{.block = 16}}, CombineOperand{.shape = Dims{2, 40, 1}}}) {
        check({.shape = shape,
               .dtype = dtype,
               .arithmetic = arithmetic,
               .y = y,
               .out = {.block = 16},
               .x_shares_layout = true});
      }
    }
  }
}

TEST_P(Combine, ComplexNumbersDivide) {
  for (const DType dtype : {DType::kComplex64, DType::kComplex128})
    check({.shape = {40, 48},
           .dtype = dtype,
           .arithmetic = Arithmetic::kDivide,
           .x = {{.block = 16}},
           .out = {.block = 16}});
}

TEST_P(Combine, EveryPairOfOperands) {
  for (const Dims& shape : {Dims{2, 32, 64}, Dims{37, 75}}) {
    for (const int block : {16, 32}) {
      for (const CombineOperand& x : every_operand(shape, block)) {
        for (const CombineOperand& y : every_operand(shape, block))
          check_any_arithmetic(
              {.shape = shape, .dtype = any_dtype(), .x = x, .y = y, .out = {.block = block}});
      }
    }
  }
}

TEST_P(Combine, LargeBlocks) {
  for (const int block : {64, 128, 256}) {
    const Dims shape = {block + 8, 2 * block - (block == 128 ? 3 : 0)};
    for (const CombineOperand& y : every_operand(shape, block)) {
      check_any_arithmetic({.shape = shape,
                            .dtype = any_dtype(),
                            .y = y,
                            .out = {.block = block, .density = 0.8},
                            .x_shares_layout = true});
    }
  }
}

TEST_P(Combine, OuterSumsAtEveryBlockSize) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kInt64}) {
    for (const int block : {16, 32, 64, 128}) {
      check({.shape = {2, 128, 256},
             .dtype = dtype,
             .x = {.shape = Dims{2, 128, 1}},
             .y = {.shape = Dims{2, 1, 256}},
             .out = {.block = block}});
    }
  }
}

// Large enough for several threads, and for several tasks on each.
TEST_P(Combine, ManyBlocks) {
  check({.shape = {3, 250, 300},
         .y = {{.block = 16, .transposed = true}},
         .out = {.block = 16, .density = 0.8},
         .x_shares_layout = true});
}

TEST_P(Combine, BetweenBlockSizes) {
  for (const int x : {16, 64, 256}) {
    for (const int out : {16, 32, 128}) {
      check_any_arithmetic({.shape = {140, 270},
                            .dtype = any_dtype(),
                            .x = {{.block = x}},
                            .y = {{.block = 32, .transposed = random.chance(0.5)}},
                            .out = {.block = out}});
    }
  }
}

// Any bits include subnormal numbers, NaN, and results that overflow.
TEST_P(Combine, FloatsRoundOnce) {
  for (const DType dtype : kFloatTypes) {
    for (const Arithmetic arithmetic : arithmetic_of(dtype)) {
      for (const Draw draw : {Draw::kAnyBits, Draw::kSpecial})
        check({.shape = {60, 64},
               .dtype = dtype,
               .arithmetic = arithmetic,
               .out = {.block = 32, .density = 1},
               .draw = draw});
    }
  }
}

TEST_P(Combine, BatchesBroadcastAndExpand) {
  const Dims shape = {2, 3, 2, 24, 40};
  for (const Dims& batch : {Dims{}, Dims{2}, Dims{2, 1, 1}, Dims{3, 1}, Dims{2, 1, 2}}) {
    const Storage expanded{.block = 16, .source_batch = batch};
    for (const CombineOperand& y :
         {CombineOperand{expanded}, CombineOperand{{.block = 16}, with_matrix(batch, 24, 40)},
          CombineOperand{.shape = with_matrix(batch, 24, 40)},
          CombineOperand{.shape = with_matrix(batch, 24, 1)}}) {
      check_any_arithmetic(
          {.shape = shape, .dtype = any_dtype(), .y = y, .out = expanded, .x_shares_layout = true});
    }
  }
}

TEST_P(Combine, TinyAndEmptySizes) {
  const Storage empty{.block = 16, .blocks = [](auto...) { return false; }};
  for (const Dims& shape : {Dims{1, 1}, Dims{1, 37}, Dims{37, 1}, Dims{0, 20}, Dims{20, 0}, Dims{0, 20, 20}})
    check_any_arithmetic({.shape = shape, .dtype = any_dtype(), .x = {{.block = 16}}, .out = {.block = 16}});
  check({.shape = {40, 50}, .x = {empty}, .out = {.block = 16}});
  check({.shape = {40, 50},
         .arithmetic = Arithmetic::kDivide,
         .x = {empty},
         .y = {empty},
         .out = {.block = 16}});
  check({.shape = {40, 50}, .out = empty});
}

TEST_P(Combine, IrregularMemory) {
  const Dims shape = {2, 32, 72};
  for (const Memory memory : kIrregularMemories) {
    for (CombineOperand y : every_operand(shape, 32)) {
      y.storage.memory = memory;
      check_any_arithmetic({.shape = shape,
                            .dtype = any_of(kOneTypePerSize, random),
                            .y = y,
                            .out = {.block = 32},
                            .x_shares_layout = true});
    }
    check_any_arithmetic({.shape = shape,
                          .dtype = DType::kFloat16,
                          .x = {{.memory = memory}},
                          .out = {.block = 32, .memory = writable(memory)},
                          .x_shares_layout = true});
  }
}

INSTANTIATE_TEST_SUITE_P(, Combine, testing::ValuesIn(cpu_tiers_and_one_gpu_tier()), tier_name);

}  // namespace
}  // namespace brickwork::test
