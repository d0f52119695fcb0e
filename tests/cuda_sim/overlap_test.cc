// What only the simulator can observe about the CUDA back end.

#include <algorithm>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "device/cuda/cuda_device.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fsdp/toy.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

TEST_CASE("A steady step creates no memory, stream or event, and waits for the GPU once") {
  train::Options options = FixtureOptions("even");
  options.precision = "fp8";
  options.fp8_stats = true;
  options.global_batch = 3;
  options.offload = GENERATE("none", "optimizer");
  if (GENERATE(false, true)) {
    options.optimizer = "muon";
    options.optimizer_state = "8bit";
  }
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    // Muon's transfers follow a step's end, so the second step is the first to need all events.
    const int steady = options.optimizer == "muon" ? 2 : 1;
    for (int step = 1; step < 4; ++step) {
      const sim::Counts before = sim::ThreadCounts();
      Must(trainer->Step(step));
      Expect(sim::ThreadCounts().allocations == before.allocations);
      Expect(step < steady || sim::ThreadCounts().streams_and_events == before.streams_and_events);
      Expect(sim::ThreadCounts().host_waits == before.host_waits + 1);
    }
  });
}

TEST_CASE("Collectives reuse their events even if the communicator is never awaited") {
  OnRanks(1, [](Rank& rank) {
    const View value = rank.Put({1});
    for (int round = 0; round < 8; ++round) {
      for (int i = 0; i < 1000; ++i) {
        Must(Must(rank.ranks().AllReduceInPlace(rank.stream(), value, comm::ReduceOp::kSum))
                 .Wait(rank.stream()));
      }
      Must(rank.stream().Synchronize());
      Await([&] { return rank.ranks().RecentOperations().back().complete; });
    }
    Expect(sim::ThreadCounts().streams_and_events < 6000);
  });
}

// While a unit's compute is stuck, the next unit's gather and the last one's reduction complete. If
// either waited for that compute, this would end at the deadline.
TEST_CASE("Gathers and reductions do not wait for the current unit's compute") {
  OnRanks(2, [](Rank& rank) {
    const Bench gathers(rank.device());
    const Bench reductions(rank.device());
    const Toy toy(rank, Stack(4),
                  {.allow_unused = true,
                   .gather_stream = &gathers.stream(),
                   .reduce_stream = &reductions.stream()});
    fsdp::Step step = toy.Begin();
    for (const bool forward : {true, false}) {
      for (int turn = 0; turn < 4; ++turn) {
        const int unit = forward ? turn : 3 - turn;
        Must(rank.ranks().Await(rank.stream()));
        sim::SetPaused(cuda::NativeStream(rank.stream()), true);
        fsdp::Pass pass = forward ? toy.Forward(step, unit) : toy.Backward(step, unit);
        Expect(toy.shards().IsUnsharded(UnitId(std::clamp(unit + (forward ? 1 : -1), 0, 3))));
        absl::Status status = rank.ranks().Await(gathers.stream());
        status.Update(rank.ranks().Await(reductions.stream()));
        sim::SetPaused(cuda::NativeStream(rank.stream()), false);
        Must(status);
        Must(pass.Close());
      }
    }
    toy.Finish(step);
  });
}

TEST_CASE("The trainer says where its ranks run, and never falls back to the CPU") {
  train::Options options = FixtureOptions("even");
  options.steps = 1;
  options.global_batch = 2;
  options.seq_len = 1;
  CHECK(absl::StrContains(Run(options).console(), "2, each on its own Simulated GPU"));
  options.ranks = 5;
  ExpectError(Run(options).status(), {"5 ranks need a GPU each, but there are 4"});
  options.ranks = 2;
  sim::Reset(0, 1);
  CHECK(absl::StrContains(Run(options).console(), "2, on one Simulated GPU"));
  sim::Reset(0, 0);
  ExpectError(Run(options).status(), {"no GPU was found: there is no NVIDIA driver"});
}

}  // namespace
}  // namespace shard8::testing
