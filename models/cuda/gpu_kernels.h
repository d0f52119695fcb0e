#ifndef SHARD8_MODELS_CUDA_GPU_KERNELS_H_
#define SHARD8_MODELS_CUDA_GPU_KERNELS_H_

#include "models/kernels.h"

namespace shard8::models {

// Each .cu file here defines some of these.
class GpuKernels final : public Kernels {
 public:
  absl::Status Embed(Stream& stream, View tokens, View table, View y) const override;
  absl::Status EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const override;
  absl::Status RmsNorm(Stream& stream, View x, View weight, float epsilon,
                       const Output& y) const override;
  absl::Status RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const override;
  absl::Status Rope(Stream& stream, const AttentionShape& shape, const float* table, bool inverse,
                    const Qkv& qkv, absl::Span<const fp8::CastTarget> casts) const override;
  absl::Status Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                         View y) const override;
  absl::Status AttentionBackward(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                 View dy, const Qkv& gradients) const override;
  absl::Status SwiGlu(Stream& stream, Rows gate, Rows up, const Output& y) const override;
  absl::Status SwiGluBackward(Stream& stream, View dy, Rows gate, Rows up, const Output& dgate,
                              const Output& dup) const override;
  absl::Status Add(Stream& stream, View from, View to) const override;
  absl::Status Scale(Stream& stream, View values, float factor) const override;
  absl::Status CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const override;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_CUDA_GPU_KERNELS_H_
