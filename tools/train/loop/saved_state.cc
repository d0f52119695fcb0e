#include "tools/train/loop/saved_state.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "io/json.h"
#include "models/hugging_face/config.h"
#include "tools/program/installation.h"
#include "tools/train/output/run_folder.h"
#include "tools/train/output/run_record.h"

namespace shard8::train {
namespace {

using io::Member;
using nlohmann::json;

// Keys of a config that may change, since the same weights still compute the same.
constexpr std::array<std::string_view, 4> kHarmlessKeys = {
    "initializer_range", "max_position_embeddings", "bos_token_id", "eos_token_id"};

}  // namespace

json SettingsOf(const Job& job) {
  json settings = json::object();
  for (const auto& [name, value] : FactsOf(job)) settings[name] = value;
  settings.erase("--resume");
  return settings;
}

std::string StateText(const Job& job, int64_t sequences, double elapsed_s, const Health& health,
                      const std::string& record) {
  return json({{"model", json::parse(models::ConfigText(job.model.config))},
               {"tokens", sequences * job.options.seq_len},
               {"sequences", sequences},
               {"lora_scale", job.model.options.lora_scale},
               {"elapsed_s", elapsed_s},
               {"settings", SettingsOf(job)},
               {"smoothed_loss", health.smoothed},
               {"best_loss", health.best},
               {"record", record}})
      .dump();
}

// Shapes have matched already, but a config says more, such as how heads divide a matrix.
absl::Status CheckSameModel(const json& saved, const models::LlamaConfig& config,
                            std::string_view source) {
  // By way of the parser, so that a key which is younger than the checkpoint gets its default.
  const absl::StatusOr<models::LlamaConfig> parsed = models::ParseConfig(saved.dump());
  if (!parsed.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat(source, " has no usable config: ", parsed.status().message()));
  }
  const json before = json::parse(models::ConfigText(*parsed));
  const json now = json::parse(models::ConfigText(config));
  for (const json* either : {&before, &now}) {
    for (const auto& [key, value] : either->items()) {
      if (Member(before, key) == Member(now, key) || std::ranges::count(kHarmlessKeys, key) > 0) {
        continue;
      }
      return absl::FailedPreconditionError(absl::StrCat(
          source, " is of a different model: ", key, " is ", Member(before, key).dump(),
          " there and ", Member(now, key).dump(), " in --model"));
    }
  }
  return absl::OkStatus();
}

void NoteChanges(const json& saved, const Job& job, std::vector<std::string>& notes) {
  const json settings = SettingsOf(job);
  for (const auto& [name, now] : settings.items()) {
    const json& before = Member(saved, name);
    if (!before.is_string() || before == now) continue;
    if (before.get<std::string>().starts_with('{') || now.get<std::string>().starts_with('{')) {
      notes.push_back(absl::StrCat("Note: ", name, " has changed; run.json has both"));
      continue;
    }
    notes.push_back(absl::StrCat("Note: ", name, " was ", before.get<std::string>(), " and is now ",
                                 now.get<std::string>()));
  }
}

void NoteForgottenFlags(const json& record, const Options& options,
                        std::vector<std::string>& notes) {
  if (options.given.contains("config")) return;
  std::string flags;
  for (const auto& [name, value] : Member(record, "given").items()) {
    const bool is_replaced = (name == "steps" && options.given.contains("epochs")) ||
                             (name == "epochs" && options.given.contains("steps"));
    if (options.given.contains(name) || name == "out" || is_replaced) continue;
    absl::StrAppend(&flags, " --", name);
  }
  if (flags.empty()) return;
  notes.push_back(absl::StrCat("Warning: the saved run was given", flags, ", and this one is not. ",
                               "To resume with a run's own flags, pass its run.json as --config"));
}

// A checkpoint that carries none has only the folder's first phase to go by.
json RecordOf(const json& state, const std::filesystem::path& out) {
  const json& text = Member(state, "record");
  if (text.is_string()) return ParseRunRecord(text.get<std::string>(), "").value_or(json());
  json record = ReadRunRecord(out / kRunFile).value_or(json());
  if (record.is_null()) return record;
  const json first = record["phases"][0];
  for (const char* key : {"version", "given"}) record.erase(key);
  record.update(first);
  record.erase("first_step");
  return record;
}

absl::Status CheckDataIsGiven(const json& record, const Options& options, std::string_view source) {
  const json& data = Member(Member(record, "options"), "data");
  if (!options.data.empty() || !data.is_string() || data.get<std::string>().empty()) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      source, " was trained with --data=", program::ShellQuoted(data.get<std::string>()),
      "; pass that again, or the run would go on with shard8's own docs"));
}

// Adapters mean something only over their own base, and at their own scale.
absl::Status CheckSameLora(const json& state, const Job& job, std::string_view source) {
  if (!job.model.lora.has_value()) return absl::OkStatus();
  const std::string base(kBaseHashFact);
  if (Member(Member(state, "settings"), base) != Member(SettingsOf(job), base)) {
    return absl::FailedPreconditionError(absl::StrCat(
        source, " holds only adapters, which were trained on other weights than those of --model=",
        program::ShellQuoted(job.options.model), "; pass the base that the run started from"));
  }
  const json& scale = Member(state, "lora_scale");
  if (!scale.is_number() || scale.get<float>() == job.model.lora->scale()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(source, " holds adapters that were trained with --lora_alpha=",
                   scale.get<double>() * static_cast<double>(job.model.lora->rank), ", and not ",
                   job.model.lora->alpha));
}

// Flags are not restored, but what forgetting this one does could not be undone.
absl::Status CheckKeepsAsMany(const json& record, const Options& options) {
  const int keeps = options.keep_checkpoints;
  const int64_t kept =
      io::ToCount(Member(Member(record, "options"), "keep_checkpoints")).value_or(keeps);
  if (options.given.contains("keep_checkpoints") || options.given.contains("config") ||
      keeps == 0 || (kept > 0 && kept <= keeps)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the saved run had --keep_checkpoints=", kept, "; pass that again, or ",
                   "--keep_checkpoints=", keeps, " to remove all but the newest ", keeps));
}

// The library can only say that such a checkpoint lacks the base's parameters.
absl::Status WithLoraAdvice(absl::Status refusal, const Job& job,
                            const std::filesystem::path& out) {
  if (!absl::IsFailedPrecondition(refusal) || job.model.lora.has_value()) return refusal;
  const json record = ReadRunRecord(out / kRunFile).value_or(json());
  const json& given = Member(record, "given");
  if (!given.contains("lora_rank") && !given.contains("adapter")) return refusal;
  return absl::FailedPreconditionError(absl::StrCat(
      refusal.message(), ". If that run saved only LoRA's adapters, pass its --lora flags or its ",
      "--adapter again"));
}

}  // namespace shard8::train
