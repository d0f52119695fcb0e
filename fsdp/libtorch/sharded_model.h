// Sharded training of a libtorch module, driven by its autograd. docs/libtorch.md is the manual.

#ifndef SHARD8_FSDP_LIBTORCH_SHARDED_MODEL_H_
#define SHARD8_FSDP_LIBTORCH_SHARDED_MODEL_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "device/stream.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/options.h"
#include "fsdp/results.h"
#include "fsdp/spec.h"
#include "torch/nn/module.h"
#include "torch/optim/optimizer.h"
#include "torch/ordered_dict.h"

namespace shard8::fsdp::libtorch {

// Not thread-safe: it and its module belong to the thread that issues this rank's collectives. The
// mesh's communicators and their device must outlive it.
//
// Takes over the parameters of a module on the CPU. Each `Unit` in it is gathered while it runs.
// Parameters in no unit, or in several, form the unit "(root)", which is gathered for the whole of
// `Forward` and `Backward`. At any other time the module's parameters keep their shapes but have no
// data, and reading one throws. Buffers stay as they are, on each rank.
//
// All ranks make the same calls in the same order, except for the accessors. Errors are
// `c10::Error`. An exception from the constructor, from a pass or from a collective also fails the
// communicators, so that no rank waits, and leaves this unusable.
class ShardedModel {
 public:
  // Parameters and buffers start from rank 0's values. Parameters are FP32, BF16 or FP16, and their
  // master shards FP32. Those that need no gradient now stay frozen.
  //
  // `adjust_unit` sees each unit's spec, and may change its policies, `tied`, `inputs`, and its
  // parameters' `recipe`, `later_recipes` and `init`. The module's values of a parameter with an
  // `init` are not read.
  ShardedModel(const comm::Mesh& mesh, torch::nn::Module& module, const Options& options = {},
               const std::function<void(UnitSpec&)>& adjust_unit = {});
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;
  // The module's parameters do not get their data back; see `GatherParameter`.
  ~ShardedModel();

  // For a `torch::optim` optimizer: this rank's shard of each trainable parameter, as a vector that
  // may be empty, under the parameter's name. Only `StepOptimizer` may write to them.
  std::vector<at::Tensor> parameters() const;
  const torch::OrderedDict<std::string, at::Tensor>& named_parameters() const;

  // Returns this rank's microbatches. If their number differs between ranks, end the step with the
  // `Forward` and `Backward` of the last round; a rank without one joins those in `FinishStep`.
  std::vector<MicrobatchId> BeginStep(const StepOptions& options);

  // Runs `body`, which calls the module once, and returns its result. Several microbatches may wait
  // for their backward passes. One that gets none, or runs forward again, leaves nothing behind.
  at::Tensor Forward(MicrobatchId microbatch, absl::FunctionRef<at::Tensor()> body);

  // In place of `loss.backward()`, once for a scalar that comes from one microbatch's `Forward`.
  // `retain_graph` is for a part of the graph that microbatches share, before the module.
  void Backward(const at::Tensor& loss, bool retain_graph = false);

  // Sets the shards' gradients to the mean over the microbatches of all ranks, or to none where no
  // rank used a parameter. Adds `sums`, up to 256 values such as a loss, over the ranks.
  StepResult FinishStep(const at::Tensor& sums = {});

  // In place of `clip_grad_norm_`, which would see one rank's shards only.
  void ClipGradients(float max_norm);

  // In place of `optimizer.step()`. It changes nothing if the last step was not finite.
  void StepOptimizer(torch::optim::Optimizer& optimizer);

  // As `ShardManager::SetRecipePhase`.
  void SetRecipePhase(int phase);

  // Like `Forward`, but without gradients, and inside or outside a step.
  at::Tensor Evaluate(absl::FunctionRef<at::Tensor()> body);

  // A copy of a whole parameter's FP32 master values, on every rank.
  at::Tensor GatherParameter(const std::string& name);

  // For one `Save`, `StartSave` or `Load` of a `Checkpointer`, on `stream()`: the weights, the FP8
  // state, the buffers, and the state of optimizers of the types SGD, Adam, AdamW, Adagrad and
  // RMSprop. Every rank's buffers become rank 0's.
  ModelPart CheckpointPart(absl::Span<torch::optim::Optimizer* const> optimizers = {});
  Stream& stream() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace shard8::fsdp::libtorch

#endif  // SHARD8_FSDP_LIBTORCH_SHARDED_MODEL_H_
