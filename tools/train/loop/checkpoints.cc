#include "tools/train/loop/checkpoints.h"

#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "fsdp/checkpoint/folder.h"
#include "io/json.h"
#include "io/output_file.h"
#include "nlohmann/json.hpp"
#include "tools/program/installation.h"
#include "tools/train/loop/saved_state.h"

namespace shard8::train {
namespace {

using io::Member;
using nlohmann::json;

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
  ABSL_RETURN_IF_ERROR(CheckSameLora(state, job_, source));
  // A run that trains no more is evaluated as it ended.
  ABSL_RETURN_IF_ERROR(trainer_.UseRecipesOf(progress.step));
  announced_ = newest_ = progress.step;
  loaded_ = true;
  return state;
}

absl::Status Checkpoints::SeekInData(const json& state, int64_t step) {
  const Options& options = job_.options;
  const std::optional<int64_t> tokens = io::ToCount(Member(state, "tokens"));
  if (!tokens.has_value()) {
    return absl::DataLossError(NameOf(step) + " has no position in the data");
  }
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
  const absl::StatusOr<fsdp::LoadResult> result =
      checkpointer_->Load(trainer_.stream(), {trainer_.Part()});
  ABSL_RETURN_IF_ERROR(WithLoraAdvice(result.status(), job_, folder_.parent_path()));
  const fsdp::LoadResult& loaded = *result;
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
  ABSL_RETURN_IF_ERROR(CheckKeepsAsMany(resumption.record, job_.options));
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
