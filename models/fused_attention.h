#ifndef SHARD8_MODELS_FUSED_ATTENTION_H_
#define SHARD8_MODELS_FUSED_ATTENTION_H_

#include <map>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/cudnn/plan.h"
#include "models/kernels.h"

namespace shard8::models {

// What the forward pass reads and writes, and the backward pass reads again.
struct AttentionTensors {
  AttentionShape shape;
  Qkv in;
  View y;
  View log_sums;  // FP32, one for each token and head.
};

// Uploads normal BF16 values that depend only on `name`.
absl::Status FillAtRandom(Stream& stream, std::string_view name, View to);

// What cuDNN is told. Of `in`, only the types and the strides matter.
cudnn::Description DescribeAttention(const AttentionShape& shape, const Qkv& in, bool backward,
                                     bool deterministic);

// Not thread-safe. The device must outlive it.
//
// `Kernels::Attention` and its backward through cuDNN, which keeps the scores on the chip.
class FusedAttention {
 public:
  FusedAttention(Device& device, bool deterministic)
      : device_(device), deterministic_(deterministic) {}

  // Builds both plans for this shape and a layout of `QkvRows` now, or says why cuDNN cannot.
  // Returns the bytes that they take from `Stream::Scratch`.
  absl::StatusOr<int64_t> Prepare(const AttentionShape& shape, bool joined);

  // They build a plan that is missing. Each gradient is laid out as its tensor is.
  absl::Status Forward(Stream& stream, const AttentionTensors& tensors);
  absl::Status Backward(Stream& stream, const AttentionTensors& tensors, View dy,
                        const Qkv& gradients);

  // Runs both passes on random values, here and with the tiles, and says which result differs, if
  // any. It waits for the stream.
  absl::Status CompareWithTiles(Stream& stream, const AttentionShape& shape, bool joined);

 private:
  absl::StatusOr<cudnn::Plan*> PlanFor(const cudnn::Description& description);
  absl::Status Run(Stream& stream, const AttentionTensors& tensors, View dy, const Qkv& gradients);

  Device& device_;
  const bool deterministic_;
  std::map<cudnn::Description, std::unique_ptr<cudnn::Plan>> plans_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_FUSED_ATTENTION_H_
