// Shard managers and optimizers under `master_dtype`, `optimizer_state` and `offload`.

#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/adamw.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

fsdp::Options NarrowMasters() { return {.master_dtype = DType::kBF16}; }

// At 1, BF16 values are 1/256 apart below and 1/128 above, and each step is 1/40 of the former.
TEST_CASE("BF16 masters follow updates that rounding to nearest would lose") {
  constexpr int kCount = 4096, kSteps = 40;
  constexpr float kTinyRate = 1e-4;
  Expect(Round(DType::kBF16, 1 - kTinyRate) == 1);
  std::vector<fsdp::UnitSpec> units = Stack(1, kCount);
  units[0].params[0].init = fsdp::Constant(1);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, units, NarrowMasters());
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    for (int i = 0; i < kSteps; ++i) {
      fsdp::Step step = toy.Begin();
      toy.RunRound(step, 0, 1);
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), kTinyRate));
    }
    const Floats weights = toy.Weights(0);
    const double moved = 1 - std::accumulate(weights.begin(), weights.end(), 0.0) / kCount;
    // That is three standard deviations.
    ExpectClose({static_cast<float>(moved)}, {kSteps * kTinyRate}, 0.05);
  });
}

TEST_CASE("The rounding of BF16 masters depends on the seed and on the parameter's name") {
  std::vector<fsdp::UnitSpec> units = Stack(2, 300);
  OnRanks(1, [&](Rank& rank) {
    const auto train = [&](uint64_t seed) {
      const Toy toy(rank, units, {.master_dtype = DType::kBF16, .rounding_seed = seed});
      const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
      fsdp::Step step = toy.Begin();
      toy.RunRound(step, 0, 1);
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), 0.2));
      Expect(toy.Weights(0) != toy.Weights(1));
      return toy.Weights(0);
    };
    Expect(train(1) == train(1) && train(1) != train(2));
  });
}

TEST_CASE("A BF16 master is its own wire copy, so a frozen BF16 weight takes two bytes") {
  std::vector<fsdp::UnitSpec> units = Stack(1, 1024);
  units[0].params[0].dtype = DType::kBF16;
  units[0].params[0].trainable = false;
  OnRanks(1, [&](Rank& rank) {
    const auto shards = Must(fsdp::ShardManager::Create({&rank.ranks()}, units, NarrowMasters()));
    const auto optimizer = Must(fsdp::AdamW::Create(*shards));
    const MemoryStats memory = rank.device().memory_stats();
    Expect(memory.bytes - memory.bytes_by_purpose[static_cast<int>(Purpose::kWorkspace)] ==
           2 * 1024);
    const fsdp::Pass pass = Must(shards->Evaluate(UnitId(0), rank.stream()));
    Expect(pass.param(0).data == shards->params()[0].weights.data);
    ExpectEqual(rank.Get(pass.param(0)), Round(DType::kBF16, Counting(1024)));
  });
}

TEST_CASE("Narrow and offloaded masters are gathered and scattered as FP32") {
  const auto [ranks, replicas] = GENERATE(std::pair(3, 1), std::pair(4, 2));
  const DType masters = GENERATE(DType::kF32, DType::kBF16);
  const bool rooted = GENERATE(false, true);
  // The longer one passes in two pieces.
  const int64_t count = back_end::IsSlow() || ranks == 4 ? 500 : (1 << 20) + 500;
  const fsdp::Options options = {.master_dtype = masters,
                                 .offload = masters == DType::kF32 || rooted
                                                ? fsdp::Offload::kOptimizer
                                                : fsdp::Offload::kNone};
  const Floats given = Random(count - 7, 1);
  Floats expected = Counting(7);
  expected.insert(expected.end(), given.begin(), given.end());
  expected = Round(masters, expected);
  OnRanks(ranks, [&](Rank& rank) {
    const Toy toy(rank, Stack(1, count), options, replicas);
    const auto root = rooted ? std::optional(comm::Rank(ranks - 1)) : std::nullopt;
    const bool has_whole = !rooted || rank.index() == ranks - 1;
    const View whole = has_whole ? rank.New(DType::kF32, count) : View{};
    const View from = has_whole ? rank.Put(given) : View{};
    fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
    Must(writer.Scatter({.root = root, .offset = 7}, from));
    Must(writer.Gather({.root = root}, whole));
    Must(writer.Close());
    if (has_whole) ExpectEqual(rank.Get(whole), expected);
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    ExpectEqual(rank.Get(pass.param(0)), expected);
  });
}

// The second parameter shares a flat with the first, and in odd steps no rank uses it.
TEST_CASE("Under offload a pass sees the new masters, after unused parameters and skipped steps") {
  fsdp::UnitSpec unit = {"unit", {Vector("a", 1500), Vector("b", 70)}, 0};
  const DType wire = GENERATE(DType::kF32, DType::kF16);
  for (fsdp::ParamSpec& param : unit.params) param.dtype = wire;
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, {unit}, {.allow_unused = true, .offload = fsdp::Offload::kOptimizer});
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    for (int index = 0; index < 4; ++index) {
      fsdp::Step step = toy.Begin();
      fsdp::Pass backward = toy.Backward(step, 0);
      toy.Produce(backward, 0, index == 2 ? NAN : 1);
      if (index % 2 == 0) toy.Produce(backward, 1, 1);
      toy.Finish(step);
      if (index == 1) {
        fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
        Must(writer.Scatter({.param = 1}, rank.Put(Floats(70, -4))));
      }
      Must(optimizer->Step(rank.stream(), 2));
      const Floats a = toy.Weights(0), b = toy.Weights(1);
      ExpectClose({a[0], b[0]},
                  {index == 0  ? -1.0F
                   : index < 3 ? -3.0F
                               : -5.0F,
                   index == 0 ? -1.0F : -4.0F},
                  1e-5);
      const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
      ExpectEqual(rank.Get(pass.param(0)), Round(wire, a));
      ExpectEqual(rank.Get(pass.param(1)), Round(wire, b));
    }
  });
}

TEST_CASE("Ranks that store their masters differently are told so, and FP16 masters are refused") {
  ExpectError(fsdp::CheckOptions({.master_dtype = DType::kF16}), {"master_dtype must be"});
  OnRanks(2, [](Rank& rank) {
    ExpectError(fsdp::ShardManager::Create({&rank.ranks()}, Stack(1),
                                           rank.index() == 0 ? NarrowMasters() : fsdp::Options())
                    .status(),
                {"master_dtype"});
  });
}

}  // namespace
}  // namespace shard8::testing
