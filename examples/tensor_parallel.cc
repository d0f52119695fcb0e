// An FP8 MLP with tensor parallelism learns y = sin(x) / 2, on two tensor ranks times two shards.
//   tools/bazel run //examples:tensor_parallel

#include <iostream>
#include <utility>
#include <valarray>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/threads/run_on_cpus.h"
#include "fp8/linear.h"
#include "fsdp/adamw.h"
#include "fsdp/shard_manager.h"

namespace shard8 {
namespace {

constexpr int kTensorRanks = 2, kMicrobatches = 4, kRows = 32, kWidth = 16, kHidden = 128;
constexpr int kCount = kRows * kWidth, kHiddenCount = kRows * kHidden / kTensorRanks;
constexpr int kUp = 0, kDown = 1;
constexpr fsdp::UnitId kMlp(0);

// A CPU device computes in host memory, at once. A GPU needs `Device::Allocate` and kernels.
using Batch = std::valarray<float>;
View ViewOf(Batch& batch) { return {&batch[0], DType::kF32, std::ssize(batch)}; }

absl::StatusOr<fp8::TensorBuffer> Cast(Stream& stream, const fsdp::Fp8Weight& w, fp8::Role role,
                                       Batch& batch) {
  ABSL_ASSIGN_OR_RETURN(auto cast,
                        fp8::TensorBuffer::Create(stream.device(), w.recipe().format(role), kRows,
                                                  std::ssize(batch) / kRows));
  ABSL_RETURN_IF_ERROR(w.scaler->Cast(stream, {w.product, role}, ViewOf(batch), cast.tensor()));
  return cast;
}

// Returns the cast input, for the backward pass.
absl::StatusOr<fp8::TensorBuffer> Forward(Stream& stream, fsdp::Pass& pass, int param, Batch& x,
                                          Batch& y) {
  const fsdp::Fp8Weight w = pass.fp8_weight(param);
  ABSL_ASSIGN_OR_RETURN(auto x8, Cast(stream, w, fp8::Role::kInput, x));
  ABSL_RETURN_IF_ERROR(fp8::LinearForward(stream, x8.tensor(), w.tensor, ViewOf(y)));
  return x8;
}

absl::Status Backward(Stream& stream, fsdp::Pass& pass, int param, const fp8::Tensor& x8, Batch& dy,
                      View dx) {
  const fsdp::Fp8Weight w = pass.fp8_weight(param);
  const fsdp::Gradient dw = pass.grad(param);
  ABSL_ASSIGN_OR_RETURN(auto dy8, Cast(stream, w, fp8::Role::kGradOutput, dy));
  ABSL_RETURN_IF_ERROR(w.scaler->Record(stream, {w.product, fp8::Role::kInput}, x8));
  ABSL_RETURN_IF_ERROR(w.scaler->Record(stream, {w.product, fp8::Role::kGradOutput}, dy8.tensor()));
  if (!dx.empty()) {
    ABSL_RETURN_IF_ERROR(fp8::LinearInputGradient(stream, dy8.tensor(), w.tensor, dx));
  }
  ABSL_RETURN_IF_ERROR(fp8::LinearWeightGradient(stream, dy8.tensor(), x8, dw.view, dw.addend()));
  return pass.GradReady(param);
}

// The ranks of a tensor group run the same microbatch, each with its half of the hidden values.
absl::StatusOr<float> RunMicrobatch(fsdp::Step& step, fsdp::MicrobatchId mb, Stream& stream,
                                    comm::Communicator& tensor, Batch& x) {
  Batch hidden(kHiddenCount), y(kCount), dhidden(kHiddenCount);
  ABSL_ASSIGN_OR_RETURN(auto forward, step.Forward(kMlp, mb, stream));
  ABSL_ASSIGN_OR_RETURN(auto x8, Forward(stream, forward, kUp, x, hidden));
  hidden = std::tanh(hidden);
  ABSL_ASSIGN_OR_RETURN(auto hidden8, Forward(stream, forward, kDown, hidden, y));
  ABSL_RETURN_IF_ERROR(forward.Close());
  ABSL_ASSIGN_OR_RETURN(auto sum, tensor.AllReduceInPlace(stream, ViewOf(y), comm::ReduceOp::kSum));
  ABSL_RETURN_IF_ERROR(sum.Wait(stream));

  // An earlier layer would need the gradient of `x`, summed over the group like `y`.
  Batch dy = y - std::sin(x) / 2.0F;
  ABSL_ASSIGN_OR_RETURN(auto backward, step.Backward(kMlp, mb, stream));
  ABSL_RETURN_IF_ERROR(Backward(stream, backward, kDown, hidden8.tensor(), dy, ViewOf(dhidden)));
  dhidden *= 1.0F - hidden * hidden;
  ABSL_RETURN_IF_ERROR(Backward(stream, backward, kUp, x8.tensor(), dhidden, /*dx=*/{}));
  ABSL_RETURN_IF_ERROR(backward.Close());
  return (dy * dy).sum() / 2;
}

fsdp::ParamSpec Weight(const char* name, std::vector<int64_t> shape, int tensor_dim) {
  return {.name = name,
          .shape = std::move(shape),
          .dtype = DType::kE4M3,
          .init = fsdp::Normal(/*seed=*/0, name, /*stddev=*/0.1F),
          .tensor_dim = tensor_dim};
}

absl::Status Train(comm::Communicator& world) {
  // A weight is [out, in]. So `up` is column-parallel, and `down` is row-parallel.
  const fsdp::UnitSpec mlp = {.name = "mlp",
                              .params = {Weight("up", {kHidden, kWidth}, /*tensor_dim=*/0),
                                         Weight("down", {kWidth, kHidden}, /*tensor_dim=*/1)},
                              .inputs = 0};
  ABSL_ASSIGN_OR_RETURN(auto groups,
                        comm::MeshGroups::Split(world, {.tensor_ranks = kTensorRanks}));
  ABSL_ASSIGN_OR_RETURN(auto shards, fsdp::ShardManager::Create(groups.mesh(), {mlp}));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards, {.clip_norm = 1}));
  ABSL_ASSIGN_OR_RETURN(auto stream, world.device().CreateStream());

  Batch x(kCount);
  for (int n = 1; n <= 60; ++n) {
    const fsdp::Initializer read_data = fsdp::Normal(/*seed=*/n, "data", /*stddev=*/0.5F);
    float loss = 0;
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    for (const fsdp::MicrobatchId mb : step.local_microbatches()) {
      ABSL_RETURN_IF_ERROR(read_data(int64_t{kCount} * mb.value(), {&x[0], kCount}));
      ABSL_ASSIGN_OR_RETURN(float own, RunMicrobatch(step, mb, *stream, *groups.mesh().tensor, x));
      loss += own / kMicrobatches / kTensorRanks;  // `Finish` adds it over all ranks.
    }
    ABSL_ASSIGN_OR_RETURN(auto result, step.Finish(*stream, {&loss, DType::kF32, 1}));
    ABSL_RETURN_IF_ERROR(optimizer->Step(*stream, /*lr=*/0.005));
    if (world.rank().value() == 0) std::cout << "step " << n << " loss " << result.sums[0] << "\n";
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8

int main() {
  const absl::Status status = shard8::comm::threads::RunOnCpus(/*ranks=*/4, shard8::Train);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
