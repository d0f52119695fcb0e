#include "tools/train/job/job.h"

#include <algorithm>
#include <filesystem>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "device/within.h"
#include "io/input_file.h"
#include "models/hugging_face/adapter.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/weights.h"
#include "pipeline/csv.h"
#include "tools/program/installation.h"
#include "tools/train/job/pattern.h"
#include "tools/train/job/tokenizer.h"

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
  if (io::Exists(path / models::kAdapterConfigFile) && !io::Exists(path / "config.json")) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.model, " holds an adapter; pass it as --adapter, and its base as --model"));
  }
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
  return absl::OkStatus();
}

// Of some values from the middle of each parameter, so that a large model takes no longer.
absl::StatusOr<std::string> HashOfWeights(absl::Span<const fsdp::UnitSpec> units) {
  absl::crc32c_t crc{0};
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      const int64_t count = param.shape[0] * (param.shape.size() == 2 ? param.shape[1] : 1);
      std::vector<float> values(std::min<int64_t>(count, 4096));
      ABSL_RETURN_IF_ERROR(param.init((count - std::ssize(values)) / 2, absl::MakeSpan(values)));
      crc = absl::ExtendCrc32c(
          crc, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
    }
  }
  return absl::StrFormat("crc32c-sampled:%08x", static_cast<uint32_t>(crc));
}

absl::StatusOr<models::Lora> AddAdapters(const Options& options,
                                         std::vector<fsdp::UnitSpec>& units) {
  if (!options.adapter.empty()) {
    return ForFlag("adapter", models::AddAdaptersFrom(options.adapter, units));
  }
  std::vector<std::string> targets =
      absl::StrSplit(options.lora_targets, absl::ByAnyChar(", "), absl::SkipEmpty());
  if (targets.empty()) targets = {"all-linear"};
  models::Lora lora = {options.lora_rank, options.lora_alpha.value_or(options.lora_rank)};
  ABSL_ASSIGN_OR_RETURN(lora.layers, ForFlag("lora_targets", models::FindLayers(units, targets)));
  models::AddAdapters(lora, options.seed, units);
  return lora;
}

// Adds any adapters, and freezes all that the run does not train.
absl::Status ChooseWhatTrains(const Options& options, Model& model) {
  if (UsesLora(options)) {
    ABSL_ASSIGN_OR_RETURN(model.base_hash, ForFlag("model", HashOfWeights(model.units)));
    ABSL_ASSIGN_OR_RETURN(model.lora, AddAdapters(options, model.units));
  }
  ABSL_RETURN_IF_ERROR(options.freeze.empty() ? absl::OkStatus()
                                              : Freeze(options.freeze, model.units));
  const auto is_frozen = [&](const std::string& name) {
    return !Trains(options) || (model.lora.has_value() && !models::IsAdapter(name));
  };
  models::Freeze(is_frozen, model.units);
  // A new B is zero, and until it changes A has no gradient.
  const auto learns = [&](const fsdp::ParamSpec& param) {
    return param.trainable && (options.lora_rank == 0 || param.name.ends_with(models::kLoraB));
  };
  const auto has_such = [&](const auto& unit) { return std::ranges::any_of(unit.params, learns); };
  if (!Trains(options) || std::ranges::any_of(model.units, has_such)) return absl::OkStatus();
  return absl::InvalidArgumentError("--freeze leaves nothing to train");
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

absl::StatusOr<std::vector<uint32_t>> LoadPrompt(const Job& job) {
  constexpr size_t kMaxBytes = 16 << 10;
  const auto& [model, text] = std::tie(job.options.model, job.options.prompt);
  if (text.size() > kMaxBytes) {
    return absl::InvalidArgumentError(absl::StrCat("it may have up to ", kMaxBytes, " bytes"));
  }
  std::vector<uint32_t> tokens;
  if (HasTokenizer(model)) {
    ABSL_ASSIGN_OR_RETURN(tokens, Encode(model, text, job.sampled().is_chat()));
  } else if (job.sampled().is_text()) {
    for (const char byte : text) tokens.push_back(static_cast<uint8_t>(byte));
  } else {
    return absl::InvalidArgumentError("the data is token shards, but --model has no tokenizer");
  }
  if (std::ranges::max(tokens) < job.model.config.vocab_size) return tokens;
  return absl::InvalidArgumentError(
      absl::StrCat("it has token ", std::ranges::max(tokens), ", beyond the model's vocabulary"));
}

// That an evaluation has a loss to give.
absl::Status CheckHasTargets(const Job& job) {
  const Dataset& data = job.held_out();
  const int64_t sequences = std::min(data.sequences(), EvalSequencesOf(job.options));
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count, data.CountTargets(sequence));
    if (count > 0) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("none of the first ", sequences,
                                                 " conversations to evaluate on reaches an ",
                                                 "answer; raise --seq_len or --eval_sequences"));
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
  ABSL_RETURN_IF_ERROR(ChooseWhatTrains(options, model));
  ABSL_ASSIGN_OR_RETURN(
      model.fp8, ConfigureFp8({options, options.replay.fp8, options.custom_recipe}, model.units));
  model.options = {.max_sequences = options.microbatch_size,
                   .max_length = options.seq_len,
                   // Without a backward pass, it just lets the blocks share their activations.
                   .recompute = options.recompute || !Trains(options),
                   .threads = ThreadsOf(options),
                   .attention = AttentionOf(options),
                   .deterministic = options.reproducible,
                   .lora_scale = model.lora ? model.lora->scale() : 1};
  ABSL_RETURN_IF_ERROR(models::CheckBatchSize(model.config, model.options));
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
  Job job = {options, std::move(model)};
  const bool reads_data = Trains(options) || options.eval_only || !options.prompt.empty();
  if (Trains(options) || (reads_data && options.val_data.empty())) {
    ABSL_ASSIGN_OR_RETURN(job.data, load("data", options.data));
  }
  if (reads_data && !options.val_data.empty()) {
    ABSL_ASSIGN_OR_RETURN(job.val_data, load("val_data", options.val_data));
  }
  if (job.val_data.has_value() || options.eval_only) {
    ABSL_RETURN_IF_ERROR(CheckHasTargets(job));
  }
  if (Trains(options) && options.epochs.has_value()) {
    ABSL_ASSIGN_OR_RETURN(job.options.steps, StepsForEpochs(options, job.data.sequences()));
    if (options.given.contains("steps") && options.steps != job.options.steps) {
      return absl::InvalidArgumentError(absl::StrCat("--epochs makes ", job.options.steps,
                                                     " steps; give that or --steps, and not both"));
    }
  }
  job.options.threads = ThreadsOf(options);
  ABSL_RETURN_IF_ERROR(CheckReplay(job));
  if (!options.prompt.empty()) {
    ABSL_ASSIGN_OR_RETURN(job.prompt, ForFlag("prompt", LoadPrompt(job)));
  }
  return job;
}

}  // namespace shard8::train
