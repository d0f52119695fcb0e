// What a training step asks of the GPU, as the simulator counts it.

#include <cstdint>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "device/cuda/cuda_device.h"
#include "fsdp/adamw.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fsdp/toy.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

// Of the second step on one rank, by when delayed scaling knows its scales.
sim::Counts CountStep(train::Options options, int layers, int microbatches) {
  const TempFolder folder;
  options.model = folder.Write("config.json", nlohmann::json({{"vocab_size", 128},
                                                              {"hidden_size", 32},
                                                              {"intermediate_size", 48},
                                                              {"num_hidden_layers", layers},
                                                              {"num_attention_heads", 2},
                                                              {"num_key_value_heads", 1}})
                                                  .dump());
  options.ranks = options.microbatch_size = 1;
  options.global_batch = microbatches;
  const train::Job job = Must(train::Job::Load(options));
  sim::Counts counts;
  OnRanks(1, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    const sim::Counts before = sim::ThreadCounts();
    Must(trainer->Step(1));
    counts = {.launches = sim::ThreadCounts().launches - before.launches,
              .atomic_sums = sim::ThreadCounts().atomic_sums - before.atomic_sums};
  });
  return counts;
}

TEST_CASE("A block's forward and backward take at most 30 launches in BF16, and 36 in FP8") {
  train::Options options = FixtureOptions("even");
  options.precision = GENERATE("bf16", "fp8");
  options.seq_len = GENERATE(5, 272);  // The tiles would cut the second into two.
  // The differences leave out the embedding, the head, and all that happens once in a step. Four
  // blocks are more than the runtime keeps gathered.
  const auto per_microbatch = [&](int layers) {
    return CountStep(options, layers, 2).launches - CountStep(options, layers, 1).launches;
  };
  const int64_t launches = per_microbatch(5) - per_microbatch(4);
  CAPTURE(options.precision, options.seq_len);
  CHECK(launches == (options.precision == "bf16" ? 24 : 36));
}

TEST_CASE("Reproducible mode takes cuDNN's backward without atomic sums") {
  train::Options options = FixtureOptions("even");
  options.precision = "bf16";
  options.seq_len = 5;
  CHECK(CountStep(options, 1, 1).atomic_sums == 1);
  options.reproducible = true;
  CHECK(CountStep(options, 1, 1).atomic_sums == 0);
}

TEST_CASE("A step with tensor and expert groups waits once, and allocates nothing") {
  fsdp::ParamSpec weight = RandomMatrix("weight", 32, 32, /*tensor_dim=*/1);
  weight.dtype = DType::kE4M3;
  weight.recipe.scaling = fp8::Scaling::kCurrent;
  std::vector<fsdp::UnitSpec> units = Stack(3, 200);
  units[0].params[0].partial_gradient = true;
  units[0].params.push_back(weight);
  units[1].expert_rank = 0;
  units[2].expert_rank = 1;
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, units, {}, comm::MeshShape{.tensor_ranks = 2, .expert_ranks = 2});
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    const View ones = rank.Put(Floats(512, 1)), norms = rank.New(DType::kF32, 4);
    sim::Counts before;
    for (int index = 0; index < 2; ++index) {
      before = sim::ThreadCounts();
      fsdp::Step step = toy.Begin();
      for (const int unit : {1 + toy.mesh().expert_rank(), 0}) {
        fsdp::Pass pass = toy.Backward(step, unit, 0, {.inputs = 0});
        for (int i = 0; i < std::ssize(units[unit].params); ++i) {
          Must(rank.stream().Copy(ones.First(pass.grad(i).view.count), pass.grad(i).view));
          Must(pass.GradReady(i));
        }
      }
      Must(step.AddToDivisor(rank.stream(), ones.First(1)));
      Must(step.AddToDivisor(2));
      Expect(toy.Finish(step).divisor == 6);
      Must(Must(toy.shards().Read(rank.stream())).GradientNorms(norms));
      Must(optimizer->Step(rank.stream(), 0.1));
    }
    Expect(sim::ThreadCounts().host_waits == before.host_waits + 1);
    Expect(sim::ThreadCounts().allocations == before.allocations);
    Must(rank.ranks().Await(rank.stream()));
  });
}

TEST_CASE("A rank that is alone in its shard group launches nothing for a microbatch") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(3, 64), {.accumulate_in_place = true});
    const auto launches = [&](int microbatches) {
      const int64_t before = sim::ThreadCounts().launches;
      fsdp::Step step = toy.Begin(microbatches);
      for (int i = 0; i < 3 * microbatches; ++i) {
        Must(toy.Forward(step, i % 3, i / 3).Close());
        fsdp::Pass pass = toy.Backward(step, i % 3, i / 3);
        Must(pass.GradReady(0));
        Must(pass.InputGradReady(0));
        Must(pass.Close());
      }
      toy.Finish(step);
      return sim::ThreadCounts().launches - before;
    };
    launches(1);
    Expect(launches(3) == launches(2));
  });
}

TEST_CASE("No launch only divides FP32 gradients") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(3, 128));
    const auto launches = [&](float divisor) {
      const int64_t before = sim::ThreadCounts().launches;
      fsdp::Step step = toy.Begin(4, divisor);
      for (const int round : {0, 1}) toy.RunRound(step, round, 3);
      toy.Finish(step);
      return sim::ThreadCounts().launches - before;
    };
    launches(1);
    Expect(launches(1) == launches(6));
    ExpectEqual(toy.Gradient(0), Floats(128, 2));
  });
}

// The simulator offers three kernels, and the second refuses to run.
TEST_CASE("Tuning times a shape's kernels once, and never repeats a sum into its own result") {
  const auto device = Must(cuda::CreateDevice({.tune_products = true}));
  Bench bench(*device);
  const View a = bench.Put({1, 2}), b = bench.Put({3, 4}), out = bench.Put({100});
  const auto launches = [&](View addend) {
    const int64_t before = sim::ThreadCounts().launches;
    Must(bench.stream().Matmul({.a = {a, 1, 2}, .b = {b, 2, 1}, .out = out, .addend = addend}));
    return sim::ThreadCounts().launches - before;
  };
  CHECK(launches(out) == 1);
  ExpectEqual(bench.Get(out), {111});
  CHECK(launches({}) > 2 * 2);
  CHECK(launches({}) == 1);
  ExpectEqual(bench.Get(out), {11});
}

TEST_CASE("A run with tuned products gives the results of one without") {
  train::Options options = FixtureOptions("tied");
  options.precision = "fp8";
  options.steps = 2;
  options.global_batch = 2 * options.microbatch_size;
  const std::vector<nlohmann::json> untuned = Run(options).Lines();
  options.tune_products = true;
  ExpectSameCurve(Run(options).Lines(), untuned, 0, 0);
}

TEST_CASE("The streams of gathers, reductions and a pipeline's transfers have high priority") {
  train::Options options = FixtureOptions("even");
  options.pipeline_ranks = GENERATE(1, 2);
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Expect(sim::ThreadCounts().high_priority_streams == 1 + options.pipeline_ranks);
  });
}

}  // namespace
}  // namespace shard8::testing
