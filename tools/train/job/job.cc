#include "tools/train/job/job.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/weights.h"
#include "pipeline/csv.h"
#include "tools/program/installation.h"
#include "tools/train/job/pattern.h"

namespace shard8::train {
namespace {

template <typename T>
absl::StatusOr<T> ForFlag(std::string_view flag, absl::StatusOr<T> value) {
  if (value.ok()) return value;
  return Within(absl::StrCat("--", flag), value.status());
}

absl::StatusOr<Model> LoadModel(const InputOptions& options, models::Precision precision,
                                bool read_weights) {
  const auto with_random_weights = [&](const models::LlamaConfig& config) {
    return Model{{config, models::LlamaUnits(config, precision, options.seed)}};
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
  const absl::StatusOr<Pattern> matches = CompilePattern(pattern);
  if (!matches.ok()) return invalid(matches.status().message());
  if (models::Freeze(*matches, units) == 0) {
    return invalid(
        absl::StrCat("matches no parameter; they have names like ", units[1].params[1].name));
  }
  return units.back().needs_backward() ? absl::OkStatus() : invalid("leaves nothing to train");
}

absl::StatusOr<models::LlamaPipeline> LoadPipeline(const Options& options, const Model& model) {
  const auto rounds = static_cast<int>(RoundsOf(options));
  ABSL_ASSIGN_OR_RETURN(
      pipeline::CheckedSchedule schedule,
      pipeline::LoadCheckedSchedule(ScheduleOf(options), options.pipeline_ranks, rounds));
  const pipeline::Shape& shape = schedule.shape();
  const int64_t rows = std::ssize(schedule.written().ranks);
  if (rows != options.pipeline_ranks) {
    return absl::InvalidArgumentError(absl::StrCat(options.schedule, " has ", rows,
                                                   " rows, so it needs --pipeline_ranks=", rows));
  }
  if (shape.microbatches != rounds) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.schedule, " has ", shape.microbatches,
        " microbatches for each pipeline, but a step has ", rounds, "; pass --global_batch=",
        shape.microbatches * options.microbatch_size * DataRanksOf(options)));
  }
  ABSL_ASSIGN_OR_RETURN(auto stages,
                        models::LlamaStages(model.config, model.units, model.options,
                                            static_cast<int>(shape.rank_of_stage.size())));
  for (pipeline::StageSpec& stage : stages) {
    stage.reduce_every_microbatch = options.reduce == "every_microbatch";
  }
  return models::LlamaPipeline{std::move(schedule), std::move(stages)};
}

models::AttentionChoice AttentionOf(const KernelOptions& options) {
  using enum models::AttentionChoice;
  if (options.attention == "auto") return kAuto;
  return options.attention == "cudnn" ? kCudnn : kTiled;
}

bool HasTokenizer(const std::string& model) {
  if (models::NamedConfig(model)) return false;
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::path(model) / name, ignored);
  };
  return has("tokenizer.json") || has("tokenizer.model") || has("tokenizer_config.json") ||
         has("vocab.json");
}

// An empty `path` means the built-in text.
absl::StatusOr<Dataset> LoadData(std::string_view flag, const std::string& path,
                                 const Options& options, int64_t vocab_size) {
  const std::string name = path.empty() ? "the built-in text" : path;
  ABSL_ASSIGN_OR_RETURN(const bool is_text, path.empty() ? true : Dataset::IsText(path));
  if (is_text && HasTokenizer(options.model)) {
    return absl::InvalidArgumentError(absl::StrCat(
        name, " is raw text, but the model has its own tokenizer. Make token shards with\n", "  ",
        program::CommandFor("tokenize"), " --model=", program::ShellQuoted(options.model),
        " --out=", flag, "_tokens ", path.empty() ? "TEXT_FILE" : program::ShellQuoted(path),
        "\nand pass --", flag, "=", flag, "_tokens"));
  }
  if (!path.empty()) return Dataset::Read(path, options.seq_len, vocab_size);
  return Dataset::Create(name, std::string(options.default_text), options.seq_len, vocab_size);
}

// That the files which a replay's flags name are still what the recorded run had.
absl::Status CheckReplay(const Job& job) {
  const Options& options = job.options;
  const auto changed = [](std::string_view flag, std::string_view path) {
    return absl::FailedPreconditionError(
        absl::StrCat("--config: ", path, " has changed since the recorded run; to use it anyway, ",
                     "pass --", flag, "=", program::ShellQuoted(path)));
  };
  if (!options.replay.model.empty()) {
    ABSL_ASSIGN_OR_RETURN(const auto recorded,
                          ForFlag("config", models::ParseConfig(options.replay.model)));
    if (models::ConfigText(recorded) != models::ConfigText(job.model.config)) {
      return changed("model", options.model);
    }
  }
  if (const std::string& hash = options.replay.val_data_hash;
      job.val_data.has_value() && !hash.empty() && hash != job.val_data->Hash()) {
    return changed("val_data", options.val_data);
  }
  const bool has_other_file = !options.data.empty() && job.ReplaysOtherData();
  return has_other_file ? changed("data", options.data) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> Model::Load(const Options& options, bool read_weights) {
  ABSL_ASSIGN_OR_RETURN(Model model,
                        ForFlag("model", LoadModel(options, PrecisionOf(options), read_weights)));
  ABSL_RETURN_IF_ERROR(options.freeze.empty() ? absl::OkStatus()
                                              : Freeze(options.freeze, model.units));
  ABSL_ASSIGN_OR_RETURN(
      model.fp8, ConfigureFp8({options, options.replay.fp8, options.custom_recipe}, model.units));
  model.options = {.max_sequences = options.microbatch_size,
                   .max_length = options.seq_len,
                   .recompute = options.recompute,
                   .threads = ThreadsOf(options),
                   .attention = AttentionOf(options),
                   .deterministic = options.reproducible};
  ABSL_RETURN_IF_ERROR(models::CheckBatchSize(model.options));
  for (fsdp::UnitSpec& unit : model.units) {
    if (!options.reshard_after_forward) unit.reshard_after_forward = false;
  }
  if (IsPipelined(options)) {
    ABSL_ASSIGN_OR_RETURN(model.pipeline, ForFlag("schedule", LoadPipeline(options, model)));
  }
  return model;
}

absl::StatusOr<Job> Job::Load(const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(Model model, Model::Load(options, /*read_weights=*/true));
  const int64_t vocab_size = model.config.vocab_size;
  const auto load = [&](std::string_view flag, const std::string& path) {
    return ForFlag(flag, LoadData(flag, path, options, vocab_size));
  };
  ABSL_ASSIGN_OR_RETURN(Dataset data, load("data", options.data));
  Job job = {options, std::move(model), std::move(data)};
  if (!options.val_data.empty()) {
    ABSL_ASSIGN_OR_RETURN(job.val_data, load("val_data", options.val_data));
  }
  job.options.threads = ThreadsOf(options);
  ABSL_RETURN_IF_ERROR(CheckReplay(job));
  return job;
}

}  // namespace shard8::train
