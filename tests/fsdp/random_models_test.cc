// Random models, meshes, policies and interleavings, against a serial run with no shards.
//
// A parameter's gradient is a small whole number times its gathered weights, so a stale or
// overwritten gather shows. The optimizer is the test's own SGD.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <list>
#include <optional>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "device/split_mix.h"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

constexpr int kSteps = 2;
constexpr float kDescent = -0.125F;

struct Scenario {
  Scenario(uint32_t seed, bool on_request) : seed(seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    ranks = 1 + below(4);
    do {
      replicas = 1 + below(ranks);
    } while (ranks % replicas != 0);
    microbatches = 1 + below(7);
    options = {
        .prefetch_depth = below(3),
        .max_open_passes = 1 + below(3),
        .allow_unused = true,
        .reduce = below(2) == 0 ? fsdp::Reduce::kEveryMicrobatch : fsdp::Reduce::kOncePerStep};
    units.resize(1 + below(5));
    int params = 0;
    for (fsdp::UnitSpec& unit : units) {
      unit = {absl::StrCat("u", params), {}, 1, below(3) != 0, below(3) != 0, below(5) == 0};
      for (int i = 1 + below(3); i > 0; --i) {
        unit.params.push_back(Vector(absl::StrCat("p", params++), 1 + below(200), below(4) != 0));
        unit.params.back().uses = 1 + below(2);
      }
    }
    options.accumulate_in_place = seed % 3 == 0;
    if (!on_request) return;
    options.reduce = fsdp::Reduce::kOnRequest;
    options.max_held_units = static_cast<int>(units.size());
  }

  // A unit that is held in two steps in a row stays so through the write between them.
  bool IsHeld(int step, int unit) const {
    return options.reduce == fsdp::Reduce::kOnRequest && SplitMix(~seed, step * 8 + unit) % 3 != 0;
  }

  // Whether a rank leaves out this backward pass of a held unit.
  bool IsLeftOut(int step, int microbatch, int unit) const {
    return IsHeld(step, unit) && SplitMix(seed + 1, (step * 8 + microbatch) * 8 + unit) % 3 == 0;
  }

  // Zero leaves the parameter unused in that use, which differs between microbatches and so ranks.
  int Factor(int step, int microbatch, int unit, int param, int use) const {
    if (IsLeftOut(step, microbatch, unit)) return 0;
    return static_cast<int>(
        SplitMix(seed, (((step * 8 + microbatch) * 8 + unit) * 4 + param) * 2 + use) % 4);
  }

  // Microbatches whose passes are all left out must still count.
  std::optional<float> Divisor() const {
    if (options.reduce != fsdp::Reduce::kOnRequest) return std::nullopt;
    return static_cast<float>(microbatches);
  }

  uint32_t seed;
  int ranks, replicas, microbatches;
  fsdp::Options options;
  std::vector<fsdp::UnitSpec> units;
};

struct SerialRun {
  explicit SerialRun(const Scenario& scenario) {
    std::vector<double> squares(kSteps);
    for (int unit = 0; unit < std::ssize(scenario.units); ++unit) {
      for (int param = 0; param < std::ssize(scenario.units[unit].params); ++param) {
        const fsdp::ParamSpec& spec = scenario.units[unit].params[param];
        Floats values = Counting(spec.shape[0]);
        for (int step = 0; step < kSteps && spec.trainable; ++step) {
          int total = 0;
          for (int i = 0; i < scenario.microbatches * spec.uses; ++i) {
            total += scenario.Factor(step, i / spec.uses, unit, param, i % spec.uses);
          }
          const float mean = static_cast<float>(total) / static_cast<float>(scenario.microbatches);
          squares[step] += Product(values, values, spec.shape[0])[0] * mean * mean;
          values = Scaled(values, 1 + kDescent * mean);
        }
        weights.push_back(values);
      }
    }
    for (const double square : squares) norms.push_back(static_cast<float>(std::sqrt(square)));
  }

  Floats norms;
  std::vector<Floats> weights;
};

class ShardedRun {
 public:
  // A disturbed run has a hook too. It sleeps at random, and poisons buffers once they are
  // released.
  enum Mode : uint8_t { kPlain, kHooked, kDisturbed };

  ShardedRun(Rank& rank, const Scenario& scenario, Mode mode)
      : rank_(rank),
        scenario_(scenario),
        disturbed_(mode == kDisturbed),
        shared_(scenario.seed),
        own_(scenario.seed * 8 + rank.index()),
        order_(own_),
        poison_(rank.New(DType::kF32, 4096)),
        spare_(rank.New(DType::kF32, 4096)),
        factors_(rank.Put({0, 1, 2, 3, kDescent})),
        toy_(rank, scenario.units, Options(mode), scenario.replicas) {
    for (int step = 0; step < kSteps; ++step) RunStep(step);
    for (int param = 0; param < std::ssize(toy_.shards().params()); ++param) {
      weights.push_back(toy_.Weights(param));
    }
  }

  Floats norms;
  std::vector<Floats> weights;

 private:
  struct Job {
    int unit, round;
    bool backward;
  };

  fsdp::Options Options(Mode mode) {
    fsdp::Options options = scenario_.options;
    if (mode == kHooked) options.reduce_hook = fsdp::DivideAndSum;
    if (!disturbed_) return options;
    options.reduce_hook = [this](const fsdp::Reduction& reduction) -> absl::StatusOr<comm::Future> {
      Delay();
      // Reduces a copy, and leaves NaN behind.
      fsdp::Reduction copy = reduction;
      copy.wire = copy.gradients = spare_.First(reduction.gradients.count);
      Must(reduction.stream.Copy(reduction.gradients, copy.gradients));
      Must(reduction.stream.Copy(poison_.First(copy.wire.count), reduction.gradients));
      comm::Future future = Must(fsdp::DivideAndSum(copy));
      Must(future.Wait(reduction.stream));
      return future;
    };
    return options;
  }

  void Delay() {
    if (disturbed_ && own_() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
  }

  void Axpy(int factor, View x, View out, View addend) const {
    Must(rank_.stream().Matmul({.a = {factors_.Slice(factor, 1), 1, 1},
                                .b = {x, 1, x.count},
                                .out = out,
                                .addend = addend}));
  }

  void Compute(int step, int microbatch, int unit, fsdp::Pass& pass) const {
    const std::vector<fsdp::ParamSpec>& params = scenario_.units[unit].params;
    for (int param = 0; param < std::ssize(params); ++param) {
      for (int use = 0; use < params[param].uses && params[param].trainable; ++use) {
        const int factor = scenario_.Factor(step, microbatch, unit, param, use);
        if (factor == 0) continue;
        Axpy(factor, pass.param(param), pass.grad(param).view, pass.grad(param).addend());
        Must(pass.GradReady(param));
      }
    }
    Must(pass.InputGradReady(0));
  }

  // Each rank runs its own choice of passes on held units, at times of its own.
  void RunSomeHeldPasses(int index, fsdp::Step& step, bool all) {
    for (; !held_jobs_.empty() && (all || order_() % 2 == 0); held_jobs_.pop_back()) {
      const Job& job = held_jobs_.back();
      const int microbatch = step.microbatch(job.round).value();
      if (!HasRoom(job)) return;
      if (microbatch >= scenario_.microbatches) continue;
      const bool skips =
          job.backward ? scenario_.IsLeftOut(index, microbatch, job.unit) : order_() % 2 == 0;
      if (skips) continue;
      const int64_t gathers = toy_.mesh().shard->traffic().all_gathers;
      fsdp::Pass pass = job.backward ? toy_.Backward(step, job.unit, job.round)
                                     : toy_.Forward(step, job.unit, job.round);
      if (job.backward) Compute(index, microbatch, job.unit, pass);
      Must(pass.Close());
      Expect(toy_.mesh().shard->traffic().all_gathers == gathers);
    }
  }

  void CloseOne(int index, fsdp::Step& step) {
    const auto closing = std::next(open_.begin(), static_cast<int>(shared_() % open_.size()));
    const Job job = closing->first;
    const View gathered = closing->second.param(0);
    const int microbatch = step.microbatch(job.round).value();
    if (job.backward && microbatch < scenario_.microbatches) {
      Compute(index, microbatch, job.unit, closing->second);
    }
    Must(closing->second.Close());
    open_.erase(closing);
    const bool is_copy = toy_.mesh().shard->size() > 1;
    if (disturbed_ && is_copy && !toy_.shards().IsUnsharded(UnitId(job.unit))) {
      Must(rank_.stream().Copy(poison_.First(gathered.count), gathered));
      Must(rank_.ranks().Await(rank_.stream()));
    }
    const bool may_reduce = scenario_.options.reduce != fsdp::Reduce::kOnRequest;
    if (shared_() % 6 == 0 && may_reduce) Must(step.ReduceGradients(UnitId(job.unit)));
    if (shared_() % 6 == 0) Must(toy_.shards().Reshard(UnitId(job.unit)));
  }

  bool HasRoom(const Job& job) const {
    const auto writes_the_same = [&](const auto& open) {
      return open.first.unit == job.unit && open.first.backward && job.backward;
    };
    if (scenario_.options.accumulate_in_place && std::ranges::any_of(open_, writes_the_same)) {
      return false;
    }
    const bool tied = scenario_.units[job.unit].tied;
    const auto competes = [&](const auto& open) {
      return tied ? open.first.unit == job.unit : !scenario_.units[open.first.unit].tied;
    };
    return std::ranges::count_if(open_, competes) < scenario_.options.max_open_passes;
  }

  void RunStep(int index) {
    fsdp::Step step = toy_.Begin(scenario_.microbatches, scenario_.Divisor());
    std::vector<Job> jobs;
    for (int unit = 0; unit < std::ssize(scenario_.units); ++unit) {
      const bool held = scenario_.IsHeld(index, unit);
      const bool was_held = index > 0 && scenario_.IsHeld(index - 1, unit);
      if (held && !was_held) Must(toy_.shards().Unshard(UnitId(unit)));
      if (!held && was_held) Must(toy_.shards().Reshard(UnitId(unit)));
      for (int i = 0; i < 2 * step.rounds(); ++i) {
        (held ? held_jobs_ : jobs).push_back({unit, i / 2, i % 2 == 1});
      }
    }
    std::ranges::shuffle(held_jobs_, order_);
    std::ranges::shuffle(jobs, shared_);
    for (const Job& job : jobs) {
      while (!open_.empty() && (!HasRoom(job) || shared_() % 3 == 0)) CloseOne(index, step);
      RunSomeHeldPasses(index, step, /*all=*/false);
      Delay();
      open_.emplace_back(job, job.backward ? toy_.Backward(step, job.unit, job.round)
                                           : toy_.Forward(step, job.unit, job.round));
    }
    while (!open_.empty()) CloseOne(index, step);
    RunSomeHeldPasses(index, step, /*all=*/true);
    norms.push_back(toy_.Finish(step).grad_norm);
    const fsdp::ShardWriter writer = Must(toy_.shards().Write(rank_.stream()));
    for (const fsdp::ParamShard& param : toy_.shards().params()) {
      if (!param.gradients.empty()) Axpy(4, param.gradients, param.weights, param.weights);
    }
  }

  Rank& rank_;
  const Scenario& scenario_;
  const bool disturbed_;
  std::mt19937 shared_, own_, order_;
  const View poison_, spare_, factors_;
  const Toy toy_;
  std::list<std::pair<Job, fsdp::Pass>> open_;
  std::vector<Job> held_jobs_;
};

TEST_CASE("Random sharded runs equal a serial one, and delays and poison change no bit") {
  const int seed = GENERATE(range(0, Trials(150)));
  CAPTURE(seed);
  const Scenario scenario(seed, /*on_request=*/seed >= Trials(100));
  const SerialRun serial(scenario);
  OnRanks(scenario.ranks, [&](Rank& rank) {
    const ShardedRun calm(rank, scenario, ShardedRun::kPlain);
    ExpectClose(calm.norms, serial.norms, 1e-5);
    for (size_t i = 0; i < serial.weights.size(); ++i) {
      ExpectClose(calm.weights[i], serial.weights[i], 1e-5);
    }
    // A hook divides before the sum, where the runtime may divide after it.
    const ShardedRun hooked(rank, scenario, ShardedRun::kHooked);
    ExpectClose(hooked.norms, serial.norms, 1e-5);
    const ShardedRun disturbed(rank, scenario, ShardedRun::kDisturbed);
    Expect(disturbed.norms == hooked.norms && disturbed.weights == hooked.weights);
  });
}

}  // namespace
}  // namespace shard8::testing
