#ifndef SHARD8_FP8_TENSOR_H_
#define SHARD8_FP8_TENSOR_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::fp8 {

// The largest finite value of E4M3 or E5M2.
constexpr float MaxValue(DType format) { return format == DType::kE4M3 ? 448.0F : 57344.0F; }

// What a cast leaves in device memory beside the bytes.
struct alignas(16) TensorState {
  float inverse_scale;  // A byte's value times this is the element.
  float scale;
  uint32_t amax;  // The bits of the source's largest magnitude, which order NaN above infinity.
  // Counted only for a scaler that keeps statistics.
  uint64_t elements;
  uint64_t saturated;    // Beyond the format's range after scaling.
  uint64_t underflowed;  // Not zero, but cast to zero.
};

// A matrix in FP8, as views of memory that something else owns. It carries the scale it was cast
// with, so it means the same after the recipe has moved on.
struct Tensor {
  int64_t rows = 0;
  int64_t cols = 0;
  View bytes;       // [rows, cols], E4M3 or E5M2.
  View transposed;  // Optional: [cols, padded_rows()], padded with zeros.
  TensorState* state = nullptr;

  int64_t padded_rows() const { return RoundUp(rows, kFp8Multiple); }

  // In device memory, for your own products.
  const float* inverse_scale() const { return &state->inverse_scale; }
};

// The memory of a tensor and its transpose.
class TensorBuffer {
 public:
  static absl::StatusOr<TensorBuffer> Create(Device& device, DType format, int64_t rows,
                                             int64_t cols, Purpose purpose = Purpose::kActivations);

  const Tensor& tensor() const { return tensor_; }

 private:
  Buffer buffer_;
  Tensor tensor_;
};

// Casts `source`, FP32 or BF16 with `to`'s shape, times the positive float at `scale` in device
// memory. It rounds to nearest even and saturates, bit for bit like `cuda_fp8.h`. One pass writes
// the bytes, the transpose if there is one, and the state.
absl::Status Cast(Stream& stream, View source, const float* scale, const Tensor& to);

// Fills `tensor.transposed` from `tensor.bytes`.
absl::Status Transpose(Stream& stream, const Tensor& tensor);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_TENSOR_H_
