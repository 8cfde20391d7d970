// Prints the processor's peak rates of multiply-add, in GFLOP/s, as one line of JSON.
//
//   c++ -O2 -march=native -fopenmp cpu_peak.cpp -o cpu_peak && ./cpu_peak THREADS
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace {

// Enough independent sums to cover the latency of every pipe, in as many registers as there are.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8;
constexpr int kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kSums = 24;
#else
constexpr int kLanes = 4;
constexpr int kSums = 12;
#endif

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

/// Keeps a value in a register and hides it from the optimiser.
void launder(Floats& value) {
#ifdef __aarch64__
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
}

struct MultiplyAdd {
  static constexpr int kFlops = 2 * kLanes;

  static Floats apply(Floats sum, Floats a, Floats b) {
    // Compilers tuned for some processors would split the portable form in two.
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, sum);
#else
    launder(a);
    return sum + a * b;
#endif
  }
};

#ifdef __AVX512BF16__
struct PairDotProduct {
  static constexpr int kFlops = 4 * kLanes;

  static Floats apply(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
};
#endif

template <class Instruction>
void repeat(int rounds) {
  Floats a = Floats{} + 0.5F;
  Floats b = Floats{} + 0.25F;
  launder(a);
  launder(b);
  Floats sums[kSums];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = a;
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      Floats sum = Instruction::apply(sums[i], a, b);
      launder(sum);
      sums[i] = sum;
    }
  }
}

/// The best of many short trials, since other work on the machine only ever slows one.
template <class Instruction>
double peak_gflops(int threads) {
  constexpr int kRounds = 500'000;
  constexpr int kTrials = 100;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) repeat<Instruction>(kRounds);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best =
        std::max(best, static_cast<double>(threads) * kRounds * kSums * Instruction::kFlops / time.count());
  }
  return best;
}

}  // namespace

int main(int argc, char** argv) {
  const auto threads = static_cast<int>(argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0);
  if (threads < 1) {
    std::fputs("usage: cpu_peak THREADS\n", stderr);
    return EXIT_FAILURE;
  }
  const double float32 = peak_gflops<MultiplyAdd>(threads);
#ifdef __AVX512BF16__
  const double bfloat16 = peak_gflops<PairDotProduct>(threads);
#else
  const double bfloat16 = float32;
#endif
  std::printf("{\"float32\": %.1f, \"bfloat16\": %.1f}\n", float32, bfloat16);
}
