#include "fsdp/adamw.h"

#include <cmath>
#include <type_traits>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// Programs may hold the released methods by their addresses.
static_assert(std::is_convertible_v<decltype(&fsdp::AdamW::Step),
                                    absl::Status (fsdp::AdamW::*)(Stream&, double)>);
static_assert(std::is_convertible_v<decltype(&fsdp::AdamW::State),
                                    std::vector<fsdp::StateTensor> (fsdp::AdamW::*)()>);

constexpr int64_t kCount = 333;
constexpr double kRate = 0.1;

// AdamW as Loshchilov and Hutter state it, in FP64.
struct SerialParam {
  void Step(const Floats& gradient, double scale, double decay, double rate) {
    ++steps;
    for (int64_t i = 0; i < kCount; ++i) {
      const double g = gradient[i] * scale;
      mean[i] = 0.9 * mean[i] + 0.1 * g;
      square[i] = 0.95 * square[i] + 0.05 * g * g;
      const double direction = mean[i] / (1 - std::pow(0.9, steps)) /
                               (std::sqrt(square[i] / (1 - std::pow(0.95, steps))) + 1e-8);
      weights[i] = static_cast<float>(weights[i] - rate * (direction + decay * weights[i]));
    }
  }

  Floats weights = Floats(kCount, 0.5F);
  std::vector<double> mean = std::vector<double>(kCount);
  std::vector<double> square = std::vector<double>(kCount);
  int steps = 0;
};

double SquaredNorm(const Floats& values) { return Product(values, values, std::ssize(values))[0]; }

TEST_CASE("AdamW matches a serial one, with clipping, groups and an unused parameter") {
  back_end::RepeatForEachVariant();
  OnRanks(GENERATE(1, 3), [](Rank& rank) {
    fsdp::UnitSpec unit = {
        "unit", {Vector("a", kCount), Vector("b", kCount), Vector("f", 2, false)}, 0};
    unit.params[0].init = unit.params[1].init = fsdp::Constant(0.5F);
    unit.params[1].group = 1;
    const Toy toy(rank, {unit}, {.allow_unused = true});
    const auto optimizer =
        Must(fsdp::AdamW::Create(toy.shards(), {.clip_norm = 30, .groups = {{0}, {0.7, 0.5}}}));
    SerialParam a;
    SerialParam b;
    for (uint32_t index = 0; index < 5; ++index) {
      const bool b_is_used = index != 1;
      const Floats da = Random(kCount, index, 0.5F * static_cast<float>(index + 1));
      const Floats db = Random(kCount, index + 10);
      fsdp::Step step = toy.Begin();
      fsdp::Pass pass = toy.Backward(step, 0);
      toy.Produce(pass, 0, da);
      if (b_is_used) toy.Produce(pass, 1, db);
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), kRate));

      const double norm = std::sqrt(SquaredNorm(da) + (b_is_used ? SquaredNorm(db) : 0));
      a.Step(da, std::min(1.0, 30 / norm), 0, kRate);
      if (b_is_used) b.Step(db, std::min(1.0, 30 / norm), 0.7, kRate / 2);
      ExpectClose(toy.Weights(0), a.weights, 2e-6);
      ExpectClose(toy.Weights(1), b.weights, 2e-6);
    }
    ExpectEqual(toy.Weights(2), {1, 2});
  });
}

TEST_CASE("A non-finite gradient on one rank makes all ranks skip the step") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1, 200));
    fsdp::AdamW optimizer = std::move(*Must(fsdp::AdamW::Create(toy.shards())));  // It can move.
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, rank.index() == 1 ? INFINITY : 1);
    Expect(!toy.Finish(step).finite);
    Must(optimizer.Step(rank.stream(), kRate));
    ExpectEqual(toy.Weights(0), Counting(200));
  });
}

TEST_CASE("AdamW refuses bad options, and gradients that it has already applied") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(1));
    ExpectError(fsdp::AdamW::Create(toy.shards(), {.beta2 = 1}).status(), {"betas"});
    ExpectError(fsdp::AdamW::Create(toy.shards(), {.groups = {}}).status(),
                {"\"w0\" is in group 0"});
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    ExpectError(optimizer->Step(rank.stream(), NAN), {"learning rate"});
    fsdp::Step step = toy.Begin();
    toy.Finish(step);
    Must(optimizer->Step(rank.stream(), kRate));
    ExpectError(optimizer->Step(rank.stream(), kRate), {"no step has finished"});
  });
}

}  // namespace
}  // namespace shard8::testing
