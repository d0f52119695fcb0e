#include <cmath>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fp8/probes.h"
#include "tests/fsdp/toy.h"

namespace shard8::testing {
namespace {

// One FP8 weight of 16 columns.
std::vector<fsdp::UnitSpec> Holding(const Floats& values) {
  const auto init = [values](int64_t offset, absl::Span<float> to) {
    std::copy_n(values.begin() + offset, to.size(), to.begin());
    return absl::OkStatus();
  };
  return {{"unit", {{"w", {std::ssize(values) / 16, 16}, DType::kE4M3, true, 0, 1, init}}, 0}};
}

// A step that runs the product on rank 0 only, with this input.
fsdp::StepResult RunProduct(Rank& rank, const Toy& toy, float input) {
  fsdp::Step step = toy.Begin(1);
  if (rank.index() != 0) {
    Must(step.Idle(rank.stream()));
    return toy.Finish(step);
  }
  Must(toy.Forward(step, 0).Close());
  fsdp::Pass pass = toy.Backward(step, 0);
  const fsdp::Fp8Weight weight = pass.fp8_weight(0);
  const auto x = Must(fp8::TensorBuffer::Create(rank.device(), DType::kE4M3, 1, 1));
  Must(weight.scaler->Cast(rank.stream(), {weight.product}, rank.Put({input}), x.tensor()));
  Must(weight.scaler->Record(rank.stream(), {weight.product}, x.tensor()));
  toy.Produce(pass, 0, 1);
  return toy.Finish(step);
}

TEST_CASE("Gathered FP8 bytes equal a cast of the whole weight, however it is cut") {
  const int64_t rows = GENERATE(16, 48);
  OnRanks(GENERATE(1, 2, 3), [&](Rank& rank) {
    Floats values = Random(rows * 16, 1, 0.2F);
    values.back() = -100;
    const Toy toy(rank, Holding(values));
    for (int step = 0; step < 2; ++step) {
      {
        const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
        const fp8::Tensor tensor = pass.fp8_weight(0).tensor;
        ExpectEqual(rank.Get(tensor.bytes), Round(DType::kE4M3, Scaled(values, 4.48F)));
        Expect(StateOf(rank, tensor).scale == 4.48F && tensor.transposed.empty());
      }
      Expect(RunProduct(rank, toy, 1).fp8[1].amax == 100);
      Must(toy.shards().Write(rank.stream()).status());
    }
  });
}

TEST_CASE("A cached cast keeps its scale, and new weights get a new cast and transpose") {
  OnRanks(2, [](Rank& rank) {
    const Floats values = Round(DType::kE4M3, Random(512, 1));
    Floats first = values;
    first[0] = 448;
    const Toy toy(rank, Holding(first), {.allow_unused = true, .fp8 = {.history = 1}});
    const auto expect_weight = [&](const Floats& expected, float scale) {
      fsdp::Step step = toy.Begin();
      const fsdp::Pass pass = toy.Backward(step, 0);
      const fp8::Tensor tensor = pass.fp8_weight(0).tensor;
      Expect(StateOf(rank, tensor).scale == scale);
      ExpectEqual(rank.Get(tensor.bytes), expected);
      ExpectEqual(rank.Get(tensor.transposed), Transposed(expected, 32, 16));
      toy.Finish(step);
    };
    RunProduct(rank, toy, 1);
    expect_weight(first, 1);
    {
      const fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
      const fsdp::ParamShard& shard = toy.shards().params()[0];
      rank.Set(shard.weights, {values.begin() + shard.offset, values.begin() + shard.offset + 256});
    }
    Expect(RunProduct(rank, toy, 1).fp8[1].next_scale > 100);
    expect_weight(values, 1);
  });
}

TEST_CASE("A non-finite amax skips the step on every rank, though all gradients are finite") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Holding(Floats(256, 1)));
    Expect(RunProduct(rank, toy, 1).finite);
    const fsdp::StepResult result = RunProduct(rank, toy, INFINITY);
    Expect(!result.finite && result.grad_norm == 16);
  });
}

}  // namespace
}  // namespace shard8::testing
