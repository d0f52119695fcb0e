// Element types. The functions are thread-safe.

#ifndef SHARD8_DEVICE_DTYPE_H_
#define SHARD8_DEVICE_DTYPE_H_

#include <cstdint>
#include <string_view>

namespace shard8 {

// An element type. E4M3 and E5M2 are the OCP 8-bit floats, as in `cuda_fp8.h`. An element of
// `kE2M1x2` is a byte that holds two 4-bit floats, as in `cuda_fp4.h`: the first in its low half.
enum class DType : uint8_t { kF32, kBF16, kF16, kE4M3, kE5M2, kU8, kU32, kU64, kE2M1x2 };

// Bytes per element.
constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kU64:
      return 8;
    case DType::kF32:
    case DType::kU32:
      return 4;
    case DType::kBF16:
    case DType::kF16:
      return 2;
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kU8:
    case DType::kE2M1x2:
      break;
  }
  return 1;
}

constexpr bool IsFp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }
constexpr bool IsFp4(DType dtype) { return dtype == DType::kE2M1x2; }

// How many elements this many values fill. For FP4 their number must be even.
constexpr int64_t ElementsFor(DType dtype, int64_t values) {
  return IsFp4(dtype) ? values / 2 : values;
}

// Whether this is a float that needs no scale: FP32, BF16 or FP16.
constexpr bool IsWideFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

constexpr std::string_view Name(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "fp32";
    case DType::kBF16:
      return "bf16";
    case DType::kF16:
      return "fp16";
    case DType::kE4M3:
      return "e4m3";
    case DType::kE5M2:
      return "e5m2";
    case DType::kU8:
      return "u8";
    case DType::kU32:
      return "u32";
    case DType::kU64:
      return "u64";
    case DType::kE2M1x2:
      return "e2m1";
  }
  return "unknown";
}

}  // namespace shard8

#endif  // SHARD8_DEVICE_DTYPE_H_
