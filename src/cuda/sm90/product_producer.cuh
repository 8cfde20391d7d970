// The producer: takes tiles, has their operands loaded and orders their stores. It alone reads layouts.
#pragma once

#include "cuda/sm90/product_loaders.cuh"

namespace brickwork::cuda::sm90 {

/// Sends a stage that holds a StoreOrder.
template <int kProducers, class Write>
__device__ void send_order(Ring& ring, const Write& write) {
  if (ring.has_turn<kProducers>()) {
    ring.wait_empty();
    write(*reinterpret_cast<StoreOrder*>(ring.stage()));
    // TMA overwrites this memory next.
    cutlass::arch::fence_view_async_shared();
    ring.publish(0, 0);
  }
  ring.advance();
}

/// Passes a value from the first producer thread to all. `slot` alternates between calls.
template <int kProducers>
__device__ uint32_t share(uint32_t value, uint32_t& slot) {
  if constexpr (kProducers > 1) {
    if (threadIdx.x == kConsumerWarps * kWarpSize) slot = value;
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kProducers * kWarpSize, kWarpgroups);
    value = slot;
  }
  return uniform(value);
}

template <class Config>
__device__ void produce(const ProductParams& p, Ring& ring) {
  for (uint32_t number = blockIdx.x, slot = 0; number < p.tiles; slot ^= 1) {
    // Asked for now, so that the answer has come by the end of the tile.
    uint32_t taken = p.tiles;
    if (p.counter != nullptr && threadIdx.x == kConsumerWarps * kWarpSize) taken = atomicAdd(p.counter, 1);

    const bool gathers = !Config::kStrips && p.schedule == Schedule::kGathered;
    const Tile tile = gathers ? gathered_tile(p, number) : contiguous_tile<Config::kStrips>(p, number);
    const Targets<Config::kStrips> targets(p, tile);
    if (targets.patches != 0) {
      const auto load_terms = [&](auto loader) {
        for (int64_t term = 0; term < p.terms; ++term) loader.load_term(tile.batch * p.terms + term);
      };
      if constexpr (Config::kStrips) {
        load_terms(StripLoader<Config>(p, ring, tile));
      } else {
        load_terms(PanelLoader<Config::kDepth>(p, ring, tile, targets.patches));
      }
      send_order<Config::kProducers>(ring, [&](StoreOrder& order) { targets.write(order); });
    }
    number = gridDim.x + share<Config::kProducers>(taken, ring.next_tiles()[slot]);
  }
  send_order<Config::kProducers>(ring, [](StoreOrder& order) { order.patches = 0; });
}

}  // namespace brickwork::cuda::sm90
