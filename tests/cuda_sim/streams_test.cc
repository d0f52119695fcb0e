// A caller may use a different stream for each pass, write and step. Each test holds one stream
// back, so that a wait which is missing gives a wrong result.

#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "device/cuda/cuda_device.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fsdp/toy.h"

namespace shard8::testing {
namespace {

// Pauses a stream, and resumes it once the others have had time to overtake it.
class HeldBack {
 public:
  explicit HeldBack(Stream& stream) : stream_(stream), clock_(stream.device()) {
    sim::SetPaused(cuda::NativeStream(stream_), true);
    tick_ = clock_.New(DType::kF32, 1);  // This waits, and so would let the stream run.
  }

  ~HeldBack() {
    for (int i = 0; i < 2000; ++i) clock_.stream().Zero(tick_).IgnoreError();
    clock_.stream().Synchronize().IgnoreError();
    sim::SetPaused(cuda::NativeStream(stream_), false);
  }

 private:
  Stream& stream_;
  Bench clock_;
  View tick_;
};

// One FP8 weight of 16x16 ones.
std::vector<fsdp::UnitSpec> Fp8Ones() {
  return {{"unit", {{"w", {16, 16}, DType::kE4M3, true, 0, 1, fsdp::Constant(1)}}, 0}};
}

TEST_CASE("A backward pass waits for a transpose that another stream makes") {
  OnRanks(1, [](Rank& rank) {
    Bench other(rank.device());
    const View seen = other.New(DType::kE4M3, 256);
    const Toy toy(rank, Fp8Ones(), {.max_open_passes = 2, .allow_unused = true});
    fsdp::Step step = toy.Begin(2);
    {
      const HeldBack held(rank.stream());
      const fsdp::Pass first = toy.Backward(step, 0);
      const fsdp::Pass second = Must(step.Backward(UnitId(0), step.microbatch(1), other.stream()));
      Must(other.stream().Copy(second.fp8_weight(0).tensor.transposed, seen));
    }
    toy.Finish(step);
    ExpectEqual(other.Get(seen), Floats(256, 448));
  });
}

TEST_CASE("A write waits for a gather that only another rank reads") {
  OnRanks(2, [](Rank& rank) {
    const Bench gathers(rank.device());
    const Toy toy(rank, Stack(1, 1024), {.gather_stream = &gathers.stream()});
    const View seen = rank.New(DType::kF32, 1024);
    // The first gather also queues the casts, which a write waits for in any case.
    Must(Must(toy.shards().Evaluate(UnitId(0), rank.stream())).Close());
    Must(rank.ranks().Await(rank.stream()));
    {
      const HeldBack held(gathers.stream());
      Must(toy.shards().Unshard(UnitId(0)));
      if (rank.index() == 1) {
        const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
        Must(rank.stream().Copy(pass.param(0), seen));
      }
      const fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
      Must(rank.stream().Zero(toy.shards().params()[0].weights));
    }
    Must(rank.ranks().Await(rank.stream()));
    if (rank.index() == 1) ExpectEqual(rank.Get(seen), Counting(1024));
  });
}

TEST_CASE("A weight keeps its scale until a closed pass on another stream has read it") {
  OnRanks(1, [](Rank& rank) {
    Bench reader(rank.device());
    const View twos = rank.Put(Floats(256, 2));
    const View before = reader.New(DType::kU8, sizeof(fp8::TensorState));
    const View after = rank.New(DType::kU8, sizeof(fp8::TensorState));
    const Toy toy(rank, Fp8Ones());
    const auto copy_state = [&](Stream& stream, View to) {
      const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), stream));
      Must(stream.Copy({pass.fp8_weight(0).tensor.state, DType::kU8, to.count}, to));
    };
    {
      const HeldBack held(reader.stream());
      copy_state(reader.stream(), before);
      {
        const fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
        Must(rank.stream().Copy(twos, toy.shards().params()[0].weights));
      }
      copy_state(rank.stream(), after);
    }
    Expect(reader.GetRaw<fp8::TensorState>(before)[0].scale == 448);
    Expect(rank.GetRaw<fp8::TensorState>(after)[0].scale == 224);
  });
}

// A step with fewer contributions than planned rescales its gradients after its last wait. The unit
// stays gathered, so no gather orders the next step after that.
TEST_CASE("A reduction waits for the last step's rescaling on another stream") {
  OnRanks(1, [](Rank& rank) {
    const Bench finisher(rank.device());
    std::vector<fsdp::UnitSpec> units = Stack(1);
    units[0].reshard_after_forward = units[0].reshard_after_backward = false;
    const Toy toy(rank, units);
    fsdp::Step first = toy.Begin(2);
    toy.RunRound(first, 0, 1);
    Must(first.Idle(rank.stream()));
    Expect(Must(first.Finish(finisher.stream())).contributions == 1);
    fsdp::Step second = toy.Begin();
    {
      const HeldBack held(finisher.stream());
      toy.RunRound(second, 0, 5);
    }
    toy.Finish(second);
    ExpectEqual(toy.Gradient(0), Floats(3, 5));
  });
}

}  // namespace
}  // namespace shard8::testing
