// Not public. How every GPU kernel rounds to FP8, and reports what it saw.

#ifndef SHARD8_FP8_CUDA_ENCODER_H_
#define SHARD8_FP8_CUDA_ENCODER_H_

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "fp8/cast_target.h"

namespace shard8::fp8::gpu {

inline constexpr int kBlockThreads = 256;

// One thread's share of a cast.
class Encoder {
 public:
  __device__ explicit Encoder(const CastTarget& target) : target_(target) {}

  // The codes of the eight elements from number `first` on. `scales(i)` is that of `values[i]`.
  template <typename ScaleLoader>
  __device__ uint2 Encode(const float (&values)[8], int64_t first, const ScaleLoader& scales) {
    const DType format = target_.to.bytes.dtype;
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      amax_ = Larger(amax_, MagnitudeBits(values[i]));
      scaled[i] = values[i] * scales(i);
    }
    if (target_.count) {
#pragma unroll
      for (const float value : scaled) {
        saturated_ += fabsf(value) > SaturationThreshold(MaxValue(format)) ? 1 : 0;
      }
    }
    if (target_.dither.on) {
#pragma unroll
      for (int i = 0; i < 8; ++i) scaled[i] = target_.dither.Round(scaled[i], first + i, format);
    }
    const uint2 codes =
        format == DType::kE4M3 ? Round<__NV_E4M3>(scaled) : Round<__NV_E5M2>(scaled);
    if (!target_.count) return codes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t code = ((i < 4 ? codes.x : codes.y) >> (i % 4 * 8)) & 0x7F;
      underflowed_ += code == 0 && MagnitudeBits(values[i]) != 0 ? 1 : 0;
    }
    return codes;
  }

  // All threads of a block call this once. `elements` is how many the whole grid has cast.
  // `scale` is the tensor's, or zero if its blocks have their own.
  __device__ void Publish(uint64_t elements, float scale) const {
    const uint32_t amax = OverBlock(amax_, [](uint32_t a, uint32_t b) { return Larger(a, b); });
    uint32_t saturated = 0;
    uint32_t underflowed = 0;
    if (target_.count) {
      const auto plus = [](uint32_t a, uint32_t b) { return a + b; };
      saturated = OverBlock(saturated_, plus);
      underflowed = OverBlock(underflowed_, plus);
    }
    if (threadIdx.x != 0) return;
    const auto add_counts = [&](auto& totals) {
      if (blockIdx.x == 0) Add(totals.elements, elements);
      Add(totals.saturated, saturated);
      Add(totals.underflowed, underflowed);
    };
    TensorState& state = *target_.to.state;
    if (blockIdx.x == 0 && scale != 0) SetScale(state, scale);
    if (target_.slots == 0) {
      atomicMax(&state.amax, amax);
      if (target_.count) add_counts(state);
    }
    for (int i = 0; i < target_.slots; ++i) {
      SlotRecord& record = *target_.records[i];
      atomicMax(&record.amax, amax);
      if (target_.count) add_counts(*target_.counts[i]);
      if (blockIdx.x != 0) continue;
      record.ran = 1;
      atomicMax(&record.scale_max, ToBits(scale));
      atomicMax(&record.inverted_scale_min, ~ToBits(scale));
    }
  }

 private:
  template <__nv_fp8_interpretation_t kFormat>
  __device__ static uint2 Round(const float (&values)[8]) {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2(float2{values[i], values[i + 1]}, __NV_SATFINITE, kFormat);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  // Only thread 0 gets the result.
  template <typename Op>
  __device__ static uint32_t OverBlock(uint32_t value, Op op) {
    __shared__ uint32_t of_warps[kBlockThreads / 32];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      value = op(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
    }
    __syncthreads();  // Thread 0 has read those of the previous call.
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 1; warp < kBlockThreads / 32 && threadIdx.x == 0; ++warp) {
      value = op(value, of_warps[warp]);
    }
    return value;
  }

  __device__ static void Add(uint64_t& total, uint64_t count) {
    using Counter = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes.
    atomicAdd(reinterpret_cast<Counter*>(&total), Counter{count});
  }

  const CastTarget& target_;
  uint32_t amax_ = 0;
  uint32_t saturated_ = 0;
  uint32_t underflowed_ = 0;
};

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_ENCODER_H_
