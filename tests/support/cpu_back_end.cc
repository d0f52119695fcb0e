#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "catch2/reporters/catch_reporter_event_listener.hpp"
#include "catch2/reporters/catch_reporter_registrars.hpp"
#include "comm/threads/threads.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/instruction_set.h"
#include "device/cpu/targets.h"
#include "tests/support/amx_model.h"
#include "tests/support/back_end.h"
#include "tests/support/expect.h"
// Highway comes after the choice of targets.
#include "hwy/targets.h"

namespace shard8::testing::back_end {
namespace {

int threads = 1;

// New memory reads as NaN in every float type, so that an element nobody wrote shows.
class PoisoningAllocator final : public Allocator {
 public:
  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    return std::memset(std::aligned_alloc(kAlignment, bytes), 0xFF, bytes);
  }
  void Free(void* data, int64_t /*bytes*/) override { std::free(data); }
};

struct Variant {
  int64_t target = 0;  // Highway's. Zero allows all.
  cpu::Bf16Unit unit;

  void Choose() const {
    hwy::SetSupportedTargetsForTest(target);
    cpu::SetBf16UnitForTest(unit);
  }
};

// What a program gets on this machine.
Variant Native() {
  Must(cpu::ChooseInstructionSet());
  static const Variant kNative = {0, cpu::ChosenBf16Unit()};
  return kNative;
}

// Each instruction set that the machine has, and a stand-in for each BF16 unit.
std::vector<Variant> AllVariants() {
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  std::vector<Variant> variants(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) variants[i].target = targets[i];
  const int64_t best = targets.front();
  variants.push_back({best, {.tiles = MultiplyLikeAmx}});
  if (Native().unit.tiles != nullptr) variants.push_back(Native());
  // Only AVX-512's kernels use the instruction. The others compute its result.
  const bool plain_avx512 = best == HWY_AVX3 && !cpu::HasDotProducts();
  variants.push_back({plain_avx512 ? targets.at(1) : best, {.dot_products = true}});
  return variants;
}

class VariantReset final : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCasePartialStarting(const Catch::TestCaseInfo& /*info*/, uint64_t /*part*/) override {
    Native().Choose();
    threads = 1;
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(VariantReset)

std::string_view DeviceFlag() { return "cpu"; }

bool IsMpi() { return false; }

bool IsSlow() { return kSanitized; }

double Fp8SumTolerance(int64_t /*k*/) { return 2e-6; }

bool HasExactFp8Sums() { return true; }

absl::Duration ShortTimeout() { return absl::Milliseconds(50); }

bool ComparesCalls(int /*ranks*/) { return true; }

void RepeatForEachVariant() {
  static const std::vector<Variant> kVariants = AllVariants();
  const size_t index = GENERATE(range(size_t{0}, kVariants.size()));
  kVariants[index].Choose();
  threads = index == 0 || kVariants[index].unit.tiles != nullptr ? 3 : 1;
}

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int /*rank*/, int /*ranks*/) {
  return cpu::CreateDevice(
      {.threads = threads, .allocator = std::make_shared<PoisoningAllocator>()});
}

absl::StatusOr<std::vector<std::unique_ptr<comm::Communicator>>> Connect(
    absl::Span<Device* const> devices, const comm::Options& options) {
  return comm::threads::CreateCommunicators(devices, options);
}

}  // namespace shard8::testing::back_end

// Threads share an error by a reference count, whose atomic decrement is in the packaged Abseil.
// ThreadSanitizer cannot see it there, and would take the last owner's `delete` for a race.
// Where the function is inlined, its frame has only the short name.
// NOLINTNEXTLINE(clang-diagnostic-reserved-identifier)
extern "C" const char* __tsan_default_suppressions() {
  return "race:absl::*::Status*::Unref\nrace:^Unref$\n";
}
