// What shard8 believes about NVIDIA's libraries.

#include "tests/cuda/contracts.h"

#include "catch2/catch_test_macros.hpp"
#include "device/cuda/cuda_device.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

TEST_CASE("cuBLASLt accepts and refuses what the table says", "[contracts]") {
  CheckCublasLtContracts();
}

TEST_CASE("A GPU's free memory falls by what is allocated on it") {
  constexpr int64_t kFloats = 16 << 20;
  const Bench bench;
  const int64_t before = Must(cuda::FreeMemoryBytes(bench.device().ordinal()));
  const Buffer buffer = Must(bench.device().Allocate(DType::kF32, kFloats, Purpose::kWorkspace));
  CHECK(Must(cuda::FreeMemoryBytes(bench.device().ordinal())) <= before - 4 * kFloats);
}

}  // namespace
}  // namespace shard8::testing
