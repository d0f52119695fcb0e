#include "fsdp/options.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace shard8::fsdp {

absl::Status CheckOptions(const Options& options, int replicas) {
  constexpr int kMaxDepth = 4096;
  constexpr int kMaxHeld = 1 << 20;
  if (options.prefetch_depth < 0 || options.prefetch_depth > kMaxDepth ||
      options.max_open_passes < 1 || options.max_open_passes > kMaxDepth) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "prefetch_depth must be from 0, and max_open_passes from 1, to %d; they are %d and %d",
        kMaxDepth, options.prefetch_depth, options.max_open_passes));
  }
  if (options.max_held_units < 0 || options.max_held_units > kMaxHeld) {
    return absl::InvalidArgumentError(absl::StrFormat("max_held_units must be from 0 to %d, not %d",
                                                      kMaxHeld, options.max_held_units));
  }
  if (options.accumulate_dtype != DType::kF32 && options.accumulate_dtype != DType::kBF16) {
    return absl::InvalidArgumentError(
        "accumulate_dtype must be fp32 or bf16; undivided sums would overflow fp16");
  }
  if (!IsWideFloat(options.reduce_dtype)) {
    return absl::InvalidArgumentError("reduce_dtype must be fp32, bf16 or fp16");
  }
  if (options.master_dtype != DType::kF32 && options.master_dtype != DType::kBF16) {
    return absl::InvalidArgumentError("master_dtype must be fp32 or bf16");
  }
  for (const auto& [regroups, name] :
       {std::pair<bool, std::string_view>(replicas > 1, "replicas"),
        {options.reduce != Reduce::kEveryMicrobatch, "reduction once per step"},
        {options.reduce_dtype != DType::kF32, "a compressed reduce_dtype"},
        {options.reduce_hook != nullptr, "a reduce_hook"}}) {
    if (!options.reproducible || !regroups) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "reproducible mode refuses %s, which would regroup the sum of the gradients", name));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
