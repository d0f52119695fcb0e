#include "device/device.h"

#include <array>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "catch2/catch_test_macros.hpp"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// Programs may hold the released method by its address.
static_assert(std::is_invocable_v<decltype(&Device::AllocateHost), Device&, DType, int64_t>);

TEST_CASE("Buffers are aligned, and counted by purpose until released") {
  const Bench bench;
  Device& device = bench.device();
  const MemoryStats before = device.memory_stats();
  {
    const Buffer buffer = Must(device.Allocate(DType::kBF16, 129, Purpose::kOptimizerState));
    CHECK(reinterpret_cast<uintptr_t>(buffer.view().data) % kAlignment == 0);
    CHECK(device.memory_stats().bytes_by_purpose[static_cast<int>(Purpose::kOptimizerState)] ==
          512);
  }
  CHECK(device.memory_stats().bytes == before.bytes);
  CHECK(device.memory_stats().peak_bytes == before.bytes + 512);
  CHECK(device.memory_stats().allocations == before.allocations + 1);
  ExpectError(device.Allocate(DType::kF32, -1, Purpose::kActivations).status(), {"-1"});
}

TEST_CASE("An event orders a copy on one stream before work on another") {
  Bench bench;
  const Floats values = Random(300'001, 1);
  const View source = bench.Put(values);
  const View middle = bench.New(DType::kF32, source.count);
  const View end = bench.New(DType::kF32, source.count);
  const auto other = Must(bench.device().CreateStream());
  const auto copied = Must(bench.device().CreateEvent());
  Must(other->Copy(source, middle));
  Must(other->Record(*copied));
  Must(bench.stream().WaitFor(*copied));
  Must(bench.stream().Copy(middle, end));
  Must(bench.stream().Zero(end.Slice(5, 2)));
  Floats expected = values;
  expected[5] = expected[6] = 0;
  ExpectEqual(bench.Get(end), expected);
  ExpectError(bench.stream().Copy(source, end.First(3)), {"1200004 bytes into 12"});
}

TEST_CASE("Null memory is refused") {
  Bench bench;
  const View real = bench.New(DType::kF32, 2);
  const View null = {nullptr, DType::kF32, 2};
  ExpectError(bench.stream().Copy(real, null), {"2 elements is null"});
  ExpectError(bench.stream().Copy(null, real), {"2 elements is null"});
  ExpectError(bench.stream().Zero(null), {"2 elements is null"});
  ExpectError(bench.stream().Upload(nullptr, real), {"from null"});
  ExpectError(bench.stream().Download(real, nullptr), {"to null"});
}

TEST_CASE("An allocator's null or misaligned memory is refused") {
  struct Lender final : Allocator {
    absl::StatusOr<void*> Allocate(int64_t /*bytes*/) override { return lent; }
    void Free(void* /*data*/, int64_t /*bytes*/) override { lent = nullptr; }
    void* lent = nullptr;
  };
  alignas(kAlignment) std::array<char, 2> memory = {};
  const auto lender = std::make_shared<Lender>();
  lender->lent = &memory[1];
  MemoryAccount account(lender, 0);
  ExpectError(account.Allocate(DType::kU8, 1, Purpose::kWorkspace).status(), {"not aligned"});
  ExpectError(account.Allocate(DType::kU8, 1, Purpose::kWorkspace).status(), {"returned null"});
  CHECK(account.stats().allocations == 0);
}

TEST_CASE("Scratch memory stops growing") {
  const Bench bench;
  Must(bench.stream().Scratch(DType::kF32, 1000));
  const int64_t allocations = bench.device().memory_stats().allocations;
  CHECK(Must(bench.stream().Scratch(DType::kBF16, 2000)).count == 2000);
  CHECK(bench.device().memory_stats().allocations == allocations);
}

}  // namespace
}  // namespace shard8::testing
