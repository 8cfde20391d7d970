// Causal attention in a sliding window, forward and backward. Usage: attention [cpu | cuda]
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "example.h"

namespace {

constexpr int kHeads = 2;
constexpr int kTokens = 300;
constexpr int kDim = 64;
constexpr int kWindow = 80;
constexpr int kBlock = 64;

double dot(const float* a, const float* b) { return std::inner_product(a, a + kDim, b, 0.0); }

struct Expected {
  using Values = std::vector<double>;
  Values out = Values(kHeads * kTokens * kDim);
  Values grad_q = out;
  Values grad_k = out;
  Values grad_v = out;
};

/// Plain loops over each query's window. `i` and `j` count tokens through all heads.
Expected reference(const float* q, const float* k, const float* v, const float* grad_out) {
  const double scale = 1.0 / std::sqrt(kDim);
  Expected expected;
  std::vector<double> weights(kHeads * kTokens);
  for (int i = 0; i < kHeads * kTokens; ++i) {
    const int first = i - std::min(i % kTokens, kWindow - 1);
    double total = 0.0;
    double mean_grad = 0.0;
    for (int j = first; j <= i; ++j) {
      weights[j] = std::exp(scale * dot(q + i * kDim, k + j * kDim));
      total += weights[j];
      mean_grad += weights[j] * dot(grad_out + i * kDim, v + j * kDim);
    }
    for (int j = first; j <= i; ++j) {
      const double weight = weights[j] / total;
      const double grad_score = scale * weight * (dot(grad_out + i * kDim, v + j * kDim) - mean_grad / total);
      for (int d = 0; d < kDim; ++d) {
        expected.out[i * kDim + d] += weight * v[j * kDim + d];
        expected.grad_q[i * kDim + d] += grad_score * k[j * kDim + d];
        expected.grad_k[j * kDim + d] += grad_score * q[i * kDim + d];
        expected.grad_v[j * kDim + d] += weight * grad_out[i * kDim + d];
      }
    }
  }
  return expected;
}

void attend(bw::Device device) {
  const bw::Dims shape = {1, kHeads, kTokens, kDim};
  const bw::Tensor host_q = random_tensor(shape, 1), host_k = random_tensor(shape, 2);
  const bw::Tensor host_v = random_tensor(shape, 3), host_grad_out = random_tensor(shape, 4);
  const bw::Tensor q = host_q.to(device), k = host_k.to(device), v = host_v.to(device);
  const bw::Tensor grad_out = host_grad_out.to(device);
  const auto empty = [&](const bw::Dims& size) { return bw::Tensor(size, bw::DType::kFloat32, device); };

  const bw::Pattern window = bw::Pattern::window(kTokens, kBlock, kWindow, device);
  const bw::Tensor out = empty(shape), statistics = empty({1, kHeads, kTokens, 2});
  const bw::AttentionInputs inputs{.q = q, .k = k, .v = v, .mask = window, .causal = true};
  const bw::AttentionOutputs outputs{.out = out, .statistics = statistics};
  bw::attention(inputs, outputs);

  const bw::Tensor grad_q = empty(shape), grad_k = empty(shape), grad_v = empty(shape);
  bw::attention_backward(inputs, outputs, grad_out, /*grad_lse=*/{}, {.q = grad_q, .k = grad_k, .v = grad_v});

  const Expected expected = reference(host_q.data<float>(), host_k.data<float>(), host_v.data<float>(),
                                      host_grad_out.data<float>());
  check("attention", out, expected.out);
  check("gradient of q", grad_q, expected.grad_q);
  check("gradient of k", grad_k, expected.grad_k);
  check("gradient of v", grad_v, expected.grad_v);
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, attend); }
