#include "examples/mlp.h"

#include <cstdint>
#include <iostream>
#include <iterator>
#include <string>
#include <utility>
#include <valarray>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "comm/communicator.h"
#include "comm/threads/run_on_cpus.h"
#include "device/device.h"
#include "device/dtype.h"
#include "device/matmul.h"
#include "device/stream.h"
#include "device/view.h"
#include "fsdp/pass.h"
#include "fsdp/results.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::examples {
namespace {

constexpr int kWeight = 0;  // A unit's only parameter.

using Batch = std::valarray<float>;

View ViewOf(Batch& batch) { return {&batch[0], DType::kF32, kCount}; }
Matrix Rows(Batch& batch) { return {ViewOf(batch), kRows, kWidth}; }
Matrix Weight(const fsdp::Pass& pass) { return {pass.param(kWeight), kWidth, kWidth}; }

std::vector<fsdp::UnitId> AllUnits() {
  std::vector<fsdp::UnitId> units;
  units.reserve(kLayers);
  for (int i = 0; i < kLayers; ++i) units.emplace_back(i);
  return units;
}

// The data depends on the microbatch and not on the rank, so any layout trains alike.
absl::StatusOr<Batch> ReadData(fsdp::MicrobatchId microbatch) {
  const fsdp::Initializer fill = fsdp::Normal(/*seed=*/0, "data", /*stddev=*/0.5F);
  Batch data(kCount);
  ABSL_RETURN_IF_ERROR(fill(/*offset=*/int64_t{microbatch.value()} * kCount, {&data[0], kCount}));
  return data;
}

}  // namespace

std::vector<fsdp::UnitSpec> MlpUnits() {
  std::vector<fsdp::UnitSpec> units;
  for (int i = 0; i < kLayers; ++i) {
    const std::string name = absl::StrCat("layers.", i);
    const fsdp::ParamSpec weight = {.name = absl::StrCat(name, ".weight"),
                                    .shape = {kWidth, kWidth},
                                    .init = fsdp::Normal(/*seed=*/0, name, /*stddev=*/0.3F)};
    units.push_back({.name = name, .params = {weight}});
  }
  return units;
}

Mlp::Mlp() : Mlp(AllUnits()) {}

Mlp::Mlp(std::vector<fsdp::UnitId> units)
    : units_(std::move(units)), activations_(units_.size() + 1, Batch(kCount)), gradient_(kCount) {}

absl::StatusOr<float> Mlp::Forward(fsdp::Step& step, Stream& stream, fsdp::MicrobatchId microbatch,
                                   View input, View output) {
  ABSL_ASSIGN_OR_RETURN(Batch data, ReadData(microbatch));
  ABSL_RETURN_IF_ERROR(stream.Copy(input.empty() ? ViewOf(data) : input, ViewOf(activations_[0])));
  for (int i = 0; i < std::ssize(units_); ++i) {
    Batch& x = activations_[i];
    Batch& y = activations_[i + 1];
    ABSL_ASSIGN_OR_RETURN(fsdp::Pass pass, step.Forward(units_[i], microbatch, stream));
    ABSL_RETURN_IF_ERROR(stream.Matmul({.a = Rows(x), .b = Weight(pass), .out = ViewOf(y)}));
    ABSL_RETURN_IF_ERROR(pass.Close());
    y = std::tanh(y);
  }
  if (!output.empty()) {
    ABSL_RETURN_IF_ERROR(stream.Copy(ViewOf(activations_.back()), output));
    return 0.0F;
  }
  // The loss is half the squared error, so its gradient is the error.
  gradient_ = activations_.back() - std::sin(data) / 2.0F;
  return (gradient_ * gradient_).sum() / 2 / kMicrobatches;
}

absl::Status Mlp::Backward(fsdp::Step& step, Stream& stream, fsdp::MicrobatchId microbatch,
                           View output_gradient, View input_gradient) {
  if (!output_gradient.empty()) {
    ABSL_RETURN_IF_ERROR(stream.Copy(output_gradient, ViewOf(gradient_)));
  }
  for (int i = static_cast<int>(units_.size()) - 1; i >= 0; --i) {
    Batch& x = activations_[i];
    const Batch& y = activations_[i + 1];
    Batch dz = gradient_ * (1.0F - y * y);
    ABSL_ASSIGN_OR_RETURN(fsdp::Pass pass, step.Backward(units_[i], microbatch, stream));
    const fsdp::Gradient dw = pass.grad(kWeight);
    ABSL_RETURN_IF_ERROR(
        stream.Matmul({.a = Rows(x).T(), .b = Rows(dz), .out = dw.view, .addend = dw.addend()}));
    ABSL_RETURN_IF_ERROR(pass.GradReady(kWeight));
    ABSL_RETURN_IF_ERROR(
        stream.Matmul({.a = Rows(dz), .b = Weight(pass).T(), .out = ViewOf(gradient_)}));
    ABSL_RETURN_IF_ERROR(pass.InputGradReady(0));
    ABSL_RETURN_IF_ERROR(pass.Close());
  }
  return input_gradient.empty() ? absl::OkStatus() : stream.Copy(ViewOf(gradient_), input_gradient);
}

absl::StatusOr<float> RunPlainPasses(fsdp::Step& step, Stream& stream) {
  Mlp mlp;
  float loss = 0;
  for (fsdp::MicrobatchId microbatch : step.local_microbatches()) {
    ABSL_ASSIGN_OR_RETURN(const float part, mlp.Forward(step, stream, microbatch));
    loss += part;
    ABSL_RETURN_IF_ERROR(mlp.Backward(step, stream, microbatch));
  }
  if (step.has_idle_round()) {
    ABSL_RETURN_IF_ERROR(step.Idle(stream));
  }
  return loss;
}

absl::StatusOr<fsdp::StepResult> FinishAndPrint(comm::Communicator& ranks, fsdp::Step& step,
                                                Stream& stream, int64_t n,
                                                std::vector<float> sums) {
  const View view = {sums.data(), DType::kF32, std::ssize(sums)};
  ABSL_ASSIGN_OR_RETURN(fsdp::StepResult result, step.Finish(stream, view));
  if (ranks.rank().value() == 0) std::cout << "step " << n << " loss " << result.sums[0] << "\n";
  return result;
}

int RunExample(int count, absl::FunctionRef<absl::Status(comm::Communicator&, Stream&)> train) {
  const absl::Status status =
      comm::threads::RunOnCpus(count, [&](comm::Communicator& ranks) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(auto stream, ranks.device().CreateStream());
        return train(ranks, *stream);
      });
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

}  // namespace shard8::examples
