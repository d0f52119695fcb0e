// Not public. The arithmetic of FP4 casts that all back ends share. docs/fp4.md gives the rules.

#ifndef SHARD8_FP8_FP4_H_
#define SHARD8_FP8_FP4_H_

#include <cfloat>
#include <cstdint>

#include "device/host_device.h"
#include "fp8/rounding.h"

namespace shard8::fp8 {

// The side of a weight's tile, and how many tokens the Hadamard transform mixes.
inline constexpr int kFp4Run = 16;

// What the transform multiplies a run's element by, before its sums and differences.
constexpr float HadamardFactor(int element) {
  return (0xD7E8 >> element & 1) != 0 ? -0.25F : 0.25F;
}

// As `cuda_fp4.h` converts: NaN becomes 6.
SHARD8_HOST_DEVICE inline uint32_t ToE2M1(float value) {
  const float size = NearestValue(fabsf(value), DType::kE2M1x2);
  const uint32_t code =
      size < 1 ? static_cast<uint32_t>(2 * size) : (ToBits(size) >> 22) - (126 << 1);
  return MagnitudeBits(value) > kExponentBits ? code : code | (ToBits(value) >> 28 & 8);
}

struct Fp4Options {
  // MXFP4 adds this to the bits of an amax before it takes the exponent.
  uint32_t exponent_rounding = 0;
  bool tiles = false;     // Whether 16 rows share each scale.
  bool hadamard = false;  // Whether the transpose is transformed.
};

struct Fp4Block {
  uint32_t code = 0;     // The scale's byte.
  float scale = 0;       // What the elements are multiplied by before they are rounded.
  bool flushes = false;  // Whether the byte means zero, whatever the elements' codes are.
};

// One orientation of a tensor: `layout.rows` lines, along which its blocks run.
struct Fp4Lines {
  static Fp4Lines Of(const Tensor& to, bool transposed, const Fp4Options& options) {
    return {.layout = transposed ? to.transposed_layout() : to.layout(),
            .bytes = (transposed ? to.transposed : to.bytes).as<uint8_t>(),
            .scales = (transposed ? to.transposed_block_scales : to.block_scales).as<uint8_t>(),
            .first_index = transposed ? to.rows * to.cols : 0,
            .exponent_rounding = options.exponent_rounding};
  }

  // NVFP4's scale for the whole tensor, from the amax that is stored with the blocks' scales.
  SHARD8_HOST_DEVICE float TensorScale() const {
    if (layout.mode != ScaleMode::kVector16) return 1;
    return ScaleRule{kNvfp4Range}.For(ToBits(*layout.AmaxIn(scales)));
  }

  // The order of the operations is Transformer Engine's.
  SHARD8_HOST_DEVICE Fp4Block BlockFor(uint32_t amax, float tensor_scale) const {
    const bool is_nvfp4 = layout.mode == ScaleMode::kVector16;
    if (amax > kExponentBits) return {is_nvfp4 ? 127U : 255U, FromBits(amax)};
    if (!is_nvfp4) {
      const uint32_t code = Larger((amax + exponent_rounding) >> 23, 2) - 2;
      return {code, FromE8M0(254 - code)};
    }
    const float stored = NearestValue(FromBits(amax) * (tensor_scale * (1 / 6.0F)), DType::kE4M3);
    const float scale = 1 / (stored * (1 / tensor_scale));
    return {stored < Dither::MinNormal(DType::kE4M3) ? static_cast<uint32_t>(stored * 0x1p9F)
                                                     : (ToBits(stored) >> 20) - (120 << 3),
            scale < FLT_MAX ? scale : FLT_MAX, stored == 0};
  }

  // For stochastic rounding. The two orientations share no random number.
  SHARD8_HOST_DEVICE int64_t RandomIndex(int64_t line, int64_t term) const {
    return first_index + term * layout.rows + line;
  }

  ScaleLayout layout;
  uint8_t* bytes = nullptr;
  uint8_t* scales = nullptr;
  int64_t first_index = 0;
  uint32_t exponent_rounding = 0;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_FP4_H_
