#include <cmath>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

TEST_CASE("Gradients are averaged over all microbatches, however those fall on the ranks") {
  const int microbatches = GENERATE(1, 5, 6);
  OnRanks(GENERATE(1, 3), [&](Rank& rank) {
    const Toy toy(rank, Stack(2, 200));
    for (int repeat = 0; repeat < 2; ++repeat) {
      fsdp::Step step = toy.Begin(microbatches);
      int round = 0;
      for (const MicrobatchId microbatch : step.local_microbatches()) {
        toy.RunRound(step, round++, static_cast<float>(microbatch.value() + 1));
      }
      for (; round < step.rounds(); ++round) Must(step.Idle(rank.stream()));
      const fsdp::StepResult result = Must(step.Finish(rank.stream(), rank.Put({1, 10})));
      const float mean = static_cast<float>(microbatches + 1) / 2;
      ExpectClose(toy.Gradient(1), Floats(200, mean), 1e-6);
      ExpectClose({result.grad_norm}, {20 * mean}, 1e-6);
      ExpectEqual(result.sums, Scaled({1, 10}, static_cast<float>(rank.size())));
    }
  });
}

TEST_CASE("With accumulate_in_place, a rank that is alone works in its shards and has no buffers") {
  const fsdp::Reduce reduce = GENERATE(fsdp::Reduce::kEveryMicrobatch, fsdp::Reduce::kOncePerStep);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(2, 70), {.reduce = reduce, .accumulate_in_place = true},
                  /*replicas=*/2);
    const MemoryStats memory = rank.device().memory_stats();
    for (const Purpose purpose : {Purpose::kFullGradients, Purpose::kGatheredWeights}) {
      Expect(memory.bytes_by_purpose[static_cast<int>(purpose)] == 0);
    }
    for (const float value : {3, 6}) {
      fsdp::Step step = toy.Begin(6);
      for (int round = 0; round < 3; ++round) {
        for (const int unit : {1, 0}) {
          fsdp::Pass pass = toy.Backward(step, unit, round);
          const fsdp::ParamShard& shard = toy.shards().params()[unit];
          Expect(pass.param(0).data == shard.weights.data);
          Expect(pass.grad(0).view.data == shard.gradients.data);
          Expect(pass.grad(0).accumulate == (round > 0));
          toy.Produce(pass, 0, value * static_cast<float>(round + rank.index() * 2));
          Must(pass.InputGradReady(0));
          Must(pass.Close());
        }
      }
      ExpectClose({toy.Finish(step).grad_norm}, {2 * value * std::sqrt(140.0F)}, 1e-6);
      ExpectEqual(toy.Gradient(0), Floats(70, 2 * value));
    }
  });
}

TEST_CASE("In place, a second backward pass of a unit is refused while the first is open") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.max_open_passes = 2, .accumulate_in_place = true});
    fsdp::Step step = toy.Begin(2);
    const fsdp::Pass first = toy.Backward(step, 0, 0);
    ExpectError(step.Backward(UnitId(0), step.microbatch(1), rank.stream()).status(),
                {"accumulate_in_place", "one backward pass at a time"});
  });
}

TEST_CASE("An FP16 wire divides first, so a sum that would overflow does not") {
  OnRanks(GENERATE(2, 4), [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.reduce_dtype = DType::kF16});
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 32768);
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), Floats(3, 32768));
  });
}

TEST_CASE("A rank that stops counts as the divisor says") {
  const bool nominal = GENERATE(false, true);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(2, 2));
    for (int index = 0; index < 5; ++index) {
      fsdp::Step step = toy.Begin(2, nominal ? std::optional(2.0F) : std::nullopt);
      if (rank.index() == 1 && index >= 3) {
        Must(step.Idle(rank.stream()));
      } else {
        toy.RunRound(step, 0, 50);
      }
      const float expected = nominal && index >= 3 ? 25 : 50;
      Expect(toy.Finish(step).grad_norm == 2 * expected);
      ExpectEqual(toy.Gradient(0), {expected, expected});
    }
  });
}

TEST_CASE("Ranks that use different parameters do not mix them up") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, {{"unit", {Vector("a", 2), Vector("b", 2), Vector("c", 2)}, 0}},
                  {.allow_unused = true});
    fsdp::Step step = toy.Begin();
    fsdp::Pass pass = toy.Backward(step, 0);
    toy.Produce(pass, rank.index(), rank.index() == 0 ? 2 : 6);
    Must(pass.Close());
    Expect(toy.Finish(step).used == std::vector<bool>{true, true, false});
    ExpectEqual(toy.Gradient(0), {1, 1});
    ExpectEqual(toy.Gradient(1), {3, 3});
    ExpectEqual(toy.Gradient(2), {0, 0});
  });
}

TEST_CASE("A unit that no backward reached has a zero gradient, not the last step's") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1));
    fsdp::Step first = toy.Begin();
    toy.RunRound(first, 0, 1);
    toy.Finish(first);
    fsdp::Step second = toy.Begin();
    Expect(toy.Finish(second).grad_norm == 0);
  });
}

TEST_CASE("Every element is written, and padding reaches no norm, even on a rank that owns none") {
  OnRanks(GENERATE(1, 2), [](Rank& rank) {
    const Toy large(
        rank, {{"unit", {Vector("a", 1), Vector("b", 3), Vector("c", 5), Vector("d", 16464)}}});
    fsdp::Step step = large.Begin();
    large.RunRound(step, 0, 2);
    ExpectClose({large.Finish(step).grad_norm}, {2 * std::sqrt(16473.0F)}, 1e-6);
    ExpectEqual(large.Gradient(2), Floats(5, 2));
    ExpectEqual(large.Gradient(3), Floats(16464, 2));

    const Toy small(rank, Stack(1, 4));
    Expect(small.shards().params()[0].weights.count == (rank.index() == 0 ? 4 : 0));
    fsdp::Step other = small.Begin();
    small.RunRound(other, 0, 3);
    Expect(small.Finish(other).grad_norm == 6);
  });
}

TEST_CASE("A custom hook gets undivided gradients and the divisor, and its result is used") {
  OnRanks(2, [](Rank& rank) {
    const auto largest = [&](const fsdp::Reduction& r) {
      Expect(r.divisor == 300);
      return r.ranks.ReduceScatter(r.stream, r.gradients, r.shard, comm::ReduceOp::kMax, r.label);
    };
    const Toy toy(rank, Stack(1), {.reduce_hook = largest});
    fsdp::Step step = toy.Begin(4, 300);
    toy.RunRound(step, 0, rank.index() == 0 ? 5 : 1);
    toy.RunRound(step, 1, rank.index() == 0 ? 2 : 30);
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), Floats(3, 35));
  });
}

TEST_CASE("The default reduction through a wire of the hook's own leaves the gradients alone") {
  OnRanks(2, [](Rank& rank) {
    const View wire = rank.Put(Floats(4));
    const View gradients = rank.Put({4, 8, 12, 16});
    const View shard = rank.New(DType::kF32, 2);
    Must(rank.Complete(
        fsdp::DivideAndSum({rank.stream(), rank.ranks(), gradients, wire, shard, 4, {}})));
    ExpectEqual(rank.Get(shard), rank.index() == 0 ? Floats{2, 4} : Floats{6, 8});
    ExpectEqual(rank.Get(gradients), {4, 8, 12, 16});
    ExpectEqual(rank.Get(wire), {1, 2, 3, 4});
  });
}

TEST_CASE("A hook that yields the wrong size is an error") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.reduce_hook = [](const auto&) { return comm::Future(); }});
    fsdp::Step step = toy.Begin();
    ExpectError(step.Idle(rank.stream()), {"unit \"u0\"", "must yield 64 floats"});
  });
}

}  // namespace
}  // namespace shard8::testing
