// The scales of an FP8 or FP4 matrix, laid out as cuBLASLt reads them on every back end.
// Thread-safe.

#ifndef SHARD8_DEVICE_SCALES_H_
#define SHARD8_DEVICE_SCALES_H_

#include <bit>
#include <cstdint>

#include "device/host_device.h"
#include "device/view.h"

namespace shard8 {

// What the dimensions of an FP8 product must be multiples of.
inline constexpr int64_t kFp8Multiple = 16;

// The block of a row-major matrix that one scale covers. Blocks at the edges may be partial.
enum class ScaleMode : uint8_t {
  kTensor,
  kRow,
  kVector128,  // 1 x 128.
  kBlock128,   // 128 x 128.
  kVector32,   // 1 x 32. The scale is an E8M0 byte; those above are floats.
  // 1 x 16, for NVFP4. The scale is an E4M3 byte, and the whole matrix has one more: its amax,
  // which follows the bytes as a float, over `kNvfp4Range`.
  kVector16,
};

// Whether a matrix in FP8 or FP4 can have scales in this mode.
constexpr bool TakesScaleMode(DType format, ScaleMode mode) {
  if (mode == ScaleMode::kVector32) return true;
  return IsFp4(format) == (mode == ScaleMode::kVector16);
}

// The largest E2M1 value times the largest E4M3 value.
inline constexpr float kNvfp4Range = 6 * 448;

// What the sums of a product in `kVector16` are multiplied by.
constexpr float Nvfp4Factor(float a_amax, float b_amax) {
  return a_amax * b_amax * (1 / (kNvfp4Range * kNvfp4Range));
}

// A byte's value times its block's scale is the element.
struct Scales {
  const void* data = nullptr;  // In device memory, aligned to 16 bytes.
  ScaleMode mode = ScaleMode::kTensor;
};

// 2^(code - 127), and NaN for 255.
constexpr float FromE8M0(uint32_t code) {
  return std::bit_cast<float>(code == 0 || code == 255 ? code << 23 | 1U << 22 : code << 23);
}

// For a code without its sign.
constexpr float FromE4M3(uint32_t code) {
  if (code < 8) return static_cast<float>(code) * 0x1p-9F;
  return std::bit_cast<float>(code == 127 ? 0x7FC00000 : (code + (120 << 3)) << 20);
}

constexpr float FromE2M1(uint32_t code) {
  const uint32_t size = code & 7;
  return std::bit_cast<float>((size < 2 ? size * (126 << 23) : (size + (126 << 1)) << 22) |
                              (code & 8) << 28);
}

// Where the scales of a [rows, cols] matrix lie. Places that no block uses hold zero.
struct ScaleLayout {
  ScaleMode mode = ScaleMode::kTensor;
  int64_t rows = 0;
  int64_t cols = 0;

  constexpr DType dtype() const {
    return mode == ScaleMode::kVector32 || mode == ScaleMode::kVector16 ? DType::kU8 : DType::kF32;
  }

  constexpr int64_t block_cols() const {
    if (mode == ScaleMode::kTensor || mode == ScaleMode::kRow) return cols;
    if (mode == ScaleMode::kVector16) return 16;
    return mode == ScaleMode::kVector32 ? 32 : 128;
  }

  // How many places there are.
  constexpr int64_t count() const {
    switch (mode) {
      case ScaleMode::kRow:
        return rows;
      case ScaleMode::kVector128:
        return RoundUp(rows, kFp8Multiple) * CeilDiv(cols, 128);
      case ScaleMode::kBlock128:
        return CeilDiv(rows, 128) * RoundUp(CeilDiv(cols, 128), 4);
      case ScaleMode::kVector32:
        return RoundUp(rows, 128) * RoundUp(CeilDiv(cols, 32), 4);
      case ScaleMode::kVector16:
        return amax_offset() + int64_t{sizeof(float)};
      case ScaleMode::kTensor:
        break;
    }
    return 1;
  }

  // Under `kVector16`, the byte at which the amax starts.
  constexpr int64_t amax_offset() const {
    return RoundUp(rows, 128) * RoundUp(CeilDiv(cols, 16), 4);
  }

  // The place of the scale that covers an element.
  constexpr int64_t Index(int64_t row, int64_t col) const {
    switch (mode) {
      case ScaleMode::kRow:
        return row;
      case ScaleMode::kVector128:
        return row + col / 128 * RoundUp(rows, kFp8Multiple);
      case ScaleMode::kBlock128:
        return col / 128 + row / 128 * RoundUp(CeilDiv(cols, 128), 4);
      case ScaleMode::kVector32:
        return TiledIndex(row, col >> 5, CeilDiv(cols, 128));
      case ScaleMode::kVector16:
        return TiledIndex(row, col >> 4, CeilDiv(cols, 64));
      case ScaleMode::kTensor:
        break;
    }
    return 0;
  }

  // That scale, for code that can read the memory.
  SHARD8_HOST_DEVICE float Read(const void* scales, int64_t row, int64_t col) const {
    if (dtype() == DType::kF32) return static_cast<const float*>(scales)[Index(row, col)];
    const uint8_t code = static_cast<const uint8_t*>(scales)[Index(row, col)];
    return mode == ScaleMode::kVector32 ? FromE8M0(code) : FromE4M3(code & 127);
  }

  // Under `kVector16`.
  SHARD8_HOST_DEVICE const float* AmaxIn(const void* scales) const {
    return static_cast<const float*>(scales) + amax_offset() / SizeOf(DType::kF32);
  }

 private:
  // A tile holds 4 blocks of each of 128 rows, which are interleaved.
  static constexpr int64_t TiledIndex(uint64_t row, uint64_t block, int64_t tiles_across) {
    return static_cast<int64_t>((row / 128 * tiles_across + block / 4) * 512 + row % 32 * 16 +
                                row % 128 / 32 * 4 + block % 4);
  }
};

}  // namespace shard8

#endif  // SHARD8_DEVICE_SCALES_H_
