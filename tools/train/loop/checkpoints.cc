#include "tools/train/loop/checkpoints.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "fsdp/checkpoint/folder.h"
#include "io/json.h"
#include "io/output_file.h"
#include "models/hugging_face/config.h"
#include "nlohmann/json.hpp"
#include "tools/program/installation.h"
#include "tools/train/output/run_record.h"

namespace shard8::train {
namespace {

using io::Member;
using nlohmann::json;

// Keys of a config that may change, since the same weights still compute the same.
constexpr std::array<std::string_view, 4> kHarmlessKeys = {
    "initializer_range", "max_position_embeddings", "bos_token_id", "eos_token_id"};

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

std::string DamageNote(const absl::Status& damage) {
  return absl::StrCat("Warning: passing over a damaged checkpoint: ", damage.message());
}

}  // namespace

bool RefusesWeights(const absl::Status& status) { return TagOf(status) == fsdp::kNotFiniteTag; }

absl::StatusOr<std::unique_ptr<Checkpoints>> Checkpoints::Create(
    const Job& job, comm::Communicator& ranks, RankTrainer& trainer, Health& health,
    const std::filesystem::path& out, Say say) {
  std::unique_ptr<Checkpoints> checkpoints(
      new Checkpoints(job, ranks, trainer, health, out / kCheckpointsFolder, std::move(say)));
  ABSL_ASSIGN_OR_RETURN(
      checkpoints->checkpointer_,
      fsdp::Checkpointer::Create(ranks, {checkpoints->folder_, job.options.keep_checkpoints}));
  return checkpoints;
}

std::string Checkpoints::NameOf(int64_t step) const {
  return absl::StrCat("the checkpoint of step ", step, " in ", folder_.string());
}

absl::StatusOr<json> Checkpoints::Accept(const fsdp::Progress& progress) {
  const std::string source = NameOf(progress.step);
  ABSL_ASSIGN_OR_RETURN(json state,
                        io::ParseJsonObject(progress.caller_state, "the run's state in " + source));
  ABSL_RETURN_IF_ERROR(CheckSameModel(Member(state, "model"), job_.model.config, source));
  const std::string base(kBaseHashFact);
  if (Member(Member(state, "settings"), base) != Member(SettingsOf(job_), base)) {
    return absl::FailedPreconditionError(absl::StrCat(
        source, " holds only adapters, which were trained on other weights than those of --model=",
        program::ShellQuoted(job_.options.model), "; pass the base that the run started from"));
  }
  // A run that trains no more is evaluated as it ended.
  ABSL_RETURN_IF_ERROR(trainer_.UseRecipesOf(progress.step));
  announced_ = newest_ = progress.step;
  loaded_ = true;
  return state;
}

absl::Status Checkpoints::SeekInData(const json& state, int64_t step) {
  const Options& options = job_.options;
  const std::optional<int64_t> tokens = io::ToCount(Member(state, "tokens"));
  if (!tokens.has_value())
    return absl::DataLossError(NameOf(step) + " has no position in the data");
  int64_t position = CeilDiv(*tokens, options.seq_len);
  // A conversation is one sequence at any --seq_len.
  if (job_.data.is_chat()) position = io::ToCount(Member(state, "sequences")).value_or(position);
  if (options.epochs.has_value() && position != step * options.global_batch) {
    const int64_t left = std::max<int64_t>(0, options.steps * options.global_batch - position);
    return absl::FailedPreconditionError(absl::StrCat(
        "--epochs takes all steps to be of one size, but ", NameOf(step), " had another ",
        "--global_batch or --seq_len; pass --steps=", step + CeilDiv(left, options.global_batch),
        " instead"));
  }
  trainer_.Seek(step, position);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Checkpoints::LoadChosen() {
  fsdp::LoadResult loaded;
  if (const std::optional<int64_t> step = job_.options.checkpoint; step.has_value()) {
    ABSL_ASSIGN_OR_RETURN(loaded.progress,
                          checkpointer_->LoadAt(trainer_.stream(), {trainer_.Part()}, *step));
  } else {
    ABSL_ASSIGN_OR_RETURN(loaded, checkpointer_->Load(trainer_.stream(), {trainer_.Part()}));
  }
  if (!loaded.progress.has_value()) {
    return absl::NotFoundError(folder_.string() + " has no checkpoint");
  }
  for (const absl::Status& damage : loaded.damaged) say_(DamageNote(damage));
  ABSL_RETURN_IF_ERROR(Accept(*loaded.progress).status());
  say_("Loaded " + NameOf(newest_));
  return newest_;
}

absl::StatusOr<Resumption> Checkpoints::Resume() {
  ABSL_ASSIGN_OR_RETURN(const fsdp::LoadResult loaded,
                        checkpointer_->Load(trainer_.stream(), {trainer_.Part()}));
  if (!loaded.progress.has_value()) {
    return Resumption{
        .notes = {"No checkpoint in " + folder_.string() + " yet; starting from step 1"}};
  }
  Resumption resumption = {.step = loaded.progress->step};
  const std::string source = NameOf(resumption.step);
  ABSL_ASSIGN_OR_RETURN(const json state, Accept(*loaded.progress));
  ABSL_RETURN_IF_ERROR(SeekInData(state, resumption.step));
  if (resumption.step > job_.options.steps) {
    return absl::FailedPreconditionError(
        absl::StrCat(source, " is past --steps=", job_.options.steps));
  }
  resumption.record = RecordOf(state, folder_.parent_path());
  ABSL_RETURN_IF_ERROR(CheckDataIsGiven(resumption.record, job_.options, source));
  if (const json& elapsed = Member(state, "elapsed_s"); elapsed.is_number()) {
    trainer_.SetElapsed(elapsed.get<double>());
  }
  // Losses on other data set no limit for these.
  const char* const data = "the hash of --data";
  const json& smoothed = Member(state, "smoothed_loss");
  const json& best = Member(state, "best_loss");
  const bool same_data = Member(Member(state, "settings"), data) == SettingsOf(job_)[data];
  if (resumption.step > 0 && same_data && smoothed.is_number() && best.is_number()) {
    health_.smoothed = smoothed.get<double>();
    health_.best = best.get<double>();
  }

  for (const absl::Status& damage : loaded.damaged) resumption.notes.push_back(DamageNote(damage));
  resumption.notes.push_back("Resuming from " + source);
  NoteChanges(Member(state, "settings"), job_, resumption.notes);
  NoteForgottenFlags(resumption.record, job_.options, resumption.notes);
  return resumption;
}

StepFlags Checkpoints::Flags() const {
  const auto& should_stop = job_.options.should_stop;
  return {.stopping = should_stop && should_stop() ? 1.0F : 0.0F,
          .writing = checkpointer_->writing()};
}

absl::Status Checkpoints::Announce(absl::Status completed) {
  const std::optional<int64_t> saved = checkpointer_->saved_step();
  if (std::exchange(announced_, saved) != saved && saved.has_value()) {
    say_("Saved " + fsdp::StepFolder(folder_, *saved).string());
  }
  return completed;
}

absl::StatusOr<bool> Checkpoints::AfterStep(const StepMetrics& metrics, const RunFolder* folder) {
  Stream& stream = trainer_.stream();
  ABSL_RETURN_IF_ERROR(Announce(checkpointer_->Poll(stream, metrics.flags.writing)));
  const int64_t every = job_.options.checkpoint_every;
  const bool is_last = metrics.step == job_.options.steps;
  const bool ends_phase = metrics.step == job_.options.replay.last_step;
  const bool is_asked = metrics.flags.stopping > 0;
  const bool ends = is_last || ends_phase || is_asked;
  const bool is_due = is_asked || (every > 0 && (metrics.step % every == 0 || is_last));
  if (ends_phase || (is_due && health_.last_sound > newest_)) {
    ABSL_RETURN_IF_ERROR(Save(metrics.step, folder, !ends && SavesInBackground(job_.options)));
  } else if (ends) {
    ABSL_RETURN_IF_ERROR(Announce(checkpointer_->Wait(stream)));
  }
  return ends_phase || (is_asked && !is_last);
}

absl::Status Checkpoints::Save(int64_t step, const RunFolder* folder, bool in_background) {
  fsdp::Progress progress = {step};
  if (folder != nullptr) {
    // No checkpoint may outlive a crash that the lines of its steps do not.
    ABSL_RETURN_IF_ERROR(folder->SyncSteps());
    progress.caller_state =
        StateText(job_, trainer_.FirstSequence(step), trainer_.elapsed_s(), health_, record_);
  }
  Stream& stream = trainer_.stream();
  ABSL_RETURN_IF_ERROR(Announce(checkpointer_->Wait(stream)));
  ABSL_RETURN_IF_ERROR(Announce(in_background
                                    ? checkpointer_->StartSave(stream, {trainer_.Part()}, progress)
                                    : checkpointer_->Save(stream, {trainer_.Part()}, progress)));
  newest_ = step;
  return absl::OkStatus();
}

absl::StatusOr<FallBack> Checkpoints::ChooseFallBack() {
  absl::Status completed = Announce(checkpointer_->Wait(trainer_.stream()));
  if (!completed.ok() && !RefusesWeights(completed)) return completed;
  const std::optional<int64_t> newest = checkpointer_->saved_step();
  if (!newest.has_value()) return FallBack{"Run it again with a lower --lr."};

  const auto path_of = [&](int64_t step) { return fsdp::StepFolder(folder_, step); };
  const auto resume_from = [&](int64_t step) {
    return absl::StrCat(
        "To go on from ", path_of(step).string(), ", run it again with a lower ",
        "--lr and --resume --out=", program::ShellQuoted(folder_.parent_path().string()));
  };
  if (health_.last_sound > *newest) return FallBack{resume_from(*newest)};
  if (!health_.has_trained && health_.failed_in_a_row == 0) {
    return FallBack{"This run took no step, and leaves the checkpoints as they are."};
  }
  // Only rank 0 looks at the folder. It tells the others which checkpoint is left, if any.
  std::string before;
  if (ranks_.rank() == comm::Rank(0)) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> saved, fsdp::ListCheckpoints(folder_));
    for (const int64_t step : saved) {
      if (step < *newest) before = resume_from(step);
    }
    if (!before.empty() || !loaded_) {
      ABSL_RETURN_IF_ERROR(io::MoveAside(path_of(*newest), ".diverged").status());
    }
  }
  ABSL_ASSIGN_OR_RETURN(before, ranks_.BroadcastText(before, comm::Rank(0), "advice"));
  const std::string problem = "No sound step followed " + path_of(*newest).string();
  if (before.empty() && loaded_) {
    return FallBack{problem + ", the only checkpoint. Start again with another --out."};
  }
  return FallBack{absl::StrCat(problem, ", so its name now ends in .diverged.\n",
                               before.empty() ? resume_from(0) : before),
                  /*needs_initial_state=*/before.empty()};
}

}  // namespace shard8::train
