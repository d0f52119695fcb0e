#include <algorithm>
#include <list>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/fsdp/toy.h"

namespace shard8::testing {
namespace {

TEST_CASE("A frozen unit's weights stay until its own microbatch's last input gradient") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, {{"frozen", {Vector("w", 3, false)}, 2}}, {.max_open_passes = 2});
    constexpr int kOwnInput = 0, kSharedInput = 1;
    fsdp::Step step = toy.Begin(2);
    fsdp::Pass first = toy.Backward(step, 0, 0);
    fsdp::Pass second = toy.Backward(step, 0, 1);
    Must(first.InputGradReady(kSharedInput));
    ExpectEqual(rank.Get(first.param(0)), {1, 2, 3});
    Must(first.InputGradReady(kOwnInput));
    Expect(first.param(0).empty() && toy.shards().IsUnsharded(UnitId(0)));
    ExpectError(second.Close(), {"microbatch 1", "2 gradients missing (input 0, input 1)"});
  });
}

TEST_CASE("A parameter used twice is expected twice, and a third gradient is an error") {
  OnRanks(1, [](Rank& rank) {
    fsdp::ParamSpec twice = Vector("e", 2);
    twice.uses = 2;
    const Toy toy(rank, {{"unit", {twice, Vector("n", 2), Vector("f", 2, false)}, 0}});
    fsdp::Step step = toy.Begin();
    fsdp::Pass pass = toy.Backward(step, 0);
    toy.Produce(pass, 0, 1);
    toy.Produce(pass, 0, 2);
    ExpectError(pass.GradReady(0), {"unit \"unit\", microbatch 0", "surplus gradient for e"});
    ExpectError(pass.GradReady(2), {"f, which is frozen"});
    ExpectError(pass.GradReady(3), {"unknown parameter 3"});
    ExpectError(pass.InputGradReady(0), {"unknown input 0"});
    Expect(toy.shards().IsUnsharded(UnitId(0)));
    toy.Produce(pass, 1, 5);
    Expect(!toy.shards().IsUnsharded(UnitId(0)));
    ExpectError(pass.GradReady(0), {"surplus gradient for e"});
    Must(pass.Close());
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), {3, 3});
  });
}

TEST_CASE("A backward with an unused input releases once, and resharding again is harmless") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, {{"unit", {Vector("w", 3)}, 2}}, {.allow_unused = true});
    for (int i = 0; i < 2; ++i) {
      fsdp::Step step = toy.Begin();
      fsdp::Pass pass = toy.Backward(step, 0);
      toy.Produce(pass, 0, 1);
      Must(pass.InputGradReady(0));
      Must(pass.Close());
      Expect(!toy.shards().IsUnsharded(UnitId(0)));
      Must(toy.shards().Reshard(UnitId(0)));
      Must(pass.Close());
      toy.Finish(step);
    }
  });
}

TEST_CASE("Finishing with gradients missing lists them, and fails on every rank") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, {{"layers.3", {Vector("a", 3), Vector("b", 3)}}});
    fsdp::Step step = toy.Begin();
    fsdp::Pass pass = toy.Backward(step, 0);
    toy.Produce(pass, 0, 1);
    if (rank.index() == 0) {
      toy.Produce(pass, 1, 1);
      Must(pass.InputGradReady(0));
    }
    ExpectError(step.Finish(rank.stream()).status(),
                {rank.index() == 0 ? "failed on 1 other rank"
                                   : "unit \"layers.3\", microbatch 1: backward closed with 2 "
                                     "gradients missing (b, input 0); set allow_unused"});
    ExpectError(pass.GradReady(1), {"closed pass"});

    fsdp::Step next = toy.Begin();
    toy.RunRound(next, 0, 7);
    toy.Finish(next);
    ExpectEqual(toy.Gradient(1), {7, 7, 7});
  });
}

TEST_CASE("A backward that stops between units is an error that lists the others") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(4));
    fsdp::Step step = toy.Begin(2);
    Must(toy.Forward(step, 0, 0).Close());
    for (const int unit : {0, 2, 3}) Must(toy.Forward(step, unit, 1).Close());
    fsdp::Pass pass = toy.Backward(step, 3, 1);
    toy.Produce(pass, 0, 1);
    Must(pass.InputGradReady(0));
    ExpectError(step.Finish(rank.stream()).status(), {"microbatch 1 has gradients", "(u0, u2)"});
  });
}

TEST_CASE("A pass destroyed without Close hands its error to Finish") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(1));
    fsdp::Step step = toy.Begin();
    toy.Backward(step, 0);
    ExpectError(step.Finish(rank.stream()).status(), {"missing (w0, input 0)"});
  });
}

// The model that the property test holds the runtime to: what each open pass still waits for.
struct ModelPass {
  fsdp::Pass pass;
  int unit = 0;
  std::multiset<int> awaited;  // Parameters from 0, and inputs from -1 down.
};

constexpr int kUnits = 3, kParams = 3, kRounds = 4, kMaxOpen = 4;

class TriggerModel {
 public:
  TriggerModel(Rank& rank, uint32_t seed)
      : shared_(seed),
        own_(seed * 100 + rank.index()),
        units_(MakeUnits()),
        toy_(rank, units_, {.prefetch_depth = 0, .max_open_passes = kMaxOpen}) {}

  void Run() {
    std::vector<std::pair<int, int>> waiting;
    waiting.reserve(kUnits * kRounds);
    for (int i = 0; i < kUnits * kRounds; ++i) waiting.emplace_back(i % kUnits, i / kUnits);
    std::ranges::shuffle(waiting, shared_);
    fsdp::Step step = toy_.Begin(2 * kRounds, 1);
    // All ranks open and close alike, but each has its own arrivals in between.
    while (!waiting.empty() || !open_.empty()) {
      if (!waiting.empty() && open_.size() < kMaxOpen && (open_.empty() || shared_() % 3 != 0)) {
        Open(step, waiting.back().first, waiting.back().second);
        waiting.pop_back();
      } else {
        const auto closing = std::next(open_.begin(), static_cast<int>(shared_() % open_.size()));
        while (!closing->awaited.empty()) Arrive();
        Must(closing->pass.Close());
        open_.erase(closing);
      }
      for (uint32_t i = own_() % 6; i > 0 && !open_.empty(); --i) Arrive();
    }
    toy_.Finish(step);
    for (const auto& [param, total] : totals_) {
      ExpectEqual(toy_.Gradient(param), Floats(5, 2 * total));
    }
  }

 private:
  std::vector<fsdp::UnitSpec> MakeUnits() {
    std::vector<fsdp::UnitSpec> units(kUnits);
    for (int i = 0; i < kUnits * kParams; ++i) {
      units[i / kParams].name = absl::StrCat("u", i / kParams);
      units[i / kParams].params.push_back(Vector(absl::StrCat("p", i), 5, shared_() % 3 != 0));
    }
    return units;
  }

  void Open(fsdp::Step& step, int unit, int round) {
    std::vector<int> uses(kParams);
    std::multiset<int> awaited;
    for (int param = 0; param < kParams; ++param) {
      uses[param] = static_cast<int>(shared_() % 3);
      if (!units_[unit].params[param].trainable) continue;
      for (int use = 0; use < uses[param]; ++use) awaited.insert(param);
      totals_[unit * kParams + param] += static_cast<float>(uses[param]);
    }
    const int inputs = 1 + static_cast<int>(own_() % 2);
    for (int input = 0; input < inputs; ++input) awaited.insert(-1 - input);
    open_.push_back({toy_.Backward(step, unit, round, {inputs, uses}), unit, awaited});
  }

  // Any gradient for any open pass, expected or not.
  void Arrive() {
    ModelPass& target = *std::next(open_.begin(), static_cast<int>(own_() % open_.size()));
    const int what = static_cast<int>(own_() % (kParams + 4)) - 3;
    const auto awaited = target.awaited.find(what);
    if (what < 0) {
      Expect(target.pass.InputGradReady(-1 - what).ok() == (awaited != target.awaited.end()));
    } else if (awaited != target.awaited.end()) {
      toy_.Produce(target.pass, what, 1);
    } else {
      Expect(!target.pass.GradReady(what).ok());
    }
    if (awaited != target.awaited.end()) target.awaited.erase(awaited);

    std::vector<bool> held(kUnits);
    for (const ModelPass& open : open_) {
      Expect(open.pass.param(0).empty() == open.awaited.empty());
      if (!open.awaited.empty()) held[open.unit] = true;
    }
    for (int unit = 0; unit < kUnits; ++unit) {
      Expect(toy_.shards().IsUnsharded(UnitId(unit)) == held[unit]);
    }
  }

  std::mt19937 shared_;
  std::mt19937 own_;
  std::vector<fsdp::UnitSpec> units_;
  Toy toy_;
  std::list<ModelPass> open_;
  std::map<int, float> totals_;
};

TEST_CASE("The trigger follows a simple model under random arrivals and interleavings") {
  const uint32_t seed = GENERATE(range(0, Trials(60)));
  CAPTURE(seed);
  OnRanks(2, [&](Rank& rank) { TriggerModel(rank, seed).Run(); });
}

}  // namespace
}  // namespace shard8::testing
