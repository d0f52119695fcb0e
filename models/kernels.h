#ifndef SHARD8_MODELS_KERNELS_H_
#define SHARD8_MODELS_KERNELS_H_

#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "device/back_ends.h"

namespace shard8::models {

// Activations, their gradients and gathered weights have one type, FP32 or BF16, and a row for each
// token. Kernels compute in FP32 and round what they store. Weight gradients are FP32, and are
// added to if `accumulate` is set. Tokens are U32.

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
  View dx;
  bool add_to_dx = false;
  View weight_gradient;  // Optional.
  bool accumulate = false;
};

struct AttentionShape {
  int64_t sequences = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;  // Query head h uses key head h / (heads / key_heads).
  int64_t head_dim = 0;
};

// Each row holds all heads of one token.
struct Qkv {
  View q;
  View k;
  View v;
};

struct CrossEntropyArgs {
  View logits;  // Replaced by the gradient of the mean loss.
  View targets;
  float* loss = nullptr;  // The mean over the tokens is added to it.
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual absl::Status Embed(Stream& stream, View tokens, View table, View y) const = 0;
  virtual absl::Status EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const = 0;

  virtual absl::Status RmsNorm(Stream& stream, View x, View weight, float epsilon,
                               View y) const = 0;
  virtual absl::Status RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const = 0;

  // Rotates the two halves of each head of `q` and `k` in place. `table` has a row for each
  // position: head_dim / 2 cosines, then as many sines. The inverse rotation is the backward.
  virtual absl::Status Rope(Stream& stream, const AttentionShape& shape, const float* table,
                            bool inverse, View q, View k) const = 0;

  // Causal. Under BF16, probabilities and the gradients of scores are rounded to it before their
  // products. The backward computes the probabilities again.
  virtual absl::Status Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                 View y) const = 0;
  virtual absl::Status AttentionBackward(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                         View dy, const Qkv& gradients) const = 0;

  // y = silu(gate) * up. The backward replaces `gate` and `up` by their gradients.
  virtual absl::Status SwiGlu(Stream& stream, View gate, View up, View y) const = 0;
  virtual absl::Status SwiGluBackward(Stream& stream, View dy, View gate, View up) const = 0;

  virtual absl::Status CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const = 0;
};

ABSL_ATTRIBUTE_WEAK const Kernels* CpuKernels();
ABSL_ATTRIBUTE_WEAK const Kernels* CudaKernels();

inline absl::StatusOr<const Kernels*> KernelsFor(const Device& device) {
  return ChooseKernels(device, CpuKernels, CudaKernels);
}

}  // namespace shard8::models

#endif  // SHARD8_MODELS_KERNELS_H_
