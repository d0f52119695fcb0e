#include "fp8_layer.h"

#include <cstdint>
#include <vector>

#include "absl/status/status_macros.h"
#include "fp8/linear.h"
#include "fsdp/adamw.h"
#include "fsdp/shard_manager.h"

namespace {

namespace fp8 = shard8::fp8;
namespace fsdp = shard8::fsdp;
using shard8::DType;
using shard8::Stream;
using shard8::View;

constexpr int64_t kRows = 32, kWidth = 16, kCount = kRows * kWidth;

// All in device memory.
struct Activations {
  View x, error;
  fp8::Tensor x8, error8;
};

absl::Status RunPasses(fsdp::Step& step, Stream& stream, const Activations& activations) {
  const auto& [x, error, x8, error8] = activations;
  const fsdp::MicrobatchId mb = step.microbatch(0);

  ABSL_ASSIGN_OR_RETURN(fsdp::Pass forward, step.Forward(fsdp::UnitId(0), mb, stream));
  const fsdp::Fp8Weight w = forward.fp8_weight(0);
  const fp8::Slot input = {w.product, fp8::Role::kInput};
  const fp8::Slot grad_output = {w.product, fp8::Role::kGradOutput};
  ABSL_RETURN_IF_ERROR(w.scaler->Cast(stream, input, x, x8));
  ABSL_RETURN_IF_ERROR(fp8::LinearForward(stream, x8, w.tensor, error, /*addend=*/x));
  ABSL_RETURN_IF_ERROR(forward.Close());

  ABSL_ASSIGN_OR_RETURN(fsdp::Pass backward, step.Backward(fsdp::UnitId(0), mb, stream));
  const fsdp::Gradient dw = backward.grad(0);
  ABSL_RETURN_IF_ERROR(w.scaler->Cast(stream, grad_output, error, error8));
  // Amaxes are recorded here, so that a forward pass which is dropped leaves no trace.
  ABSL_RETURN_IF_ERROR(w.scaler->Record(stream, input, x8));
  ABSL_RETURN_IF_ERROR(w.scaler->Record(stream, grad_output, error8));
  ABSL_RETURN_IF_ERROR(fp8::LinearWeightGradient(stream, error8, x8, dw.view, dw.addend()));
  ABSL_RETURN_IF_ERROR(backward.GradReady(0));
  return backward.Close();
}

}  // namespace

absl::Status TrainFp8Layer(shard8::comm::Communicator& ranks, std::ostream& out) {
  const fsdp::ParamSpec weight = {.name = "weight",
                                  .shape = {kWidth, kWidth},
                                  .dtype = DType::kE4M3,
                                  .init = fsdp::Normal(/*seed=*/0, "weight", /*stddev=*/0.3F)};
  const fsdp::UnitSpec layer = {.name = "layer", .params = {weight}, .inputs = 0};
  ABSL_ASSIGN_OR_RETURN(auto shards, fsdp::ShardManager::Create({.shard = &ranks}, {layer}));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards));

  shard8::Device& device = ranks.device();
  ABSL_ASSIGN_OR_RETURN(auto stream, device.CreateStream());
  constexpr auto kPurpose = shard8::Purpose::kActivations;
  ABSL_ASSIGN_OR_RETURN(auto x, device.Allocate(DType::kF32, kCount, kPurpose));
  ABSL_ASSIGN_OR_RETURN(auto error, device.Allocate(DType::kF32, kCount, kPurpose));
  ABSL_ASSIGN_OR_RETURN(auto loss, device.Allocate(DType::kF32, 1, kPurpose));
  ABSL_ASSIGN_OR_RETURN(auto x8, fp8::TensorBuffer::Create(device, DType::kE4M3, kRows, kWidth));
  ABSL_ASSIGN_OR_RETURN(auto error8,
                        fp8::TensorBuffer::Create(device, DType::kE5M2, kRows, kWidth));
  std::vector<float> data(kCount);
  ABSL_RETURN_IF_ERROR(fsdp::Normal(ranks.rank().value(), "data", 1)(0, absl::MakeSpan(data)));
  ABSL_RETURN_IF_ERROR(stream->Upload(data.data(), x.view()));

  for (int n = 1; n <= 30; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = ranks.size()}));
    ABSL_RETURN_IF_ERROR(
        RunPasses(step, *stream, {x.view(), error.view(), x8.tensor(), error8.tensor()}));
    const shard8::Matrix errors = {error.view(), 1, kCount};
    ABSL_RETURN_IF_ERROR(stream->Matmul({errors, errors.T(), loss.view()}));
    ABSL_ASSIGN_OR_RETURN(auto result, step.Finish(*stream, loss.view()));
    ABSL_RETURN_IF_ERROR(optimizer->Step(*stream, /*lr=*/0.08));
    if (ranks.rank().value() == 0) out << "step " << n << " loss " << result.sums[0] << "\n";
  }
  return absl::OkStatus();
}
