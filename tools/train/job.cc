#include "tools/train/job.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

// Under AddressSanitizer, GCC warns falsely about this header's own code (GCC bug 105616).
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <regex>
#pragma GCC diagnostic pop

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/threads/threads.h"
#include "models/llama_spec.h"
#include "models/safetensors.h"

namespace shard8::train {
namespace {

constexpr size_t kMaxPatternBytes = 4096;

template <typename T>
absl::StatusOr<T> ForFlag(std::string_view flag, absl::StatusOr<T> value) {
  if (value.ok()) return value;
  return absl::Status(value.status().code(),
                      absl::StrCat("--", flag, ": ", value.status().message()));
}

absl::StatusOr<Model> LoadModel(const Options& options, bool read_weights) {
  const auto with_random_weights = [&](const models::LlamaConfig& config) {
    return Model{config, models::LlamaUnits(config, PrecisionOf(options), options.seed)};
  };
  if (const auto named = models::NamedConfig(options.model)) return with_random_weights(*named);

  const std::filesystem::path path = options.model;
  std::error_code error;
  const std::filesystem::file_type type = std::filesystem::status(path, error).type();
  if (type == std::filesystem::file_type::not_found) {
    return absl::NotFoundError(absl::StrCat(
        "\"", options.model, "\" is not tiny, small or wide, and there is no such file or folder"));
  }
  const bool is_folder = type == std::filesystem::file_type::directory;
  ABSL_ASSIGN_OR_RETURN(const auto config,
                        models::ReadConfig(is_folder ? path / "config.json" : path));
  Model model = with_random_weights(config);
  if (is_folder && read_weights) {
    ABSL_RETURN_IF_ERROR(models::InitializeFromSafetensors(path, model.units));
  }
  return model;
}

absl::Status Freeze(const std::string& pattern, std::vector<fsdp::UnitSpec>& units) {
  const auto invalid = [](std::string_view problem) {
    return absl::InvalidArgumentError(absl::StrCat("--freeze ", problem));
  };
  if (pattern.size() > kMaxPatternBytes) return invalid("is longer than 4096 bytes");
  std::regex expression;
  try {
    // This extension of libstdc++ rules out back-references, and so exponential time.
    expression.assign(pattern, std::regex::ECMAScript | std::regex_constants::__polynomial);
  } catch (const std::regex_error& error) {
    return invalid(absl::StrCat("is not a valid regular expression: ", error.what()));
  }
  const auto matches = [&](const std::string& name) { return std::regex_search(name, expression); };
  if (models::Freeze(matches, units) == 0) {
    return invalid(
        absl::StrCat("matches no parameter; they have names like ", units[1].params[1].name));
  }
  return units.back().needs_backward() ? absl::OkStatus() : invalid("leaves nothing to train");
}

}  // namespace

absl::StatusOr<Model> Model::Load(const Options& options, bool read_weights) {
  ABSL_ASSIGN_OR_RETURN(Model model, ForFlag("model", LoadModel(options, read_weights)));
  ABSL_RETURN_IF_ERROR(options.freeze.empty() ? absl::OkStatus()
                                              : Freeze(options.freeze, model.units));
  for (fsdp::UnitSpec& unit : model.units) {
    if (!options.reshard_after_forward) unit.reshard_after_forward = false;
  }
  return model;
}

absl::StatusOr<Job> Job::Load(const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options, comm::threads::kMaxRanks));
  ABSL_ASSIGN_OR_RETURN(Model model, Model::Load(options, /*read_weights=*/true));
  const int64_t vocab_size = model.config.vocab_size;
  ABSL_ASSIGN_OR_RETURN(
      Dataset data,
      ForFlag("data", options.data.empty()
                          ? Dataset::Create("the built-in text", std::string(options.default_text),
                                            options.seq_len, vocab_size)
                          : Dataset::Read(options.data, options.seq_len, vocab_size)));
  Job job = {options, model.config, std::move(model.units), std::move(data)};
  if (!options.val_data.empty()) {
    ABSL_ASSIGN_OR_RETURN(
        job.val_data,
        ForFlag("val_data", Dataset::Read(options.val_data, options.seq_len, vocab_size)));
  }
  job.options.threads = ThreadsOf(options);
  return job;
}

}  // namespace shard8::train
