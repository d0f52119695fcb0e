#include <memory>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/libtorch/fp8_linear.h"
#include "tests/fsdp/libtorch/harness.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

// Goes on from the folder's checkpoint, if it has one, and saves at the end.
void TrainTo(const RankRun& run, const TempFolder& folder, int steps) {
  const auto checkpoints = Must(fsdp::Checkpointer::Create(run.ranks, {.folder = folder.path()}));
  Stream& stream = run.model.stream();
  const fsdp::LoadResult loaded =
      Must(checkpoints->Load(stream, {run.model.CheckpointPart({&run.optimizer})}));
  for (int64_t step = loaded.progress.value_or(fsdp::Progress()).step; step < steps; ++step) {
    run.Train(static_cast<int>(step));
  }
  Must(checkpoints->Save(stream, {run.model.CheckpointPart({&run.optimizer})}, {steps}));
}

TEST_CASE("Every optimizer resumes at another rank count") {
  // Unit b has no optimizer state when the checkpoint is saved.
  const auto wiring = [](Chain& net, const Tensor& x, Sample sample) {
    return net.c(sample.step > 5 ? net.b(net.a(x)) : net.a(x).tanh());
  };
  const int ranks = GENERATE(2, 3);
  for (const NamedOptimizer& optimizer : EveryOptimizer()) {
    INFO(optimizer.name);
    const TempFolder folder;
    Scenario scenario = {.net = Maker<Chain>(wiring),
                         .ranks = ranks,
                         .microbatches = 6,
                         .optimizer = optimizer.make};
    const Unsharded expected(scenario);
    RunSharded(scenario, [&](const RankRun& run) { TrainTo(run, folder, 4); });
    scenario.ranks = 5 - ranks;
    scenario.adjust_unit = [](fsdp::UnitSpec& unit) {
      for (fsdp::ParamSpec& param : unit.params) param.init = fsdp::Constant(NAN);
    };
    RunSharded(scenario, [&](const RankRun& run) {
      TrainTo(run, folder, scenario.steps);
      ExpectWithinTolerance(GapOfWeights(run.model, *expected.net), "the weights");
    });
  }
}

TEST_CASE("An optimizer may gather a whole parameter during its step") {
  struct Peeking : torch::optim::SGD {
    Peeking(ShardedModel& model, std::string name)
        : SGD(model.parameters(), 0.1), model(model), name(std::move(name)) {}
    Tensor step(LossClosure /*closure*/) override { return seen = model.GatherParameter(name); }

    ShardedModel& model;
    std::string name;
    Tensor seen;
  };
  const auto wiring = [](Chain& net, const Tensor& x, Sample /*sample*/) {
    return net.c(net.b(net.a(x)));
  };
  RunSharded({.net = Maker<Chain>(wiring), .ranks = 2}, [](const RankRun& run) {
    run.Train(0);
    Peeking optimizer(run.model, run.model.named_parameters().keys().front());
    run.model.StepOptimizer(optimizer);
    Expect(optimizer.seen.equal(run.model.GatherParameter(optimizer.name)));
  });
}

TEST_CASE("A checkpoint gives every rank the buffers of rank 0") {
  struct Normed : Net {
    Tensor Loss(Sample sample) override { return sample.LossOf(norm(sample.Normal({5, 6}) + 3)); }

    Unit<nn::BatchNorm1d> norm = register_module("norm", Unit<nn::BatchNorm1d>(6));
  };
  // The statistics depend on the data alone, and rank 0 sees microbatch 0.
  const Unsharded expected({.net = Maker<Normed>(), .microbatches = 1, .steps = 6});
  const TempFolder folder;
  RunSharded({.net = Maker<Normed>()}, [&](const RankRun& run) { TrainTo(run, folder, 4); });
  RunSharded({.net = Maker<Normed>(), .ranks = 3}, [&](const RankRun& run) {
    TrainTo(run, folder, 6);
    for (const auto& buffer : expected.net->named_buffers()) {
      Expect(Gap(run.net.named_buffers()[buffer.key()], *buffer) == 0);
    }
  });
}

TEST_CASE("A reproducible FP8 run resumes at another rank count with the same bits") {
  struct Scaled : Net {
    Tensor Loss(Sample sample) override {
      return sample.LossOf(layer(sample.Normal({8, 16}) / (1 + sample.step)));
    }

    Unit<fsdp::libtorch::Fp8Linear> layer =
        register_module("layer", Unit<fsdp::libtorch::Fp8Linear>(16, 32));
  };
  const auto weights_after = [](int ranks, const TempFolder& folder, int steps) {
    const auto plain_sgd = [](const NamedTensors& params) {
      // With a power of two, and no decay, vector and scalar code round alike.
      return std::make_unique<torch::optim::SGD>(params.values(), 0.125);
    };
    Tensor weights;
    RunSharded({.net = Maker<Scaled>(),
                .ranks = ranks,
                .microbatches = 6,
                .options = {.reproducible = true},
                .optimizer = plain_sgd},
               [&](const RankRun& run) {
                 TrainTo(run, folder, steps);
                 const Tensor whole = run.model.GatherParameter("layer.weight");
                 if (run.rank == 0) weights = whole;
               });
    return weights;
  };
  const TempFolder straight, resumed;
  const Tensor halfway = weights_after(2, resumed, 4);
  const Tensor expected = weights_after(2, straight, 8);
  CHECK(Gap(halfway, expected) > 0);
  CHECK(Gap(weights_after(3, resumed, 8), expected) == 0);
}

TEST_CASE("An optimizer whose state a checkpoint would change or lose is refused") {
  RunSharded({.net = Maker<Chain>(), .ranks = 1}, [](const RankRun& run) {
    torch::optim::SGD dampened(run.model.parameters(),
                               torch::optim::SGDOptions(1).momentum(0.9).dampening(0.1));
    ExpectError(Thrown([&] { run.model.CheckpointPart({&dampened}); }), {"dampening"});
    torch::optim::LBFGS unknown(run.model.parameters());
    ExpectError(Thrown([&] { run.model.CheckpointPart({&unknown}); }), {"ModelPart::state"});
  });
}

}  // namespace
}  // namespace shard8::testing
