#include <algorithm>
#include <cmath>
#include <cstdint>
#include <latch>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

int CountUnsharded(const Toy& toy, int units) {
  int count = 0;
  for (int unit = 0; unit < units; ++unit) count += toy.shards().IsUnsharded(UnitId(unit)) ? 1 : 0;
  return count;
}

void FillWeights(Rank& rank, const Toy& toy, float value) {
  const fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
  for (const fsdp::ParamShard& param : toy.shards().params()) {
    rank.Set(param.weights, Floats(param.weights.count, value));
  }
}

TEST_CASE("A gather gives whole, aligned parameters in their types, at any rank count") {
  OnRanks(GENERATE(1, 2, 3, 7), [](Rank& rank) {
    fsdp::UnitSpec unit = {"unit",
                           {Vector("a", 1), Vector("b", 700), Vector("c", 65, false),
                            Vector("d", 300), Vector("e", 3), Vector("f", 3000)}};
    unit.params[3].dtype = unit.params[4].dtype = DType::kBF16;
    unit.params[5].dtype = DType::kF16;
    const Toy toy(rank, {unit});
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    for (int i = 0; i < std::ssize(unit.params); ++i) {
      Expect(reinterpret_cast<uintptr_t>(pass.param(i).data) % kAlignment == 0);
      ExpectEqual(rank.Get(pass.param(i)),
                  Round(unit.params[i].dtype, Counting(unit.params[i].shape[0])));
    }
    Expect(pass.param(6).empty() && pass.grad(0).view.empty());
  });
}

TEST_CASE("Random initial values do not depend on the rank count, and are normal") {
  Floats whole(20'000);
  Must(fsdp::Normal(1, "w", 2)(0, absl::MakeSpan(whole)));
  OnRanks(3, [&](Rank& rank) {
    const Toy toy(
        rank, {{"unit", {{.name = "w", .shape = {100, 200}, .init = fsdp::Normal(1, "w", 2)}}}});
    ExpectEqual(toy.Weights(0), whole);
  });
  const auto beyond = [&](float limit) {
    return static_cast<double>(std::ranges::count_if(whole, [&](float x) { return x > limit; })) /
           20'000;
  };
  CHECK(std::abs(beyond(0) - 0.5) < 0.015);
  CHECK(std::abs(beyond(2) - 0.1587) < 0.01);
  CHECK(std::abs(beyond(-4) - 0.9772) < 0.005);
  for (const auto& other : {fsdp::Normal(2, "w", 2), fsdp::Normal(1, "v", 2)}) {
    Floats first(1);
    Must(other(0, absl::MakeSpan(first)));
    CHECK(first[0] != whole[0]);
  }
}

TEST_CASE("Frozen units reshard during backward, within the prefetch depth, and reduce nothing") {
  const int depth = GENERATE(0, 1, 2);
  OnRanks(2, [&](Rank& rank) {
    std::vector<fsdp::UnitSpec> units = Stack(9);
    for (int unit = 1; unit < 9; ++unit) units[unit].params[0].trainable = false;
    std::vector<std::string> reduced;
    const Toy toy(rank, units,
                  {.prefetch_depth = depth, .reduce_hook = [&](const fsdp::Reduction& r) {
                     reduced.emplace_back(r.label.text);
                     return fsdp::DivideAndSum(r);
                   }});
    fsdp::Step step = toy.Begin();
    for (int unit = 8; unit >= 0; --unit) {
      fsdp::Pass pass = toy.Backward(step, unit);
      Expect(CountUnsharded(toy, 9) == 1 + std::min(depth, unit));
      if (unit == 0) toy.Produce(pass, 0, 1);
      Must(pass.InputGradReady(0));
      Expect(!toy.shards().IsUnsharded(UnitId(unit)));
      Must(pass.Close());
    }
    toy.Finish(step);
    Expect(reduced == std::vector<std::string>{"u0"});
    Expect(toy.shards().params()[1].gradients.empty());
  });
}

TEST_CASE("Dropped forwards leave nothing behind") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(3));
    fsdp::Step step = toy.Begin();
    for (int i = 0; i < 4 * 3; ++i) Must(toy.Forward(step, i % 3).Close());
    toy.RunRound(step, 0, 6);
    Expect(toy.Finish(step).contributions == 2);
    Expect(CountUnsharded(toy, 3) == 0);
    ExpectEqual(toy.Gradient(1), {6, 6, 6});
  });
}

TEST_CASE("A prefetched, kept or unsharded unit never shows stale weights") {
  OnRanks(2, [](Rank& rank) {
    std::vector<fsdp::UnitSpec> units = Stack(4);
    units[1].params[0].dtype = DType::kBF16;
    units[2].reshard_after_forward = false;
    const Toy toy(rank, units, {.max_open_passes = 2});
    Must(toy.shards().Evaluate(UnitId(2), rank.stream()).status());
    Must(toy.shards().Unshard(UnitId(3)));
    Must(toy.shards().Evaluate(UnitId(0), rank.stream()).status());
    Expect(CountUnsharded(toy, 4) == 3);
    FillWeights(rank, toy, 9);
    fsdp::Step step = toy.Begin();
    for (const int unit : {3, 2, 1}) {
      ExpectEqual(rank.Get(toy.Forward(step, unit).param(0)), {9, 9, 9});
    }
    toy.Finish(step);
  });
}

TEST_CASE("Going past the pool is an error that names the holders") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(4));
    fsdp::Step step = toy.Begin();
    fsdp::Pass open = toy.Forward(step, 0);
    ExpectError(toy.shards().Evaluate(UnitId(2), rank.stream()).status(),
                {"beside unit \"u0\", microbatch", "max_open_passes"});
    Must(toy.shards().Unshard(UnitId(2)));
    ExpectError(toy.shards().Unshard(UnitId(3)), {"\"u3\"", "held by \"u0\", \"u2\""});
    Must(open.Close());
    Must(toy.shards().Unshard(UnitId(3)));
    toy.Finish(step);
  });
}

TEST_CASE("Calls out of turn are errors") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1));
    Stream& stream = rank.stream();
    {
      const fsdp::ShardWriter writer = Must(toy.shards().Write(stream));
      ExpectError(toy.shards().BeginStep({}).status(), {"ShardWriter is open"});
    }
    ExpectError(toy.shards().BeginStep({.global_microbatches = 0}).status(),
                {"global_microbatches"});
    ExpectError(toy.shards().BeginStep({.divisor = 0}).status(), {"divisor"});
    fsdp::Step step = toy.Begin();
    const MicrobatchId own(rank.index());
    ExpectError(toy.shards().BeginStep({}).status(), {"already running"});
    ExpectError(toy.shards().Write(stream).status(), {"during a step"});
    ExpectError(step.Forward(UnitId(1), own, stream).status(), {"no unit 1"});
    ExpectError(step.Forward(UnitId(0), MicrobatchId(1 - rank.index()), stream).status(),
                {"not one of rank"});
    ExpectError(toy.Forward(step, 0).GradReady(0), {"forward pass"});
    toy.RunRound(step, 0, 1);
    ExpectError(step.Backward(UnitId(0), own, stream).status(), {"already run"});
    toy.Finish(step);
    ExpectError(step.Idle(stream), {"already finished"});
  });
}

TEST_CASE("A bad model is refused by name") {
  OnRanks(1, [](Rank& rank) {
    const auto refused = [&](auto change, std::string_view reason) {
      std::vector<fsdp::UnitSpec> units = Stack(2);
      change(units[1].params[0]);
      ExpectError(fsdp::ShardManager::Create({&rank.ranks()}, units).status(), {reason});
    };
    refused([](auto& param) { param.name = "w0"; }, "name of its own, but got \"w0\"");
    refused([](auto& param) { param.shape = {4, 0}; }, "\"w1\" [4, 0]");
    refused([](auto& param) { param.shape = {1 << 30, 1 << 30, 1 << 30}; }, "more than 2^44");
    refused([](auto& param) { param.dtype = DType::kE4M3; }, "multiples of 16");
    refused([](auto& param) { param.init = nullptr; }, "no initialiser");
    refused(
        [](auto& param) { param.init = [](auto, auto) { return absl::DataLossError("torn"); }; },
        "cannot initialise \"w1\": torn");
  });
}

TEST_CASE("A rank that drops its step does not leave the others waiting") {
  std::latch begun(2);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(1));
    fsdp::Step step = toy.Begin();
    begun.arrive_and_wait();
    if (rank.index() == 0) return;
    ExpectError(step.Finish(rank.stream()).status(), {"rank 0 failed", "before Finish"});
  });
}

}  // namespace
}  // namespace shard8::testing
