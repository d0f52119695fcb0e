// A whole program with a model of its own: three tanh layers on two ranks learn y = sin(x) / 2.
//   tools/bazel run //examples:custom_model

#include <iostream>
#include <valarray>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/threads/run_on_cpus.h"
#include "fsdp/adamw.h"
#include "fsdp/shard_manager.h"

namespace shard8 {
namespace {

constexpr int kLayers = 3, kRows = 16, kWidth = 8, kCount = kRows * kWidth, kMicrobatches = 5;

// A CPU device computes in host memory, at once. A GPU needs `Device::Allocate` and kernels.
using Batch = std::valarray<float>;
Matrix Rows(Batch& batch) { return {{&batch[0], DType::kF32, kCount}, kRows, kWidth}; }

absl::Status Forward(Stream& stream, View weight, Batch& x, Batch& y) {
  ABSL_RETURN_IF_ERROR(stream.Matmul({Rows(x), {weight, kWidth, kWidth}, Rows(y).view}));
  y = std::tanh(y);
  return absl::OkStatus();
}

// Turns `grad` from the gradient of `y` into that of `x`.
absl::Status Backward(Stream& stream, View w, fsdp::Gradient dw, Batch& x, Batch& y, Batch& grad) {
  Batch dz = grad * (1.0F - y * y);
  ABSL_RETURN_IF_ERROR(stream.Matmul({Rows(x).T(), Rows(dz), dw.view, dw.addend()}));
  return stream.Matmul({Rows(dz), Matrix{w, kWidth, kWidth}.T(), Rows(grad).view});
}

absl::Status Train(comm::Communicator& ranks) {
  std::vector<fsdp::UnitSpec> units;
  for (const char* name : {"first", "second", "third"}) {
    const fsdp::Initializer init = fsdp::Normal(/*seed=*/0, name, /*stddev=*/0.3F);
    units.push_back({name, {{.name = name, .shape = {kWidth, kWidth}, .init = init}}});
  }
  ABSL_ASSIGN_OR_RETURN(auto shards, fsdp::ShardManager::Create({.shard = &ranks}, units));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards));
  ABSL_ASSIGN_OR_RETURN(auto stream, ranks.device().CreateStream());

  std::vector<Batch> x(kLayers + 1, Batch(kCount));
  for (int n = 1; n <= 60; ++n) {
    const fsdp::Initializer read_data = fsdp::Normal(/*seed=*/n, "data", /*stddev=*/0.5F);
    float loss = 0;
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    for (const fsdp::MicrobatchId mb : step.local_microbatches()) {
      ABSL_RETURN_IF_ERROR(read_data(int64_t{kCount} * mb.value(), {&x[0][0], kCount}));
      for (int i = 0; i < kLayers; ++i) {
        ABSL_ASSIGN_OR_RETURN(auto pass, step.Forward(fsdp::UnitId(i), mb, *stream));  // Gathers.
        ABSL_RETURN_IF_ERROR(Forward(*stream, pass.param(0), x[i], x[i + 1]));
        ABSL_RETURN_IF_ERROR(pass.Close());  // Reshards.
      }
      Batch grad = x[kLayers] - std::sin(x[0]) / 2.0F;
      loss += (grad * grad).sum() / 2 / kMicrobatches;
      for (int i = kLayers - 1; i >= 0; --i) {
        ABSL_ASSIGN_OR_RETURN(auto pass, step.Backward(fsdp::UnitId(i), mb, *stream));
        ABSL_RETURN_IF_ERROR(Backward(*stream, pass.param(0), pass.grad(0), x[i], x[i + 1], grad));
        ABSL_RETURN_IF_ERROR(pass.GradReady(0));
        ABSL_RETURN_IF_ERROR(pass.InputGradReady(0));  // The last report frees the weights.
        ABSL_RETURN_IF_ERROR(pass.Close());            // Starts the reduction.
      }
    }
    if (step.has_idle_round()) {
      ABSL_RETURN_IF_ERROR(step.Idle(*stream));  // Joins the last round with zeros.
    }
    ABSL_ASSIGN_OR_RETURN(auto result, step.Finish(*stream, {&loss, DType::kF32, 1}));
    ABSL_RETURN_IF_ERROR(optimizer->Step(*stream, /*lr=*/0.02));
    if (ranks.rank().value() == 0) std::cout << "step " << n << " loss " << result.sums[0] << "\n";
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8

int main() {
  const absl::Status status = shard8::comm::threads::RunOnCpus(/*ranks=*/2, shard8::Train);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
