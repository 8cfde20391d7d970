#include "support/attention_case.h"

#include <omp.h>

#include <deque>

#include "brickwork/attention.h"
#include "support/attention_reference.h"
#include "support/elements.h"

namespace brickwork::test {
namespace {

constexpr std::uint64_t kSeed = 0x123456789ABCDEFU;

/// Little-endian, so the first bytes of an int64 are its value in any narrower type.
Tensor integer_tensor(const std::vector<int64_t>& values, const Dims& shape, DType dtype, Device device) {
  const Tensor host(shape, dtype);
  const std::size_t bytes = element_size(dtype);
  for (std::size_t i = 0; i < values.size(); ++i)
    std::memcpy(host.data<std::byte>() + i * bytes, &values[i], bytes);
  return host.to(device);
}

struct Output {
  std::string name;
  Operand operand;
};

/// Draws the inputs of a case and runs both directions.
class BothPasses {
 public:
  BothPasses(const AttentionCase& test, Device device, Random& random)
      : test_(test), device_(device), random_(random), inputs_{{}, {}, {}, draw_mask()} {
    context_.allow_tf32 = test.allow_tf32;
    context_.deterministic = test.deterministic;
    inputs_.q = draw_heads(Input::kQ, test.q_shape(), values.q);
    inputs_.k = draw_heads(Input::kK, test.k_shape(), values.k);
    inputs_.v = draw_heads(Input::kV, test.v_shape(), values.v);
    inputs_.causal = test.causal;
    inputs_.scale = test.scale;
    inputs_.dropout = test.dropout;
    inputs_.seed = kSeed;
    if (!test.lengths.empty()) inputs_.lengths = integers(test.lengths, {test.batches}, test.lengths_dtype);
    const Dims rows = {test.batches, test.heads, test.queries};
    const DType wide = test.dtype == DType::kFloat64 ? test.dtype : DType::kFloat32;
    const Tensor statistics({test.batches, test.heads, test.queries, 2}, wide, device, context_);
    const AttentionOutputs results{add_heads("out", test.out_shape()), statistics,
                                   add_output("lse", {rows, DType::kFloat32, {}, device, random})};
    AttentionGradients gradients{add_heads("grad_q", test.q_shape()), add_heads("grad_k", test.k_shape()),
                                 add_heads("grad_v", test.v_shape())};
    if (test.bias) draw_bias(*test.bias, gradients);
    for (const RelativeCase& term : test.relative) draw_relative(term, gradients);
    const TensorView grad_out = draw_heads(Input::kGradOut, test.out_shape(), values.grad_out);
    const std::optional<TensorView> grad_lse = draw_grad_lse(rows);

    const int usual_threads = omp_get_max_threads();
    if (test.threads != 0) omp_set_num_threads(test.threads);
    if (test.inference) {
      attention(inputs_, {results.out, {}, results.lse}, context_);
      outputs.erase(outputs.begin() + 2, outputs.end());
    } else {
      attention(inputs_, results, context_);
      attention_backward(inputs_, results, grad_out, grad_lse, gradients, context_);
    }
    omp_set_num_threads(usual_threads);
  }

  Values downloaded(std::size_t output) {
    outputs[output].operand.download();
    return outputs[output].operand.values();
  }

  /// Between the order of the API and that of the operands, in either direction.
  Values reordered(Values from, const Dims& from_shape) const {
    if (!test_.tokens_first) return from;
    Values to(from.size());
    const int64_t width = from_shape[3];
    for (int64_t row = 0; row * width < std::ssize(from); ++row) {
      const int64_t inner = row % from_shape[2];
      const int64_t outer = row / from_shape[2] % from_shape[1];
      const int64_t batch = row / from_shape[2] / from_shape[1];
      std::copy_n(&from[row * width], width,
                  &to[((batch * from_shape[2] + inner) * from_shape[1] + outer) * width]);
    }
    return to;
  }

  Dims swapped(Dims dims) const {
    if (test_.tokens_first) std::swap(dims[1], dims[2]);
    return dims;
  }

  AttentionValues values;
  /// In the order of `reference_attention`.
  std::vector<Output> outputs;

 private:
  AttentionMask draw_mask() {
    const int block = test_.block;
    const Dims scores = with_matrix(test_.mask_batch, test_.queries, test_.k_shape()[2]);
    const Dims shape =
        with_matrix(test_.mask_batch, ceil_div(scores[-2], block), ceil_div(scores[-1], block));
    int64_t remaining = shape.product();
    const Grid& blocks = values.blocks.emplace(
        shape, test_.blocks ? test_.blocks : [&](int64_t, int64_t, int64_t) {
          return --remaining == 0 || random_.chance(test_.density);
        });
    if (test_.pairs) {
      const Grid& pairs = values.pairs.emplace(scores, [&](int64_t matrix, int64_t row, int64_t col) {
        return blocks.at(matrix, row / block, col / block) && test_.pairs(matrix, row, col);
      });
      return pattern_.emplace(Pattern::from_mask(pairs.tensor(device_), block, context_));
    }
    Layout layout = test_.transposed ? Layout::from_grid(blocks.transposed().tensor(device_), block,
                                                         Dims{scores[-1], scores[-2]}, context_)
                                           .transposed()
                                     : Layout::from_grid(blocks.tensor(device_), block,
                                                         Dims{scores[-2], scores[-1]}, context_);
    if (test_.expanded_batch) layout = layout.expand(*test_.expanded_batch, context_);
    return layout_.emplace(layout);
  }

  bool is_poisoned(int64_t batch, int64_t token) const {
    return test_.poisons_padding && !test_.lengths.empty() && token >= test_.lengths[batch];
  }

  TensorView heads_view(const Operand& operand) const {
    TensorView view = operand.view().values;
    view.shape = swapped(view.shape);
    view.strides = swapped(view.strides);
    return view;
  }

  /// Scores have a standard deviation of 4/3, so that no weight is negligible and none is like the others.
  TensorView draw_heads(Input input, const Dims& shape, Values& drawn) {
    const Storage storage{.memory = test_.memory[static_cast<int>(input)]};
    Operand& operand = operands_.emplace_back(swapped(shape), test_.dtype, storage, device_, random_);
    const double limit = input == Input::kQ || input == Input::kK ? 2 : 1;
    const auto value = [&](Place place) {
      if (test_.tokens_first) {
        place = {place.matrix / shape[2] * shape[1] + place.row, place.matrix % shape[2], place.col};
      }
      const double number = random_.uniform(-limit, limit);
      if (!test_.lengths.empty() && is_poisoned(place.matrix / shape[1], place.row)) return kNaN;
      return test_.value ? test_.value(input, place, number) : number;
    };
    drawn = reordered(operand.fill(value), operand.shape());
    return heads_view(operand);
  }

  std::optional<TensorView> draw_grad_lse(const Dims& rows) {
    if (!test_.has_grad_lse) return {};
    const Storage storage{.memory = test_.memory[static_cast<int>(Input::kGradOut)]};
    Operand& operand = operands_.emplace_back(rows, DType::kFloat32, storage, device_, random_);
    values.grad_lse = operand.fill([&](const Place& place) {
      const double number = random_.uniform(-3, 3);
      return is_poisoned(place.matrix, place.col) ? kNaN : number;
    });
    return operand.view().values;
  }

  void draw_bias(const BiasCase& bias, AttentionGradients& gradients) {
    const Dims& shape = bias.shape;
    Operand& operand =
        operands_.emplace_back(shape, bias.dtype.value_or(test_.dtype), bias.storage, device_, random_);
    const bool is_per_batch = shape.rank() == 4 && shape[0] == test_.batches;
    values.bias = operand.fill([&](const Place& place) {
      const double number = random_.uniform(-2, 2);
      if (random_.chance(bias.masked)) return -kInfinity;
      if (is_per_batch && is_poisoned(place.matrix / shape[1], std::max(place.row, place.col))) return kNaN;
      return test_.value ? test_.value(Input::kBias, place, number) : number;
    });
    inputs_.bias = operand.view();
    if (bias.wants_gradient) gradients.bias = add_output("grad_bias", operand.alike(test_.output_memory));
  }

  void draw_relative(const RelativeCase& form, AttentionGradients& gradients) {
    RelativeValues& drawn = values.relative.emplace_back();
    Operand& table =
        operands_.emplace_back(with_matrix(form.table_batch, form.highest - form.lowest + 1, test_.dim),
                               test_.dtype, Storage{}, device_, random_);
    drawn.table = table.fill([&](const Place&) { return random_.uniform(-1, 1) / std::sqrt(test_.dim); });
    RelativeTerm term{.table = table.view().values, .lowest = form.lowest, .highest = form.highest};
    const auto draw_side = [&](int64_t tokens, bool has_valid, std::vector<int64_t>& positions,
                               std::vector<int64_t>& valid, std::optional<TensorView>& valid_view) {
      const Dims shape = {form.positions_batch[0], form.positions_batch[1], tokens};
      for (int64_t i = 0; i < shape.product(); ++i) {
        const bool counts = form.step != 0 && !random_.chance(0.004);
        positions.push_back(counts ? i % tokens * form.step
                                   : random_.below(2 * (form.highest - form.lowest) + 3) - 7);
        valid.push_back(!has_valid || random_.chance(form.step != 0 ? 0.996 : 0.7) ? 1 : 0);
      }
      if (has_valid) valid_view = integers(valid, shape, DType::kBool);
      return integers(positions, shape, form.positions_dtype);
    };
    term.query_positions = draw_side(test_.queries, form.has_query_valid, drawn.query_positions,
                                     drawn.query_valid, term.query_valid);
    term.key_positions = draw_side(test_.k_shape()[2], form.has_key_valid, drawn.key_positions,
                                   drawn.key_valid, term.key_valid);
    inputs_.relative.push_back(term);
    gradients.tables.push_back(add_output("the gradient of table " + std::to_string(gradients.tables.size()),
                                          table.alike(test_.output_memory)));
  }

  TensorView integers(const std::vector<int64_t>& numbers, const Dims& shape, DType dtype) {
    return tensors_.emplace_back(integer_tensor(numbers, shape, dtype, device_));
  }

  TensorView add_output(std::string name, Operand operand) {
    return outputs.emplace_back(Output{std::move(name), std::move(operand)}).operand.view().values;
  }

  TensorView add_heads(const char* name, const Dims& shape) {
    add_output(name, {swapped(shape), test_.dtype, {.memory = test_.output_memory}, device_, random_});
    return heads_view(outputs.back().operand);
  }

  const AttentionCase& test_;
  Device device_;
  Random& random_;
  Context context_ = poisoned_context();
  std::optional<Layout> layout_;
  std::optional<Pattern> pattern_;
  std::deque<Operand> operands_;
  std::vector<Tensor> tensors_;
  AttentionInputs inputs_;
};

void print_extras(std::ostream& out, const AttentionCase& test) {
  if (test.causal) out << ", causal";
  if (!test.lengths.empty()) out << ", " << test.lengths_dtype << " lengths";
  for (std::size_t i = 0; i < std::min<std::size_t>(test.lengths.size(), 8); ++i)
    out << ' ' << test.lengths[i];
  if (test.bias) {
    out << ", bias " << test.bias->dtype.value_or(test.dtype) << ' ' << test.bias->shape << ' '
        << test.bias->storage << " with a share of " << test.bias->masked << " -inf";
  }
  for (const RelativeCase& term : test.relative) {
    out << ", relative " << term.lowest << " to " << term.highest << " table " << term.table_batch << ' '
        << term.positions_dtype << " positions " << term.positions_batch << " in steps of " << term.step
        << (term.has_query_valid ? " query_valid" : "") << (term.has_key_valid ? " key_valid" : "");
  }
  if (test.scale) out << ", scale " << *test.scale;
  if (test.dropout != 0) out << ", dropout " << test.dropout;
  if (test.has_grad_lse) out << ", grad_lse";
  if (test.deterministic) out << ", deterministic";
  if (test.inference) out << ", no statistics";
  if (test.threads != 0) out << ", " << test.threads << " threads";
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const AttentionCase& test) {
  out << test.dtype << (test.allow_tf32 ? " (TF32)" : "") << " q " << test.q_shape() << " k "
      << test.k_shape() << " v " << test.v_shape() << ", " << (test.pairs ? "pattern" : "layout")
      << " of block " << test.block << " batch " << test.mask_batch << (test.transposed ? " transposed" : "");
  if (test.expanded_batch) out << " expanded to " << *test.expanded_batch;
  if (!test.blocks) out << " p " << test.density;
  print_extras(out, test);
  constexpr std::array kNames = {"q", "k", "v", "grad_out", "outputs"};
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    const Memory memory = i < test.memory.size() ? test.memory[i] : test.output_memory;
    if (memory != Memory::kContiguous) out << ", " << kNames[i] << ' ' << Storage{.memory = memory};
  }
  if (test.tokens_first) out << ", stored as [batch, tokens, heads, dim]";
  return out << (test.value ? ", chosen values" : "");
}

Grid::Rule scattered_pairs(int block) {
  return [block](int64_t matrix, int64_t row, int64_t col) {
    if ((row / block + col / block) % 2 == 1) return true;
    const auto hash =
        static_cast<std::uint64_t>(matrix * 7919 + row * 104'729 + col * col) * 0x9E3779B97F4A7C15U;
    return (hash >> 40) % 3 != 0;
  };
}

Grid recover_dropout_mask(const Dims& shape, double dropout, std::uint64_t seed,
                          std::optional<int64_t> seed_offset, Device device) {
  Random random;
  const auto input = [&](int64_t tokens, int64_t width, double diagonal) {
    Operand operand({shape[0], shape[1], tokens, width}, DType::kFloat32, {.memory = Memory::kRepeated},
                    device, random);
    operand.fill([&](const Place& place) { return place.row == place.col ? diagonal : 0; });
    return operand;
  };
  const Operand q = input(shape[2], 1, 0);
  const Operand k = input(shape[3], 1, 0);
  const Operand v = input(shape[3], shape[3], 1);
  Operand out(shape, DType::kFloat32, {}, device, random);
  const Layout full = Layout::full({shape[2], shape[3]}, 64, device);
  const Tensor offset = integer_tensor({seed_offset.value_or(0)}, {1}, DType::kInt64, device);
  AttentionInputs inputs{q.view().values, k.view().values, v.view().values, full};
  inputs.dropout = dropout;
  inputs.seed = seed;
  if (seed_offset) inputs.seed_offset = offset;
  attention(inputs, {out.view().values}, poisoned_context());
  out.download();
  const Values weights = out.values();
  return {shape, [&](int64_t matrix, int64_t row, int64_t col) {
            return weights[out.index({matrix, row, col})] != 0;
          }};
}

void AttentionTest::check(const AttentionCase& test) {
  if (failed_enough()) return;
  SCOPED_TRACE(test);
  BothPasses run(test, device(), random);
  // Recovered on the CPU, as a seed must drop the same weights on every device.
  if (test.dropout != 0)
    run.values.dropout_mask = recover_dropout_mask(test.scores_shape(), test.dropout, kSeed);
  const Values out = run.reordered(run.downloaded(0), run.outputs[0].operand.shape());
  std::vector<Expected> expected = reference_attention(test, run.values, out);
  std::ostringstream faults;
  for (std::size_t i = 0; i < run.outputs.size(); ++i) {
    auto& [name, operand] = run.outputs[i];
    if (i < 5 && name != "lse") {
      const Dims shape = run.swapped(operand.shape());
      expected[i] = {run.reordered(std::move(expected[i].values), shape),
                     run.reordered(std::move(expected[i].tolerances), shape)};
    }
    const testing::AssertionResult result = operand.holds(expected[i]);
    if (!result) faults << name << ' ' << operand.shape() << ": " << result.message() << '\n';
    // The gradients build on the forward pass, so they would only repeat its fault.
    if (name == "lse" && !faults.str().empty()) break;
  }
  if (!faults.str().empty()) ADD_FAILURE() << faults.str();
}

void AttentionTest::check_variants(const AttentionCase& test) {
  constexpr int kVariants = 8;
  for (int i = 0; i < (on_gpu() ? kVariants : 1); ++i) {
    const int number = variants_checked_++ % kVariants;
    AttentionCase variant = test;
    variant.dtype = (number + number / 4) % 2 == 0 ? DType::kBFloat16 : DType::kFloat32;
    variant.block = 16 << number % 4;
    check(variant);
  }
}

void AttentionTest::check_same_bits(const AttentionCase& first, const AttentionCase& second) {
  if (failed_enough()) return;
  SCOPED_TRACE(first);
  Random same = random;
  BothPasses expected(first, device(), random);
  BothPasses actual(second, device(), same);
  for (std::size_t i = 0; i < actual.outputs.size(); ++i) {
    EXPECT_TRUE(holds_elements(actual.outputs[i].operand, downloaded_elements(expected.outputs[i].operand),
                               Match::kBits))
        << actual.outputs[i].name << " differs between two runs";
  }
}

}  // namespace brickwork::test
