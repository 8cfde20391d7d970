#include "support/tiers.h"

#include <cstdlib>
#include <cstring>
#include <memory>

namespace brickwork::test {
namespace {

Tensor scratch(const Dims& shape, Device device) {
  // Poison counts as a write, and so would hide a read of unwritten scratch from initcheck.
  static const bool leaves_unwritten = std::getenv("UNWRITTEN_SCRATCH") != nullptr;
  if (leaves_unwritten) return {shape, DType::kUInt8, device};
  const Tensor host(shape, DType::kUInt8);
  std::memset(host.view().data, 0xFF, shape.product());
  return device.is_cuda() ? host.to(device) : host;
}

class PoisonedAllocator final : public Allocator {
 public:
  Buffer allocate(std::size_t bytes, Device device, void* /*stream*/) override {
    const auto owner = std::make_shared<Tensor>(scratch({static_cast<std::int64_t>(bytes)}, device));
    return {owner, owner->view().data};
  }
};

bool is_fastest(const Tier& tier) { return tier.name == available_tiers(tier.device).back(); }

}  // namespace

std::vector<Tier> all_tiers() {
  std::vector<Device> devices = {Device::cpu()};
  if (cuda_device_count() > 0) devices.push_back(Device::cuda());
  std::vector<Tier> tiers;
  for (const Device device : devices) {
    for (const std::string& name : available_tiers(device)) tiers.push_back({device, name});
  }
  return tiers;
}

std::vector<Tier> cpu_tiers_and_one_gpu_tier() {
  std::vector<Tier> tiers = all_tiers();
  std::erase_if(tiers, [](const Tier& tier) { return tier.device.is_cuda() && !is_fastest(tier); });
  return tiers;
}

std::vector<Tier> fastest_tiers() {
  std::vector<Tier> tiers = all_tiers();
  std::erase_if(tiers, [](const Tier& tier) { return !is_fastest(tier); });
  return tiers;
}

std::string tier_name(const testing::TestParamInfo<Tier>& info) { return info.param.name; }

Context poisoned_context() {
  static PoisonedAllocator allocator;
  return {.allocator = &allocator};
}

bool OnTier::failed_enough() {
  constexpr int kMaxFailures = 6;
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count() >= kMaxFailures;
}

}  // namespace brickwork::test
