// The fixture that runs a test once on every kernel tier of this machine.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "brickwork/brickwork.h"

namespace brickwork::test {

struct Tier {
  Device device;
  std::string name;
};

inline std::ostream& operator<<(std::ostream& out, const Tier& tier) { return out << tier.name; }

/// Those of the CPU, and of cuda:0 if there is one.
std::vector<Tier> all_tiers();
/// For operations that have one implementation on a GPU, and for those that have one on the CPU too.
std::vector<Tier> cpu_tiers_and_one_gpu_tier();
std::vector<Tier> fastest_tiers();
std::string tier_name(const testing::TestParamInfo<Tier>& info);

/// Its allocator hands out memory full of NaN, so that reading unwritten scratch shows.
Context poisoned_context();

class OnTier : public testing::TestWithParam<Tier> {
 protected:
  void SetUp() override { force_tiers(GetParam().name); }
  void TearDown() override { force_tiers(""); }

  static Device device() { return GetParam().device; }
  /// Sweeps stop here, as one fault tends to fail many cases.
  static bool failed_enough();
};

}  // namespace brickwork::test
