// What the examples share: the command line, random inputs and the check of a result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "brickwork/brickwork.h"

namespace bw = brickwork;

/// float32 on the CPU, uniform in [-1, 1).
inline bw::Tensor random_tensor(const bw::Dims& shape, unsigned seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(-1.0F, 1.0F);
  bw::Tensor tensor(shape, bw::DType::kFloat32);
  std::generate_n(tensor.data<float>(), shape.product(), [&] { return uniform(generator); });
  return tensor;
}

/// Throws unless every element of `result`, on any device, is close to that of `expected`.
inline void check(const std::string& name, const bw::Tensor& result, const std::vector<double>& expected) {
  constexpr double kTolerance = 1e-4;
  const bw::Tensor on_cpu = result.to(bw::Device::cpu());
  double largest = 0.0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double actual = on_cpu.data<float>()[i];
    const double error = std::abs(actual - expected[i]);
    if (std::isnan(error) || error > kTolerance) {
      throw std::runtime_error(name + ": element " + std::to_string(i) + " is " + std::to_string(actual) +
                               ", expected " + std::to_string(expected[i]));
    }
    largest = std::max(largest, error);
  }
  std::cout << name << ": largest error " << largest << '\n';
}

/// Runs `example` on the device that the command line names, and returns the exit status.
inline int run_example(int argc, char** argv, void (*example)(bw::Device)) {
  constexpr int kSkipped = 77;
  try {
    const std::string name = argc > 1 ? argv[1] : "cpu";
    if (argc > 2 || (name != "cpu" && name != "cuda")) {
      throw std::invalid_argument(std::string("usage: ") + argv[0] + " [cpu | cuda]");
    }
    if (name == "cuda" && bw::cuda_device_count() == 0) {
      std::cerr << "There is no GPU, or brickwork was built without CUDA.\n";
      return kSkipped;
    }
    const bw::Device device = name == "cuda" ? bw::Device::cuda() : bw::Device::cpu();
    std::cout << "brickwork " << bw::version() << " on " << name << " (" << bw::active_tier(device) << ")\n";
    example(device);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
