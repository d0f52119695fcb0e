#include <cstdint>

#include "catch2/catch_test_macros.hpp"
#include "device/cpu/cpu_device.h"
#include "tests/fp8/quantized.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

TEST_CASE("A pass whose cast ran out of memory casts again when it is retried") {
  constexpr int64_t kLimit = 1 << 20;
  const auto device = Must(cpu::CreateDevice({.memory_limit = kLimit}));
  const auto ranks = Must(back_end::Connect({device.get()}, {}));
  Rank rank(*ranks[0]);
  const Floats values = Round(DType::kBF16, Uneven(32, 32, 1));
  fsdp::ParamSpec weight = RandomMatrix("w", 32, 32);
  weight.init = From(values);
  weight.dtype = DType::kE4M3;
  // Its cast takes scratch memory, of which a new stream has none.
  weight.recipe = {.scaling = fp8::Scaling::kBlockwise, .keep_bf16 = true};
  const Bench other(*device);
  const Toy toy(rank, {{"unit", {weight}}});
  {
    const Buffer rest = Must(
        device->Allocate(DType::kU8, kLimit - device->memory_stats().bytes, Purpose::kActivations));
    ExpectError(toy.shards().Evaluate(UnitId(0), other.stream()).status(), {"out of memory"});
  }
  const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), other.stream()));
  ExpectCast(other, pass.fp8_weight(0).tensor, values, weight.recipe.scaling, fp8::Role::kWeight);
}

}  // namespace
}  // namespace shard8::testing
