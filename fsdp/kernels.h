#ifndef SHARD8_FSDP_KERNELS_H_
#define SHARD8_FSDP_KERNELS_H_

#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "device/back_ends.h"
#include "device/host_device.h"

namespace shard8::fsdp {

inline constexpr int kSquareBins = 256;

SHARD8_HOST_DEVICE inline uint32_t BinOf(uint32_t bits) { return (bits >> 23) & 0xFF; }
SHARD8_HOST_DEVICE inline uint32_t SignificandOf(uint32_t bits) {
  return (bits & 0x7FFFFF) | (BinOf(bits) == 0 ? 0 : 0x800000);
}

class Kernels {
 public:
  virtual ~Kernels() = default;

  // to = from / divisor. `from` is FP32; `to` is any wide float, and may be `from`.
  virtual absl::Status DivideAndCast(Stream& stream, View from, float divisor, View to) const = 0;

  // to = from, or to += from. Both are any wide float.
  virtual absl::Status Accumulate(Stream& stream, View from, bool add, View to) const = 0;
  absl::Status Convert(Stream& stream, View from, View to) const {
    return Accumulate(stream, from, /*add=*/false, to);
  }

  // Divides FP32 `values` in place, and writes the sum of their squares to one float in device
  // memory. They are aligned to 16 bytes.
  virtual absl::Status SumSquares(Stream& stream, View values, float divisor, float* sum) const = 0;

  // Replaces FP32 `values` by their square roots.
  virtual absl::Status Sqrt(Stream& stream, View values) const = 0;

  // Starting from `to` if `add`, and else from zero, adds piece / divisor for each piece of `to`'s
  // size in turn. All are FP32.
  virtual absl::Status AddInOrder(Stream& stream, View pieces, float divisor, bool add,
                                  View to) const = 0;

  // Rounds the square of each FP32 value to FP32, and adds its significand to the bin of its
  // exponent field. Integer sums are exact, so the bins do not depend on order. There are
  // `kSquareBins`.
  virtual absl::Status BinSquares(Stream& stream, View values, uint64_t* bins) const = 0;
};

ABSL_ATTRIBUTE_WEAK const Kernels* CpuKernels();
ABSL_ATTRIBUTE_WEAK const Kernels* CudaKernels();

inline absl::StatusOr<const Kernels*> KernelsFor(const Device& device) {
  return ChooseKernels(device, CpuKernels, CudaKernels);
}

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_KERNELS_H_
