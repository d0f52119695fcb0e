#ifndef SHARD8_TOOLS_TRAIN_JOB_FP8_CONFIG_H_
#define SHARD8_TOOLS_TRAIN_JOB_FP8_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/llama_spec.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct RecipeOptions : PrecisionOptions {
  std::string replayed;  // A recorded run's recipe as JSON, in place of the file `fp8_config`.
  std::shared_ptr<const fp8::CustomRecipe> custom_recipe;
};

// What the flags and `--fp8_config` come to together.
struct Fp8Config {
  // The recipe phase of a step, which counts from 1.
  int PhaseOf(int64_t step) const;

  // The values of the flags, whether given, in the file or by default. None if the roles differ.
  std::string recipe = "delayed";
  std::optional<int> history = fp8::ScaleOptions().history;
  std::optional<int> margin = 0;
  // For run.json: every option, in the file's format.
  std::string json = "null";
  // About options that change nothing. A sweep may pass those, so they are no error.
  std::string note;
  std::vector<int64_t> first_steps;  // Of the recipe phases from 1 on.
};

models::Precision PrecisionOf(const PrecisionOptions& options);

// Gives each linear layer of a Llama in FP8 its recipes, or takes it out of FP8. docs/fp8.md
// specifies the file.
absl::StatusOr<Fp8Config> ConfigureFp8(const RecipeOptions& options,
                                       std::vector<fsdp::UnitSpec>& units);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_FP8_CONFIG_H_
