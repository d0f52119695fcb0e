#ifndef SHARD8_TOOLS_TRAIN_FP8_CONFIG_H_
#define SHARD8_TOOLS_TRAIN_FP8_CONFIG_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/spec.h"
#include "tools/train/options.h"

namespace shard8::train {

// What the flags and `--fp8_config` come to together.
struct Fp8Config {
  // The values of the flags, whether given, in the file or by default. None if the roles differ.
  std::string recipe = "delayed";
  std::optional<int> history = fp8::ScaleOptions().history;
  std::optional<int> margin = 0;
  // For run.json: every option, in the file's format.
  std::string json = "null";
  std::string
      note;  // About options that change nothing. A sweep may pass those, so they are no error.
};

// A linear layer's name, from its weight's.
std::string_view LayerOf(std::string_view weight);

// Gives each linear layer of a Llama in FP8 its recipe, or takes it out of FP8. docs/fp8.md
// specifies the file.
absl::StatusOr<Fp8Config> ConfigureFp8(const Options& options, std::vector<fsdp::UnitSpec>& units);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_FP8_CONFIG_H_
