// Mistakes end in exceptions that name them, on every rank.

#include <functional>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "catch2/catch_test_macros.hpp"
#include "tests/fsdp/libtorch/harness.h"
#include "tests/support/expect.h"

namespace shard8::testing {
namespace {

using Parts = std::initializer_list<std::string_view>;

// Only rank 1 takes `wiring`, and all three get its error.
void ExpectAllRanksFail(const Chain::Wiring& wiring, Parts parts, const fsdp::Options& options = {},
                        Where where = Where::current()) {
  const auto mixed = [&](Chain& net, const Tensor& x, Sample sample) {
    return sample.microbatch == 1 ? wiring(net, x, sample) : net.c(net.b(net.a(x)));
  };
  const Scenario scenario = {.net = Maker<Chain>(mixed), .ranks = 3, .options = options};
  for (const absl::Status& end : TrySharded(scenario, [](const RankRun& run) { run.Train(0); })) {
    ExpectError(end, parts, where);
  }
}

void ExpectMisuse(const std::function<void(const RankRun&, Chain&)>& misuse, Parts parts,
                  Where where = Where::current()) {
  const auto body = [&](const RankRun& run) { misuse(run, dynamic_cast<Chain&>(run.net)); };
  ExpectError(TrySharded({.net = Maker<Chain>(), .ranks = 1}, body)[0], parts, where);
}

void ExpectRefused(const std::function<void(Chain&)>& spoil, Parts parts,
                   Where where = Where::current()) {
  const auto body = [&](comm::Communicator& ranks) {
    Chain net;
    if (ranks.rank().value() == 1) spoil(net);
    const ShardedModel model({.shard = &ranks}, net);
  };
  for (const absl::Status& end : TryRanks(2, body)) ExpectError(end, parts, where);
}

TEST_CASE("The options of shard8's own optimizers are refused") {
  const auto body = [](comm::Communicator& ranks) {
    Chain net;
    const ShardedModel model({.shard = &ranks}, net, {.master_dtype = DType::kBF16});
  };
  ExpectError(TryRanks(1, body)[0], {"master_dtype", "shard8's own optimizers"});
}

TEST_CASE("A backward pass with gradients missing lists them") {
  ExpectAllRanksFail(
      [](Chain& net, const Tensor& x, Sample) {
        const Tensor hidden = net.a(x);
        net.b(hidden);
        return net.c(hidden);
      },
      {"unit \"b\", microbatch 1", "(b.weight, b.bias, input 0)", "allow_unused"});
}

TEST_CASE("An exception inside one rank's pass reaches all ranks") {
  ExpectAllRanksFail(
      [](Chain& net, const Tensor& x, Sample) {
        const Tensor hidden = net.a(x);
        hidden.register_hook([](const Tensor&) { throw std::runtime_error("a broken hook"); });
        return net.c(net.b(hidden));
      },
      {"a broken hook"});
  ExpectAllRanksFail([](Chain& net, const Tensor& x, Sample) { return net.b(net.a(x).t()); },
                     {"shapes cannot be multiplied"});
}

TEST_CASE("A unit that is called out of order is named") {
  ExpectAllRanksFail([](Chain& net, const Tensor& x, Sample) { return net.a(net.b(x)); },
                     {"unit \"a\" was called after a later one", "UnitSpec::tied"});
}

TEST_CASE("A gradient that comes after its unit was reduced is an error, not another collective") {
  ExpectAllRanksFail(
      [](Chain& net, const Tensor& x, Sample) {
        const Tensor early = net.a(x);
        const Tensor late = net.b(x) * 2;
        late.grad_fn()->set_sequence_nr(0);  // As if another thread had made it.
        return early + late;
      },
      {"unit \"b\", microbatch 1: a gradient arrived after"}, {.allow_unused = true});
}

TEST_CASE("Reading a resharded parameter throws, through a view too") {
  ExpectAllRanksFail(
      [](Chain& net, const Tensor& x, Sample) { return net.a(x).mm(net.a->weight.t()); },
      {"parameter \"a.weight\" is sharded", "while unit \"a\" is called"});
  ExpectMisuse([](const RankRun&, Chain& net) { net.b->bias.data_ptr<float>(); },
               {"\"b.bias\" is sharded"});
  ExpectMisuse([](const RankRun&, Chain& net) { net.to(torch::kDouble); }, {"is sharded"});
}

TEST_CASE("Tensors that outlive their model throw") {
  Chain net;
  Tensor shard, gradient;
  Must(TryRanks(1, [&](comm::Communicator& ranks) {
    ShardedModel model({.shard = &ranks}, net);
    model.Backward(model.Forward(model.BeginStep({})[0], [&] { return net.Loss({}); }));
    model.FinishStep();
    shard = model.parameters()[0];
    gradient = shard.grad();
  })[0]);
  ExpectError(Thrown([&] { net.Loss({}); }), {"is sharded"});
  ExpectError(Thrown([&] { shard.sum(); }), {"is gone"});
  ExpectError(Thrown([&] { gradient.sum(); }), {"is gone"});
}

TEST_CASE("Changes in place that sharding would lose are refused") {
  struct Changing : Net {
    explicit Changing(bool input) : changes_input(input) {}
    Tensor Loss(Sample sample) override {
      const Tensor x = sample.Normal({5, 6}).requires_grad_() * 2;
      return (changes_input ? relu(x) : renormed(sample.Tokens({5}, 4))).sum();
    }

    bool changes_input;
    Unit<nn::Sequential> relu = register_module(
        "relu", Unit<nn::Sequential>(nn::ReLU(nn::ReLUOptions().inplace(true)), nn::Linear(6, 6)));
    Unit<nn::Embedding> renormed =
        register_module("renormed", Unit<nn::Embedding>(nn::EmbeddingOptions(4, 6).max_norm(0.1)));
  };
  const auto train = [](const RankRun& run) { run.Train(0); };
  ExpectError(TrySharded({.net = Maker<Changing>(true)}, train)[0],
              {"unit \"relu\" changed an input"});
  ExpectError(TrySharded({.net = Maker<Changing>(false)}, train)[0],
              {"\"renormed.weight\" was changed"});
  ExpectMisuse(
      [](const RankRun& run, Chain& net) {
        net.b->bias.requires_grad_(false);
        run.Train(0);
      },
      {"\"b.bias\" was frozen"});
}

TEST_CASE("Habits from unsharded training say what to call instead") {
  ExpectMisuse([](const RankRun&, Chain& net) { net.Loss({}); }, {"ShardedModel::Forward"});
  ExpectMisuse(
      [](const RankRun& run, Chain&) { run.Forward(0, run.model.BeginStep({})[0]).backward(); },
      {"ShardedModel::Backward"});
  ExpectMisuse(
      [](const RankRun& run, Chain&) {
        run.Train(0);
        run.optimizer.step();
      },
      {"ShardedModel::StepOptimizer"});
  ExpectMisuse([](const RankRun& run,
                  Chain& net) { run.model.StepOptimizer(*MakeSgd(net.named_parameters())); },
               {"ShardedModel::parameters()"});
}

TEST_CASE("A loss belongs to one forward pass that still waits for it") {
  ExpectMisuse(
      [](const RankRun& run, Chain&) {
        const auto own = run.model.BeginStep({.global_microbatches = 2});
        run.model.Backward(run.Forward(0, own[0]) + run.Forward(0, own[1]));
      },
      {"the loss depends on microbatches"});
  ExpectMisuse(
      [](const RankRun& run, Chain&) {
        const Tensor loss = run.Forward(0, run.model.BeginStep({})[0]);
        run.model.Backward(loss, /*retain_graph=*/true);
        run.model.Backward(loss);
      },
      {"a forward pass that is over"});
  ExpectMisuse(
      [](const RankRun& run, Chain&) {
        run.model.Backward(run.Forward(0, run.model.BeginStep({})[0]).detach());
      },
      {"does not come from"});
}

TEST_CASE("A gradient that no call of a unit accounts for is not lost in silence") {
  struct Caching : Net {
    Tensor Loss(Sample sample) override { return (view * sample.Normal({3})).sum(); }

    Tensor weight = register_parameter("weight", torch::ones({6}));
    Tensor view = weight.slice(0, 0, 3);
  };
  const auto train = [](const RankRun& run) { run.Train(0); };
  ExpectError(TrySharded({.net = Maker<Caching>(), .options = {.allow_unused = true}}, train)[0],
              {"\"weight\" got a gradient from outside"});
}

TEST_CASE("A call at the wrong time is refused, and a failed model refuses all") {
  RunSharded({.net = Maker<Chain>()}, [](const RankRun& run) {
    ExpectError(Thrown([&] { run.model.FinishStep(); }), {"between BeginStep and FinishStep"});
    ExpectError(Thrown([&] { run.model.GatherParameter("d"); }), {"no parameter \"d\""});
    const fsdp::MicrobatchId own = run.model.BeginStep({.global_microbatches = 2})[0];
    ExpectError(Thrown([&] { run.model.StepOptimizer(run.optimizer); }), {"outside a step"});
    ExpectError(Thrown([&] { run.Forward(0, fsdp::MicrobatchId(2)); }), {"microbatch 2 is not"});
    run.model.Backward(run.Forward(0, own));
    Expect(run.model.FinishStep().contributions == 2);
  });
  ExpectMisuse(
      [](const RankRun& run, Chain&) {
        Expect(!Thrown([&] { run.model.Evaluate([&] { return run.Forward(0, {}); }); }).ok());
        run.model.BeginStep({});
      },
      {"after an earlier error", "inside a forward or backward pass"});
}

TEST_CASE("A module that cannot be sharded is refused on all ranks") {
  ExpectRefused([](Chain& net) { net.register_parameter("p", torch::ones({2}, torch::kMeta)); },
                {"\"p\" is on meta", "only CPU tensors"});
  ExpectRefused([](Chain& net) { net.b->to(torch::kDouble); }, {"\"b.weight\"", "Float, BFloat16"});
  ExpectRefused([](Chain& net) { net.a->register_module("inner", Unit<nn::Linear>(2, 2)); },
                {"\"a.inner\" is inside unit \"a\""});
  ExpectRefused([](Chain& net) { net.c->weight.set_data(net.a->weight); },
                {"\"a.weight\" and \"c.weight\"", "register one tensor twice"});
  ExpectRefused([](Chain& net) { net.c->bias.set_data(torch::zeros({7})); }, {"c.bias"});
  const auto reshape = [](fsdp::UnitSpec& unit) { unit.params[0].shape = {36}; };
  ExpectError(TrySharded({.net = Maker<Chain>(), .adjust_unit = reshape}, {})[0], {"adjust_unit"});
}

TEST_CASE("Ranks that are given one module object are told to build their own") {
  Chain net;
  const auto body = [&](comm::Communicator& ranks) {
    const ShardedModel model({.shard = &ranks}, net);
  };
  for (const absl::Status& end : TryRanks(2, body)) ExpectError(end, {"module of its own"});
}

}  // namespace
}  // namespace shard8::testing
