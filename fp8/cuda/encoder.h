// Not public. How every GPU kernel rounds to FP8.

#ifndef SHARD8_FP8_CUDA_ENCODER_H_
#define SHARD8_FP8_CUDA_ENCODER_H_

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "fp8/cuda/tally.h"

namespace shard8::fp8::gpu {

// One thread's share of a cast.
class Encoder : public Tally {
 public:
  __device__ explicit Encoder(const CastTarget& target) : Tally(target) {}

  // The codes of the eight elements from number `first` on. `scales(i)` is that of `values[i]`.
  template <typename ScaleLoader>
  __device__ uint2 Encode(const float (&values)[8], int64_t first, const ScaleLoader& scales) {
    const DType format = target().to.bytes.dtype == DType::kE4M3 ? DType::kE4M3 : DType::kE5M2;
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      NoteMagnitude(MagnitudeBits(values[i]));
      scaled[i] = values[i] * scales(i);
    }
    if (target().dither.on) {
#pragma unroll
      for (int i = 0; i < 8; ++i) scaled[i] = target().dither.Round(scaled[i], first + i, format);
    }
    if (target().count) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        Count(values[i], scales(i), NearestValue(fabsf(scaled[i]), format), format);
      }
    }
    return format == DType::kE4M3 ? Round<__NV_E4M3>(scaled) : Round<__NV_E5M2>(scaled);
  }

 private:
  template <__nv_fp8_interpretation_t kFormat>
  __device__ static uint2 Round(const float (&values)[8]) {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2(float2{values[i], values[i + 1]}, __NV_SATFINITE, kFormat);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
};

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_ENCODER_H_
