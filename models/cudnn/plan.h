// All that the model asks of cuDNN. graph.cc implements it, and so does the simulated GPU.

#ifndef SHARD8_MODELS_CUDNN_PLAN_H_
#define SHARD8_MODELS_CUDNN_PLAN_H_

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/base/attributes.h"
#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::models::cudnn {

// Both arrays are by sequence, head, position and element. Strides count elements.
struct Layout {
  DType dtype = DType::kBF16;
  std::array<int64_t, 4> sizes = {};
  std::array<int64_t, 4> strides = {};

  friend auto operator<=>(const Layout&, const Layout&) = default;
};

// Causal attention with grouped queries. A gradient has the layout of its tensor.
struct Description {
  Layout q, k, v, y;
  Layout log_sums;  // For each query, the log of the sum of the exponentials of its scores.
  float scale = 1;  // Of the scores.
  bool backward = false;
  bool deterministic = false;  // The backward then adds in a fixed order, in more workspace.

  friend auto operator<=>(const Description&, const Description&) = default;
};

// The forward writes `kY` and `kLogSums`. The backward reads all up to `kDy`, and writes the rest.
enum Operand : uint8_t { kQ, kK, kV, kY, kLogSums, kDy, kDq, kDk, kDv, kOperands };
using Pointers = std::array<void*, kOperands>;

// Not thread-safe. Kernels that cuDNN has chosen and compiled for one description.
class Plan {
 public:
  virtual ~Plan() = default;

  virtual int64_t workspace_bytes() const = 0;
  virtual absl::Status Run(Stream& stream, const Pointers& pointers, void* workspace) = 0;
};

// Null in a build without cuDNN. It takes seconds. cuDNN checks sizes, but no type, stride or
// alignment.
ABSL_ATTRIBUTE_WEAK absl::StatusOr<std::unique_ptr<Plan>> Build(const Description& description,
                                                                Device& device);

// The same for a GPU that cuDNN's JSON describes, and that need not be there. The plan cannot run.
absl::StatusOr<std::unique_ptr<Plan>> BuildFor(const Description& description, int capability,
                                               std::string_view properties);

}  // namespace shard8::models::cudnn

#endif  // SHARD8_MODELS_CUDNN_PLAN_H_
