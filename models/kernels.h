#ifndef SHARD8_MODELS_KERNELS_H_
#define SHARD8_MODELS_KERNELS_H_

#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/back_ends.h"
#include "fp8/cast_target.h"

namespace shard8::models {

// Activations, their gradients and gathered weights have one type, FP32 or BF16, and a row for each
// token. Kernels compute in FP32 and round what they store. Weight gradients are FP32, and are
// added to if `accumulate` is set. Tokens are U32.

// A row-major matrix, which may be some columns of a wider one.
struct Rows {
  static Rows Of(View view, int64_t count, int64_t width) {
    return {view.data, view.dtype, count, width, width};
  }

  constexpr bool empty() const { return data == nullptr; }
  // Only if it has no gaps.
  View view() const { return {data, dtype, empty() ? 0 : count * width}; }

  template <typename T>
  constexpr T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }

  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;
};

// Where a kernel writes a result: in the activations' type, as FP8 of those same rounded values, or
// both. Only a GPU's kernels take a `cast`, and only for BF16. A CPU casts from its cache instead.
struct Output {
  Rows wide;  // It has the result's shape even if it has no data.
  fp8::CastTarget cast;
};

struct EmbeddingGradientArgs {
  View tokens;
  View dy;
  View table_gradient;
  bool accumulate = false;
  int64_t pad_token = -1;  // Gets no gradient.
};

struct RmsNormGradientArgs {
  View x;
  View weight;
  float epsilon = 0;
  View dy;
  View dx;  // May be `dy`.
  bool add_to_dx = false;
  View weight_gradient;  // Optional.
  bool accumulate = false;
  fp8::CastTarget dx_cast;  // Optional, as in `Output`.
};

struct AttentionShape {
  int64_t sequences = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;  // Query head h uses key head h / (heads / key_heads).
  int64_t head_dim = 0;

  friend bool operator==(const AttentionShape&, const AttentionShape&) = default;
};

// Each row holds all heads of one token.
struct Qkv {
  Rows q;
  Rows k;
  Rows v;
};

// The target of a token that has no loss, and whose logits get a gradient of zero.
inline constexpr uint32_t kNoTarget = UINT32_MAX;

struct CrossEntropyArgs {
  View logits;  // Replaced by the gradient of the loss.
  View targets;
  float* loss = nullptr;  // The sum of these tokens' losses, over `divisor`, is added to it.
  double divisor = 1;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual absl::Status Embed(Stream& stream, View tokens, View table, View y) const = 0;
  virtual absl::Status EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const = 0;

  virtual absl::Status RmsNorm(Stream& stream, View x, View weight, float epsilon,
                               const Output& y) const = 0;
  virtual absl::Status RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const = 0;

  // Rotates the two halves of each head of the queries and keys in place. `table` has a row for
  // each position: head_dim / 2 cosines, then as many sines. The inverse rotation is the backward.
  // With three `casts`, as in `Output`, it leaves `qkv` alone, and writes all three results as FP8.
  virtual absl::Status Rope(Stream& stream, const AttentionShape& shape, const float* table,
                            bool inverse, const Qkv& qkv,
                            absl::Span<const fp8::CastTarget> casts) const = 0;

  // Causal. Under BF16, probabilities and the gradients of scores are rounded to it before their
  // products. The backward computes the probabilities again.
  virtual absl::Status Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                 View y) const = 0;
  virtual absl::Status AttentionBackward(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                         View dy, const Qkv& gradients) const = 0;

  // y = silu(gate) * up. The gradients of `gate` and `up` may replace them.
  virtual absl::Status SwiGlu(Stream& stream, Rows gate, Rows up, const Output& y) const = 0;
  virtual absl::Status SwiGluBackward(Stream& stream, View dy, Rows gate, Rows up,
                                      const Output& dgate, const Output& dup) const = 0;

  // to += from, in FP32.
  virtual absl::Status Add(Stream& stream, View from, View to) const = 0;
  virtual absl::Status Scale(Stream& stream, View values, float factor) const = 0;

  virtual absl::Status CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const = 0;
};

ABSL_ATTRIBUTE_WEAK const Kernels* CpuKernels();
ABSL_ATTRIBUTE_WEAK const Kernels* CudaKernels();

inline absl::StatusOr<const Kernels*> KernelsFor(const Device& device) {
  return ChooseKernels(device, CpuKernels, CudaKernels);
}

}  // namespace shard8::models

#endif  // SHARD8_MODELS_KERNELS_H_
