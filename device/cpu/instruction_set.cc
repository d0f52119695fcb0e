#include "device/cpu/instruction_set.h"

#include <cstdlib>
#include <string_view>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "device/cpu/convert.h"
#include "hwy/targets.h"

namespace shard8::cpu {
namespace {

constinit Bf16Unit bf16_unit;

// A Xeon's run at half the rate of its FP32 multiply-adds, and a Zen's at twice.
bool HasFastDotProducts() {
#if HWY_ARCH_X86_64
  return HasDotProducts() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

absl::Status Choose(std::string_view limit) {
  if (limit == "avx2") {
    hwy::DisableTargets(HWY_AVX2 - 1);  // Better sets have lower bits.
  } else if (limit == "avx512_bf16") {
    bf16_unit = {.dot_products = HasDotProducts()};
  } else if (limit == "amx" || limit.empty()) {
    if (VectorTarget() == HWY_AVX3) bf16_unit = {HasFastDotProducts(), FindAmx()};
  } else if (limit != "avx512") {
    return absl::InvalidArgumentError(absl::StrFormat(
        "SHARD8_MAX_CPU_ISA must be avx2, avx512, avx512_bf16 or amx, not \"%s\"", limit));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ChooseInstructionSet() {
  static const absl::NoDestructor<absl::Status> kChosen([] {
    const char* limit = std::getenv("SHARD8_MAX_CPU_ISA");
    return Choose(limit == nullptr ? "" : limit);
  }());
  return *kChosen;
}

Bf16Unit ChosenBf16Unit() { return bf16_unit; }

bool HasDotProducts() {
#if HWY_ARCH_X86_64
  __builtin_cpu_init();
  return VectorTarget() == HWY_AVX3 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void SetBf16UnitForTest(Bf16Unit unit) { bf16_unit = unit; }

std::string InstructionSetName() {
  const int64_t target = VectorTarget();
  const char* unit = bf16_unit.dot_products ? " with BF16" : "";
  return absl::StrCat(target == HWY_AVX3 ? "AVX-512" : hwy::TargetName(target),
                      bf16_unit.tiles != nullptr ? " with AMX" : unit);
}

}  // namespace shard8::cpu
