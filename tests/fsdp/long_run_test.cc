#include <malloc.h>

#include "catch2/catch_test_macros.hpp"
#include "fsdp/adamw.h"
#include "tests/fsdp/toy.h"

// A sanitizer replaces malloc, and then keeps the count.
// NOLINTNEXTLINE(clang-diagnostic-reserved-identifier)
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace shard8::testing {
namespace {

size_t HeapBytes() {
  if (__sanitizer_get_current_allocated_bytes != nullptr) {
    return __sanitizer_get_current_allocated_bytes();
  }
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST_CASE("After 50,000 steps, host and device memory are what they were after 1,000") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(2), {.allow_unused = true});
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    size_t heap = 0;
    int64_t allocations = 0;
    for (int index = 0; index < Trials(50'000); ++index) {
      if (index == 1000) {  // The ring of recent collectives is full by then.
        heap = HeapBytes();
        allocations = rank.device().memory_stats().allocations;
      }
      fsdp::Step step = toy.Begin();
      for (const int unit : {0, 0, 1}) toy.Forward(step, unit);
      for (const int unit : {1, 0}) {
        fsdp::Pass pass = toy.Backward(step, unit);
        Must(rank.stream().Copy(pass.param(0), pass.grad(0).view));
        Must(pass.GradReady(0));
      }
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), 1e-3));
    }
    Expect(heap > 0 && HeapBytes() < heap + Trials(10'000));  // A byte a step would show.
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

}  // namespace
}  // namespace shard8::testing
