#ifndef SHARD8_FP8_KERNELS_H_
#define SHARD8_FP8_KERNELS_H_

#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "device/back_ends.h"
#include "fp8/slot_state.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// All pointers in this file point to device memory.

struct ScaleSource {
  const float* scale = nullptr;    // Zero means that the slot has no history yet.
  const uint32_t* amax = nullptr;  // Then this gives the scale.
  float limit = 0;

  SHARD8_HOST_DEVICE float Resolve() const {
    return *scale > 0 || amax == nullptr ? *scale : ScaleFor(*amax, limit);
  }
};

struct CastArgs {
  View source;
  Tensor to;  // May have no elements. Its state is zero, but for an amax of this same source.
  ScaleSource scale;
  bool count = false;  // Whether to fill in the state's counts.
};

struct UpdateArgs {
  // Synchronised, for slots [first, first + count). Those begin with the inputs or are the
  // gradients, so `Ran` takes an index into them in place of a slot.
  const SlotRecord* records = nullptr;
  int first = 0;
  int count = 0;
  int products = 0;
  uint32_t* history = nullptr;  // [slots, length], zero where nothing is recorded yet.
  uint32_t* cursors = nullptr;  // [slots], where the next amax goes.
  int length = 0;
  float forward_limit = 0;
  float gradient_limit = 0;
  float* scales = nullptr;
  float* non_finite = nullptr;  // Set to 1 if an amax that counts is not finite.

  SHARD8_HOST_DEVICE uint32_t* HistoryOf(int i) const {
    return history + int64_t{first + i} * length;
  }

  // Adds record `i` to its history if it ran and has a usable amax, and says whether it did.
  SHARD8_HOST_DEVICE bool Append(int i) const {
    if (!Ran(records, i, products)) return false;
    if (!IsFinite(records[i].amax)) *non_finite = 1;
    if (!IsUsable(records[i].amax)) return false;
    uint32_t& cursor = cursors[first + i];
    HistoryOf(i)[cursor] = records[i].amax;
    cursor = (cursor + 1) % length;
    return true;
  }

  SHARD8_HOST_DEVICE void SetScale(int i, uint32_t amax) const {
    scales[first + i] = ScaleFor(amax, first + i < 2 * products ? forward_limit : gradient_limit);
  }
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Raises `*amax` to the largest magnitude in `source`.
  virtual absl::Status Amax(Stream& stream, View source, uint32_t* amax) const = 0;
  virtual absl::Status Cast(Stream& stream, const CastArgs& args) const = 0;
  virtual absl::Status Transpose(Stream& stream, const Tensor& tensor) const = 0;

  // Merges `count` states into as many records, and into `counts` unless that is null.
  virtual absl::Status Record(Stream& stream, const TensorState* states, int count,
                              SlotRecord* records, SlotCounts* counts) const = 0;

  // Calls `Append` for each record and, if it did, `SetScale` with the history's largest value.
  virtual absl::Status Update(Stream& stream, const UpdateArgs& args) const = 0;
};

ABSL_ATTRIBUTE_WEAK const Kernels* CpuKernels();
ABSL_ATTRIBUTE_WEAK const Kernels* CudaKernels();

inline absl::StatusOr<const Kernels*> KernelsFor(const Device& device) {
  return ChooseKernels(device, CpuKernels, CudaKernels);
}

// Checks a cast's arguments and clears the tensor's state.
absl::Status PrepareCast(Stream& stream, View source, const Tensor& to);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_KERNELS_H_
