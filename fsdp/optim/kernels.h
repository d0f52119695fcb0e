#ifndef SHARD8_FSDP_OPTIM_KERNELS_H_
#define SHARD8_FSDP_OPTIM_KERNELS_H_

#include <cstddef>
#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "device/back_ends.h"
#include "device/host_device.h"
#include "fp8/rounding.h"
#include "fsdp/optim/encoding.h"

namespace shard8::fsdp {

// A run of a parameter's masters or moments. A kernel computes with them in FP32, and rounds narrow
// ones at random as it stores them.
struct Stored {
  // No vector or pack of a kernel is longer.
  static constexpr int64_t kRunMultiple = 16;

  // How the values lie in a parameter that is cut along a later dimension: after each run, the
  // other parts take a `gap`. The default is no gaps.
  struct Runs {
    // How far a value is from the first in the whole parameter, modulo 2^32 as `Dither` counts.
    SHARD8_HOST_DEVICE int64_t Distance(int64_t index) const {
      if (gap == 0) return index;
      return index +
             int64_t{gap} * ((first + static_cast<uint32_t>(index / kRunMultiple)) / length);
    }

    // These two count in `kRunMultiple` elements.
    uint32_t first = 0;  // Where in its run the first value is.
    uint32_t length = 1;
    uint32_t gap = 0;
  };

  // For 8-bit moments, `first` is a multiple of `kMomentBlock`.
  Stored Slice(int64_t first, int64_t count) const {
    Stored part = {values.Slice(first, count), {}, dither, runs};
    part.dither.offset += static_cast<uint32_t>(runs.Distance(first));
    if (runs.gap != 0) part.runs.first = (runs.first + first / kRunMultiple) % runs.length;
    if (!bases.empty()) part.bases = bases.Slice(BaseBytes(first), BaseBytes(count));
    return part;
  }

  // The same tensor in other memory, of `CopyBytes` bytes.
  Stored At(void* memory) const {
    Stored copy = *this;
    copy.values.data = memory;
    copy.bases.data = static_cast<std::byte*>(memory) + RoundUp(values.bytes(), kAlignment);
    return copy;
  }
  int64_t CopyBytes() const {
    return RoundUp(values.bytes(), kAlignment) + RoundUp(bases.bytes(), kAlignment);
  }

  absl::Status CopyTo(Stream& stream, const Stored& to) const {
    const absl::Status status = stream.Copy(values, to.values);
    return status.ok() ? stream.Copy(bases, to.bases) : status;
  }

  static constexpr int64_t BaseBytes(int64_t count) {
    return CeilDiv(count, kMomentBlock) * int64_t{sizeof(uint32_t)};
  }

  View values;         // FP32, BF16, or U8 for a `MeanCode` or a `SquareCode`.
  View bases;          // The bytes of a `uint32_t` for each block of those two.
  fp8::Dither dither;  // Its index 0 is the first of these values.
  Runs runs = {};
};

// With g = gradient * gradient_scale, for each element:
//   mean += (1 - beta1) * (g - mean)
//   square = beta2 * square + (1 - beta2) * g * g
//   weight = weight * decay - step_size * mean / (sqrt(square) * square_correction + epsilon)
// The last line takes the moments before they are rounded.
struct AdamWArgs {
  Stored weights, means, squares;
  const float* gradients = nullptr;
  float gradient_scale = 1;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float decay = 1;
  float step_size = 0;
  float square_correction = 1;
  float epsilon = 0;
};

// Nesterov's momentum:
//   mean += (1 - beta) * (g - mean)
//   update = g + beta * (mean - g)
struct MomentumArgs {
  Stored means;
  const float* gradients = nullptr;
  View update;  // BF16.
  float gradient_scale = 1;
  float beta = 0;
  float one_minus_beta = 0;
};

//   weight = weight * decay - step_size * update
struct DescentArgs {
  Stored weights;
  View update;  // BF16.
  float decay = 1;
  float step_size = 0;
};

// Every array starts at a multiple of 16 bytes. Those of the first three kernels are followed by
// padding up to a multiple of `kOptimizerPack` elements, which a kernel may set to zero.
inline constexpr int kOptimizerPack = 8;

class OptimizerKernels {
 public:
  virtual ~OptimizerKernels() = default;

  virtual absl::Status AdamW(Stream& stream, const AdamWArgs& args) const = 0;
  virtual absl::Status Momentum(Stream& stream, const MomentumArgs& args) const = 0;
  virtual absl::Status Descend(Stream& stream, const DescentArgs& args) const = 0;

  // Divides BF16 `x` by its norm, which is the root of `*squares` rounded to BF16, and at least
  // `epsilon`.
  virtual absl::Status Normalize(Stream& stream, View x, const float* squares,
                                 float epsilon) const = 0;

  // to = a * x + b * y. `x` and `to` are BF16, and may be the same.
  virtual absl::Status Combine(Stream& stream, float a, View x, float b, const float* y,
                               View to) const = 0;
};

ABSL_ATTRIBUTE_WEAK const OptimizerKernels* CpuOptimizerKernels();
ABSL_ATTRIBUTE_WEAK const OptimizerKernels* CudaOptimizerKernels();

inline absl::StatusOr<const OptimizerKernels*> OptimizerKernelsFor(const Device& device) {
  return ChooseKernels(device, CpuOptimizerKernels, CudaOptimizerKernels);
}

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_KERNELS_H_
