// A mixture of four linear experts, one on each rank, learns y = sin(x) / 2 with top-2 routing.
//   tools/bazel run //examples:experts

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <string>
#include <valarray>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/threads/run_on_cpus.h"
#include "fsdp/adamw.h"
#include "fsdp/shard_manager.h"

namespace shard8 {
namespace {

constexpr int kExperts = 4, kTokens = 16, kWidth = 8, kCount = kTokens * kWidth;

// A CPU device computes in host memory, at once. A GPU needs `Device::Allocate` and kernels.
using Batch = std::valarray<float>;
using Counts = std::array<int64_t, kExperts>;
Matrix Rows(Batch& batch, int cols = kWidth) {
  return {{std::begin(batch), DType::kF32, std::ssize(batch)}, std::ssize(batch) / cols, cols};
}
View ViewOf(Counts& counts) { return {counts.data(), DType::kU64, kExperts}; }
std::slice Row(size_t index) { return {index * kWidth, kWidth, 1}; }

struct Route {
  int expert, token;
  float gate;  // The softmax of the token's two largest logits.
};

std::vector<Route> TopTwo(const Batch& logits) {
  std::vector<Route> routes;
  for (int token = 0; token < kTokens; ++token) {
    const auto logit = [&](int expert) { return logits[token * kExperts + expert]; };
    std::array<int, kExperts> best = {0, 1, 2, 3};
    std::ranges::sort(best, std::greater(), logit);
    const float gate = 1 / (1 + std::exp(logit(best[1]) - logit(best[0])));
    routes.insert(routes.end(), {{best[0], token, gate}, {best[1], token, 1 - gate}});
  }
  std::ranges::stable_sort(routes, {}, &Route::expert);
  return routes;
}

// In both, the pass closes when it goes out of scope, and `Finish` reports any error of that.
absl::Status Forward(fsdp::Step& step, Stream& stream, fsdp::UnitId unit, Batch& x, Matrix y) {
  ABSL_ASSIGN_OR_RETURN(auto pass, step.Forward(unit, step.microbatch(0), stream));
  return stream.Matmul({Rows(x), {pass.param(0), kWidth, y.cols}, y.view});
}

absl::Status Backward(fsdp::Step& step, Stream& stream, fsdp::UnitId unit, Batch& x, Matrix dy) {
  ABSL_ASSIGN_OR_RETURN(auto pass, step.Backward(unit, step.microbatch(0), stream));
  ABSL_RETURN_IF_ERROR(stream.Matmul({Rows(x).T(), dy, pass.grad(0).view}));
  return pass.GradReady(0);
}

absl::StatusOr<float> Run(fsdp::Step& step, Stream& stream, comm::Communicator& peers, Batch& x) {
  const fsdp::UnitId router(0), expert(1 + peers.rank().value());
  const auto wait = [&](auto call) { return call.ok() ? call->Wait(stream) : call.status(); };
  const auto exchange = [&](Batch& from, const Counts& sent, Batch& to, const Counts& received) {
    return wait(peers.AllToAllV(stream, Rows(from).view, sent, Rows(to).view, received));
  };
  Batch logits(kTokens * kExperts), y(kCount), routed(2 * kCount), results(2 * kCount);
  ABSL_RETURN_IF_ERROR(Forward(step, stream, router, x, Rows(logits, kExperts)));
  const std::vector<Route> routes = TopTwo(logits);
  Counts out = {}, in = {};
  for (size_t i = 0; i < routes.size(); ++i) {
    routed[Row(i)] = Batch(x[Row(routes[i].token)]);
    out[routes[i].expert] += kWidth;
  }
  ABSL_RETURN_IF_ERROR(wait(peers.AllToAll(stream, ViewOf(out), ViewOf(in))));
  Batch inputs(in[0] + in[1] + in[2] + in[3]), outputs(inputs.size());  // They may be empty.
  ABSL_RETURN_IF_ERROR(exchange(routed, out, inputs, in));
  ABSL_RETURN_IF_ERROR(Forward(step, stream, expert, inputs, Rows(outputs)));
  ABSL_RETURN_IF_ERROR(exchange(outputs, in, results, out));
  for (size_t i = 0; i < routes.size(); ++i) {
    y[Row(routes[i].token)] += routes[i].gate * Batch(results[Row(i)]);
  }

  // From here on `routed`, `outputs` and `logits` hold gradients.
  const Batch dy = y - std::sin(x) / 2.0F;
  logits = 0;
  for (size_t i = 0; i < routes.size(); ++i) {
    const auto [chosen, token, gate] = routes[i];
    const Batch gated = gate * dy[Row(token)];
    const Batch gain = Batch(results[Row(i)]) - Batch(y[Row(token)]);
    routed[Row(i)] = gated;
    logits[token * kExperts + chosen] = (gated * gain).sum();
  }
  ABSL_RETURN_IF_ERROR(exchange(routed, out, outputs, in));
  ABSL_RETURN_IF_ERROR(Backward(step, stream, expert, inputs, Rows(outputs)));
  ABSL_RETURN_IF_ERROR(Backward(step, stream, router, x, Rows(logits, kExperts)));
  return (dy * dy).sum() / 2;
}

fsdp::UnitSpec Linear(const std::string& name, int64_t cols) {
  const fsdp::Initializer init = fsdp::Normal(/*seed=*/0, name, /*stddev=*/0.3F);
  return {name, {{.name = name, .shape = {kWidth, cols}, .init = init}}, /*inputs=*/0};
}

absl::Status Train(comm::Communicator& world) {
  std::vector<fsdp::UnitSpec> units = {Linear("router", kExperts)};
  for (int expert = 0; expert < kExperts; ++expert) {
    units.push_back(Linear("expert " + std::to_string(expert), kWidth));
    units.back().expert_rank = expert;
  }
  ABSL_ASSIGN_OR_RETURN(auto groups, comm::MeshGroups::Split(world, {.expert_ranks = kExperts}));
  ABSL_ASSIGN_OR_RETURN(auto shards, fsdp::ShardManager::Create(groups.mesh(), units));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards, {.clip_norm = 1}));
  ABSL_ASSIGN_OR_RETURN(auto stream, world.device().CreateStream());

  Batch x(kCount);
  for (int n = 1; n <= 60; ++n) {
    const fsdp::Initializer read_data = fsdp::Normal(/*seed=*/n, "data", /*stddev=*/0.5F);
    ABSL_RETURN_IF_ERROR(read_data(int64_t{kCount} * world.rank().value(), {&x[0], kCount}));
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = world.size()}));
    ABSL_ASSIGN_OR_RETURN(float loss, Run(step, *stream, *groups.mesh().expert, x));
    ABSL_RETURN_IF_ERROR(step.AddToDivisor(kTokens));  // For a mean over all ranks' tokens.
    ABSL_ASSIGN_OR_RETURN(auto result, step.Finish(*stream, {&loss, DType::kF32, 1}));
    ABSL_RETURN_IF_ERROR(optimizer->Step(*stream, /*lr=*/0.02));
    loss = result.sums[0] / result.divisor;
    if (world.rank().value() == 0) std::cout << "step " << n << " loss " << loss << "\n";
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
