// FP8 and FP4 matrices, and their casts. A function queues work on its stream, and is as
// thread-safe as that.

#ifndef SHARD8_FP8_TENSOR_H_
#define SHARD8_FP8_TENSOR_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device/device.h"
#include "fp8/exact_sum.h"

namespace shard8::fp8 {

// The largest finite value of E4M3, E5M2 or E2M1.
constexpr float MaxValue(DType format) {
  if (IsFp4(format)) return 6;
  return format == DType::kE4M3 ? 448.0F : 57344.0F;
}

// What a cast leaves in device memory beside the bytes.
struct alignas(16) TensorState {
  float inverse_scale;  // Under `ScaleMode::kTensor`, a byte's value times this is the element.
  float scale;
  uint32_t amax;  // The bits of the source's largest magnitude, which order NaN above infinity.
  // The rest is the scaler's own, and may change. `SlotReport` gives what it means.
  uint32_t scale_max;           // Bits.
  uint32_t inverted_scale_min;  // Complemented bits.
  uint64_t elements;            // Twice over, if each orientation is cast from the source.
  uint64_t saturated;           // Beyond the format's range after scaling.
  uint64_t underflowed;         // Not zero, but cast to zero.
  ExactSum energy;              // Of the squares of the values.
  ExactSum error;               // Of the squares of what the cast changed them by.
};

// A matrix in FP8 or FP4, as views of memory that something else owns. It carries the scales it was
// cast with, so it means the same after the recipe has moved on.
struct Tensor {
  // Lays out a tensor with a transpose in `BytesFor` bytes that are aligned to `kAlignment`.
  // Those also hold a tensor of any fewer rows, down to none.
  static Tensor Place(void* memory, DType format, int64_t rows, int64_t cols, ScaleMode mode);
  static int64_t BytesFor(int64_t rows, int64_t cols, ScaleMode mode);
  // What `Place` uses of those, which is less for FP4.
  static int64_t BytesIn(DType format, int64_t rows, int64_t cols, ScaleMode mode);

  int64_t rows = 0;
  int64_t cols = 0;  // For FP4, a multiple of 16.
  View bytes;        // [rows, cols], E4M3, E5M2 or E2M1.
  View transposed;   // Optional: [cols, padded_rows()], padded with zeros.
  TensorState* state = nullptr;
  // With scales along one dimension, the transpose has other blocks, and so other bytes. Under
  // `Nvfp4Options::hadamard` it also has other values, and padding that is not zero.
  ScaleMode scale_mode = ScaleMode::kTensor;
  View block_scales;  // Inverse scales, unless the mode is `kTensor`.
  View transposed_block_scales;

  constexpr int64_t padded_rows() const { return RoundUp(rows, kFp8Multiple); }
  constexpr ScaleLayout layout() const { return {scale_mode, rows, cols}; }
  constexpr ScaleLayout transposed_layout() const { return {scale_mode, cols, padded_rows()}; }

  // For your own products.
  Scales scales() const { return ScalesIn(block_scales); }
  Scales transposed_scales() const { return ScalesIn(transposed_block_scales); }

 private:
  Scales ScalesIn(View blocks) const {
    return {scale_mode == ScaleMode::kTensor ? state : blocks.data, scale_mode};
  }
};

// The memory of a tensor and its transpose.
class TensorBuffer {
 public:
  static absl::StatusOr<TensorBuffer> Create(Device& device, DType format, int64_t rows,
                                             int64_t cols, ScaleMode mode = ScaleMode::kTensor,
                                             Purpose purpose = Purpose::kActivations);

  const Tensor& tensor() const { return tensor_; }

 private:
  Buffer buffer_;
  Tensor tensor_;
};

// Casts `source`, FP32 or BF16 with `to`'s shape, times the positive float at `scale` in device
// memory. It rounds to nearest even and saturates, bit for bit like `cuda_fp8.h`. One pass writes
// the bytes, the transpose if there is one, and the state. `to` has one scale; a `Scaler` casts
// the other modes.
absl::Status Cast(Stream& stream, View source, const float* scale, const Tensor& to);

// Fills `tensor.transposed` from `tensor.bytes`, if its mode is `kTensor` or `kBlock128`.
absl::Status Transpose(Stream& stream, const Tensor& tensor);
// The same for several tensors. A GPU takes eight in one launch.
absl::Status TransposeAll(Stream& stream, absl::Span<const Tensor> tensors);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_TENSOR_H_
