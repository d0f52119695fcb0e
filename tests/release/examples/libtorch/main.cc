// Trains a libtorch model with sharded parameters and FP8 products, on two ranks that are threads:
//
//   tools/bazel run --config=libtorch //examples/libtorch

#include <exception>
#include <iostream>

#include "absl/status/status.h"
#include "comm/threads/run_on_cpus.h"
#include "fsdp/libtorch/fp8_linear.h"
#include "fsdp/libtorch/sharded_model.h"
#include "fsdp/libtorch/unit.h"
#include "torch/torch.h"

namespace {

using shard8::fsdp::libtorch::Fp8Linear;
using shard8::fsdp::libtorch::ShardedModel;
using shard8::fsdp::libtorch::Unit;

constexpr int kMicrobatches = 4;

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::gelu(up(norm(x)))); }

  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({32})));
  Fp8Linear up = register_module("up", Fp8Linear(32, 128));
  Fp8Linear down = register_module("down", Fp8Linear(128, 32));
};

void Train(shard8::comm::Communicator& ranks, const torch::Tensor& x, const torch::Tensor& y) {
  // Each block is gathered only while it runs, and the two other layers for a whole pass.
  torch::nn::Sequential net(torch::nn::Linear(4, 32), Unit<Block>(), Unit<Block>(), Unit<Block>(),
                            torch::nn::Linear(32, 1));
  ShardedModel model({.shard = &ranks}, *net);
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(3e-3));

  for (int step = 1; step <= 100; ++step) {
    torch::Tensor total = torch::zeros({});
    for (const auto microbatch : model.BeginStep({.global_microbatches = kMicrobatches})) {
      const int index = microbatch.value();
      const torch::Tensor loss = model.Forward(
          microbatch, [&] { return torch::mse_loss(net->forward(x[index]), y[index]); });
      model.Backward(loss);
      total += loss.detach() / kMicrobatches;
    }
    const shard8::fsdp::StepResult result = model.FinishStep(total);
    model.ClipGradients(1);
    model.StepOptimizer(optimizer);
    if (ranks.rank().value() == 0 && (step == 1 || step % 20 == 0)) {
      std::cout << "step " << step << " loss " << result.sums[0] << "\n";
    }
  }
}

absl::Status Run() {
  torch::set_num_threads(1);  // For each rank.
  torch::manual_seed(0);
  const torch::Tensor x = torch::randn({kMicrobatches, 64, 4});
  const torch::Tensor y = torch::sin(2 * x).sum(-1, /*keepdim=*/true);

  // An exception on any rank ends all of them, and becomes the result.
  return shard8::comm::threads::RunOnCpus(/*ranks=*/2, [&](shard8::comm::Communicator& ranks) {
    Train(ranks, x, y);
    return absl::OkStatus();
  });
}

}  // namespace

int main() try {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
