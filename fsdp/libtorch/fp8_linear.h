#ifndef SHARD8_FSDP_LIBTORCH_FP8_LINEAR_H_
#define SHARD8_FSDP_LIBTORCH_FP8_LINEAR_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "ATen/core/Tensor.h"
#include "fp8/recipe.h"
#include "fsdp/libtorch/unit_call.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/pimpl.h"

namespace shard8::fsdp::libtorch {

// Not thread-safe.
//
// `torch::nn::Linear` with its three products in FP8, or as its recipe says. Both feature counts
// are multiples of 16. It runs only in a `ShardedModel`, which gathers and casts the weight and
// keeps the scales, so there `weight` never has data.
class Fp8LinearImpl : public torch::nn::LinearImpl {
 public:
  Fp8LinearImpl(int64_t in_features, int64_t out_features, fp8::Recipe recipe = {});
  explicit Fp8LinearImpl(const torch::nn::LinearOptions& linear_options, fp8::Recipe recipe = {});

  // `input` is FP32 or BF16, and the result has its type.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): libtorch has no virtual one.
  at::Tensor forward(const at::Tensor& input);

  // NOLINTNEXTLINE(google-default-arguments): as in the method that it overrides.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

 private:
  friend class internal::Surveyor;

  fp8::Recipe recipe_;
  internal::Link link_;
};

TORCH_MODULE(Fp8Linear);

}  // namespace shard8::fsdp::libtorch

#endif  // SHARD8_FSDP_LIBTORCH_FP8_LINEAR_H_
