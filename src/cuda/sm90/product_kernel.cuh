// The persistent Hopper product kernel: two consumer warpgroups and up to four producer warps, joined by a
// ring. Shared memory holds the stages, then a patch buffer for each warpgroup, then the ring's barriers.
#pragma once

#include "cuda/sm90/product_consumer.cuh"
#include "cuda/sm90/product_producer.cuh"

namespace brickwork::cuda::sm90 {

template <class Element, int kNarrowValue, int kDepthValue, bool kStripsValue>
struct ProductConfig {
  using T = Element;
  static constexpr int kNarrow = kNarrowValue;
  static constexpr int kDepth = kDepthValue;
  static constexpr bool kStrips = kStripsValue;
  static constexpr int kPatchNarrow = kStrips ? kMaxNarrow : kNarrow;
  /// What lets the thread blocks and producers of every plan fit a multiprocessor.
  static constexpr int kRegisters = kPatchNarrow == kMaxNarrow ? 168 : kPatchNarrow == kUnit ? 96 : 72;
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters) product_kernel(const __grid_constant__ ProductParams p) {
  extern __shared__ __align__(kStageAlignment) char shared[];
  char* patch_buffers = shared + p.stages * p.stage_bytes;
  Ring ring(shared, *reinterpret_cast<RingBarriers*>(patch_buffers + kWarpgroups * p.patch_bytes), p.stages,
            p.stage_bytes);
  ring.initialise();
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp < kConsumerWarps) {
    Consumer<Config>(p, ring, warp, patch_buffers).run();
  } else if constexpr (Config::kStrips) {
    produce_strips<Config>(p, ring, warp - kConsumerWarps);
  } else {
    produce_panels<Config>(p, ring, warp - kConsumerWarps);
  }
}

template <DType kDType>
void launch_product(const Queue& queue, const ProductParams& params) {
  using T = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  const auto try_config = [&]<int kNarrow, int kDepth, bool kStrips>() {
    if (params.mma_narrow != kNarrow || params.depth != kDepth ||
        (params.schedule == Schedule::kStrips) != kStrips) {
      return false;
    }
    using Config = ProductConfig<T, kNarrow, kDepth, kStrips>;
    allow_shared_memory<product_kernel<Config>>(queue, shared_budget(1));
    launch<product_kernel<Config>>(queue, params.thread_blocks,
                                   (kConsumerWarps + params.producers) * kWarpSize, params.shared_bytes(),
                                   params);
    return true;
  };
  const auto try_small = [&]<int kNarrow>() {
    return try_config.template operator()<kNarrow, kNarrow, false>() ||
           try_config.template operator()<kNarrow, kUnit, false>() ||
           try_config.template operator()<kNarrow, kUnit, true>();
  };
  if (!try_small.template operator()<16>() && !try_small.template operator()<32>() &&
      !try_small.template operator()<64>() && !try_config.template operator()<kMaxNarrow, kUnit, false>()) {
    fail<Error>(queue.op, "no sm90 kernel has tiles ", params.mma_narrow, " narrow and ", params.depth,
                " deep");
  }
}

}  // namespace brickwork::cuda::sm90
