// Offloaded masters and moments, under the simulator's random orders of streams.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "device/cuda/cuda_device.h"
#include "fsdp/muon.h"
#include "fsdp/optim/streamer.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fsdp/toy.h"
#include "tests/train/run.h"
#include "tools/train/step/run_plan.h"

namespace shard8::testing {
namespace {

// The masters, and the bytes that a pass then sees. Nothing waits for the GPU between the
// optimizer and the next step's passes, or between a write and the optimizer, which changes
// streams.
std::vector<Floats> TrainOffloaded(fsdp::Options options, int ranks) {
  std::vector<fsdp::UnitSpec> units = Stack(2, 2500);
  units[1].params.push_back(
      {"matrix", {48, 32}, DType::kE4M3, true, 1, 1, fsdp::Normal(0, "matrix", 1)});
  std::vector<Floats> outcome;
  OnRanks(ranks, [&](Rank& rank) {
    const Bench other(rank.device());
    const View seen = rank.New(DType::kF32, 3 * 2500);
    const Toy toy(rank, units, options);
    const auto optimizer = Must(fsdp::Muon::Create(toy.shards(), {{1}, {.groups = {{}, {}}}}));
    for (int index = 0; index < 3; ++index) {
      fsdp::Step step = toy.Begin();
      toy.RunRound(step, 0, static_cast<float>(1 - 3 * index));
      toy.Finish(step);
      if (index == 2) {
        Must(Must(toy.shards().Write(rank.stream())).Scatter({}, seen.First(2500)));
      }
      Must(optimizer->Step(index == 1 ? other.stream() : rank.stream(), 0.5));
      const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
      Must(rank.stream().Copy(pass.param(0), seen.Slice(index * 2500, 2500)));
    }
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(1), rank.stream()));
    const std::vector<Floats> own = {rank.Get(seen), rank.Get(pass.param(1)), toy.Weights(1),
                                     toy.Weights(2)};
    if (rank.index() == 0) outcome = own;
  });
  return outcome;
}

TEST_CASE("Offload changes no bit, in whatever order the streams run") {
  const int seed = GENERATE(range(0, Trials(40)));
  fsdp::Options options = {.master_dtype = seed % 4 < 2 ? DType::kF32 : DType::kBF16,
                           .optimizer_state = static_cast<fsdp::OptimizerState>(seed % 3)};
  const std::vector<Floats> on_device = TrainOffloaded(options, 1 + seed % 2);
  options.offload = fsdp::Offload::kOptimizer;
  CHECK((TrainOffloaded(options, 1 + seed % 2) == on_device));
}

// While the first piece's update is stuck, the next two pieces arrive.
TEST_CASE("Uploads run ahead of the update, and downloads wait for it") {
  constexpr int64_t kPiece = fsdp::kMomentBlock;
  Bench bench;
  const Bench other(bench.device());
  BufferArena arena(&bench.device());
  fsdp::Streamer streamer({DType::kF32}, 4 * kPiece, arena);
  const View host = arena.NewOnHost(DType::kF32, 3 * kPiece, Purpose::kMasterWeights);
  const View last = arena.NewOnHost(DType::kF32, 1, Purpose::kWorkspace);
  std::ranges::copy(Counting(host.count), host.as<float>());
  Must(streamer.Start(bench.device()));
  Must(streamer.Begin(other.stream()));
  sim::SetPaused(cuda::NativeStream(bench.stream()), true);
  std::vector<View> pieces;
  Must(
      streamer.Pass(bench.stream(), {{host}}, [&](int64_t, absl::Span<const fsdp::Stored> tensors) {
        pieces.push_back(tensors[0].values);
        return bench.stream().Zero(pieces.back());
      }));
  // The other streams run while the host waits for this one.
  for (int i = 0; i < 2000; ++i) Must(other.stream().Copy(pieces.at(2).First(1), last));
  Must(other.stream().Synchronize());
  sim::SetPaused(cuda::NativeStream(bench.stream()), false);
  CHECK(*last.as<float>() == 2 * kPiece + 1);
  CHECK(*host.as<float>() == 1);
  Must(streamer.End(bench.stream()));
  ExpectEqual(bench.Get(host), Floats(host.count, 0));
}

TEST_CASE("A job whose offloaded state is more than the host has is refused with its figures") {
  train::Options options = FixtureOptions("even");
  options.offload = "optimizer";
  const int64_t bytes = Must(train::PlanRun(options)).host_memory_bytes();
  const train::Job job = Must(train::Job::Load(options));
  Must(train::CheckHostMemory(job, bytes));
  ExpectError(train::CheckHostMemory(job, bytes - 1), {"out of host memory", "optimizer state"});
}

}  // namespace
}  // namespace shard8::testing
