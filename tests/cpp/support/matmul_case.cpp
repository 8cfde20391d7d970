#include "support/matmul_case.h"

#include <algorithm>

namespace brickwork::test {
namespace {

/// For a sum of `count` products of numbers between -1 and 1, with random signs. Its partial sums grow with
/// the root of the count, and tensor cores may truncate each. One wrong product is far larger.
double summation_bound(Precision precision, double count) {
  const double root = std::sqrt(count);
  const double inputs = precision.allow_tf32 ? 0x1p-9 * std::min(count, 2 * root) : 0;
  return inputs + working_roundoff(precision.dtype) * (2 * count + 16) * root;
}

struct Factor {
  const Operand& operand;
  Values values;
};

/// Adds the products of stored elements of one pair of matrices, and counts them.
void add_product(const MatmulCase& test, const Factor& a, int64_t a_matrix, const Factor& b, int64_t b_matrix,
                 double* sums, double* counts) {
  const int64_t width = test.b.block == 0 ? test.cols : test.b.block;
#pragma omp parallel for schedule(dynamic, 16) if (test.rows * test.inner * test.cols > (4 << 20))
  for (int64_t row = 0; row < test.rows; ++row) {
    double* row_sums = sums + row * test.cols;
    for (int64_t first = 0; first < test.cols; first += width) {
      const int64_t last = std::min(first + width, test.cols);
      double count = 0;
      for (int64_t k = 0; k < test.inner; ++k) {
        if (!a.operand.has({a_matrix, row, k}) || !b.operand.has({b_matrix, k, first})) continue;
        const double left = a.values[a.operand.index({a_matrix, row, k})];
        const double* right = &b.values[b.operand.index({b_matrix, k, 0})];
        for (int64_t col = first; col < last; ++col) row_sums[col] += left * right[col];
        ++count;
      }
      for (int64_t col = first; col < last; ++col) counts[row * test.cols + col] += count;
    }
  }
}

Expected reference_product(const MatmulCase& test, const Factor& a, const Factor& b, const Values& bias) {
  const int64_t elements = test.rows * test.cols;
  Values sums(test.out_batch.product() * elements);
  Values counts(sums.size());
  const Dims batch = broadcast(broadcast(test.a_batch, test.b_batch), test.out_batch);
  for (int64_t matrix = 0; matrix < batch.product(); ++matrix) {
    const int64_t offset = broadcast_index(test.out_batch, batch, matrix) * elements;
    add_product(test, a, broadcast_index(test.a_batch, batch, matrix), b,
                broadcast_index(test.b_batch, batch, matrix), sums.data() + offset, counts.data() + offset);
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (!bias.empty()) {
      sums[i] += bias[i % test.cols];
      counts[i] += counts[i] > 0 ? 1 : 0;
    }
    if (counts[i] > 0)
      counts[i] = summation_bound(test.precision, counts[i]) + rounding_bound(test.precision.dtype, sums[i]);
  }
  return {std::move(sums), std::move(counts)};
}

}  // namespace

std::vector<Precision> precisions_of(Device device) {
  std::vector<Precision> precisions = {
      {DType::kFloat16}, {DType::kBFloat16}, {DType::kFloat32}, {DType::kFloat64}};
  if (device.is_cuda()) precisions.push_back({DType::kFloat32, true});
  return precisions;
}

MatmulCase& MatmulCase::arrange(int sparse, int transposed, int block, double density) {
  for (Storage* storage : storages()) {
    storage->block = sparse % 2 != 0 ? block : 0;
    storage->transposed = transposed % 2 != 0;
    storage->density = density;
    sparse /= 2;
    transposed /= 2;
  }
  return *this;
}

std::ostream& operator<<(std::ostream& out, const MatmulCase& test) {
  return out << test.precision.dtype << (test.precision.allow_tf32 ? " as TF32" : "") << ": a "
             << with_matrix(test.a_batch, test.rows, test.inner) << ' ' << test.a << "; b "
             << with_matrix(test.b_batch, test.inner, test.cols) << ' ' << test.b << "; out "
             << with_matrix(test.out_batch, test.rows, test.cols) << ' ' << test.out
             << (test.bias ? "; with a bias" : "");
}

void MatmulTest::check(const MatmulCase& test) {
  check_once(test);
  // On a GPU, one kernel takes nearly all small products in half types, unless their inner size is ragged.
  const int sparse = int{test.a.block != 0} + int{test.b.block != 0} + int{test.out.block != 0};
  if (device().is_cuda() && element_size(test.precision.dtype) == 2 && sparse <= 1 && test.inner > 0 &&
      test.inner % 8 == 0) {
    MatmulCase ragged = test;
    ragged.inner -= 4;
    check_once(ragged);
  }
}

void MatmulTest::check_once(const MatmulCase& test) {
  if (failed_enough()) return;
  const DType dtype = test.precision.dtype;
  Operand a(with_matrix(test.a_batch, test.rows, test.inner), dtype, test.a, device(), random);
  Operand b(with_matrix(test.b_batch, test.inner, test.cols), dtype, test.b, device(), random);
  Operand out(with_matrix(test.out_batch, test.rows, test.cols), dtype, test.out, device(), random);
  const auto any_value = [&](const Place&) { return random.uniform(-1, 1); };
  const Factor left{a, test.a_value ? a.fill(test.a_value) : a.fill(any_value)};
  const Factor right{b, test.b_value ? b.fill(test.b_value) : b.fill(any_value)};
  std::optional<Operand> bias;
  if (test.bias) bias.emplace(Dims{1, test.cols}, dtype, Storage{.memory = *test.bias}, device(), random);
  const Expected expected = reference_product(test, left, right, bias ? bias->fill(any_value) : Values{});

  Context context = poisoned_context();
  context.allow_tf32 = test.precision.allow_tf32;
  try {
    if (bias) {
      const TensorView row = bias->view().values;
      const TensorView vector{row.data, dtype, row.device, {test.cols}, {row.strides[1]}};
      matmul_with_bias(a.view(), b.view(), vector, out.view(), context);
    } else {
      matmul(a.view(), b.view(), out.view(), context);
    }
    EXPECT_TRUE(out.holds(expected)) << test;
  } catch (const Error& error) {
    ADD_FAILURE() << error.what() << '\n' << test;
  }
}

Precision MatmulTest::any_precision() {
  // The half types have the most kernels.
  if (random.chance(0.3)) return {random.chance(0.5) ? DType::kFloat16 : DType::kBFloat16};
  const std::vector<Precision> all = precisions_of(device());
  return all[random.below(std::ssize(all))];
}

}  // namespace brickwork::test
