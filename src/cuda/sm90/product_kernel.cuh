// The persistent Hopper product kernel: two consumer warpgroups and a producer, joined by a ring.
// Shared memory holds the stages, then a patch buffer for each warpgroup, then the ring's barriers.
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
  /// A warp starts a TMA load about every 60 cycles, and a strip's step may need dozens.
  static constexpr int kProducers = kStrips ? 4 : 1;
  static constexpr int kThreads = (kConsumerWarps + kProducers) * kWarpSize;
  static constexpr int kPatchNarrow = kStrips ? kMaxNarrow : kNarrow;
  static constexpr int kBlocksPerMultiprocessor = kPatchNarrow == kMaxNarrow ? 1
                                                  : kPatchNarrow == kUnit    ? 2
                                                                             : 3;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
    product_kernel(const __grid_constant__ ProductParams p) {
  extern __shared__ __align__(kStageAlignment) char shared[];
  char* patch_buffers = shared + p.stages * p.stage_bytes;
  Ring ring(shared, *reinterpret_cast<RingBarriers*>(patch_buffers + kWarpgroups * p.patch_bytes), p.stages,
            p.stage_bytes);
  ring.initialise();
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp >= kConsumerWarps) {
    produce<Config>(p, ring);
  } else {
    Consumer<Config>(p, ring, warp, patch_buffers).run();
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
    launch<product_kernel<Config>>(queue, params.thread_blocks, Config::kThreads, params.shared_bytes(),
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
