#include "tools/train/loop/rank_run.h"

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <functional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fsdp/checkpoint/folder.h"
#include "io/output_file.h"
#include "models/hugging_face/export.h"
#include "tools/program/installation.h"
#include "tools/train/loop/sample.h"
#include "tools/train/output/records.h"
#include "tools/train/output/run_record.h"
#include "tools/train/step/run_plan.h"

namespace shard8::train {
namespace {

constexpr int kMaxFailedInARow = 10;

absl::Status CheckRecipes(const Job& job, const Device& device) {
  for (const fsdp::UnitSpec& unit : job.model.units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      for (const fp8::Recipe& recipe : param.recipes()) {
        const absl::Status status = fp8::CheckRecipe(recipe, &device);
        if (status.ok()) continue;
        return {status.code(),
                absl::StrCat(status.message(), "; put \"emulate\": true in --fp8_config")};
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

RankRun::RankRun(const Job& job, comm::Communicator& ranks, Console& console)
    : job_(job),
      options_(job.options),
      ranks_(ranks),
      console_(console),
      watch_(ranks, job.options.give_up),
      health_{.vocab_size = job.model.config.vocab_size,
              .allow_high_loss = job.options.allow_high_loss} {}

absl::Status RankRun::Run(absl::Span<const comm::Fact> facts, const LocalRanks& local) {
  absl::Status status = SetUp(facts, local);
  if (status.ok()) status = Trains(options_) ? Train() : Inspect(local.placement);
  if (trace_ != nullptr) status.Update(trace_->Close(folder_.get()));
  if (status.ok() || diverged_) return status;  // All ranks know of that.
  ranks_.Abort(status);
  return watch_.Report(status);
}

absl::Status RankRun::SetUp(absl::Span<const comm::Fact> facts, const LocalRanks& local) {
  ABSL_RETURN_IF_ERROR(ranks_.CheckAgreement(facts));
  ABSL_RETURN_IF_ERROR(CheckRecipes(job_, ranks_.device()));
  ABSL_RETURN_IF_ERROR(CheckHostMemory(job_, local.host_bytes_per_rank));
  absl::Status cudnn_usable;
  if (absl::Status fits = CheckMemory(job_, local.bytes_per_rank, local.on_mpi); !fits.ok()) {
    if (!FitsWithTiles(job_, local.bytes_per_rank)) return fits;
    cudnn_usable = absl::ResourceExhaustedError("with cuDNN, the run would be out of memory");
  }
  if (options_.export_model) {
    ABSL_ASSIGN_OR_RETURN(exporter_, Exporter::Create(job_, ranks_.rank() == comm::Rank(0)));
  }
  if (options_.trace) {
    ABSL_ASSIGN_OR_RETURN(trace_, TraceFile::Create(ranks_));
  }
  ABSL_ASSIGN_OR_RETURN(
      trainer_,
      RankTrainer::Create(job_, ranks_, trace_ ? &trace_->trace() : nullptr, cudnn_usable));
  if (!Trains(options_)) return absl::OkStatus();  // A signal then ends it at once.
  if (options_.should_stop) options_.should_stop();
  return OpenFolder(local.placement);
}

// `folder_` and the watch get the folder last, so that a refused resumption writes nothing there.
absl::Status RankRun::OpenFolder(std::string_view placement) {
  std::unique_ptr<RunFolder> folder;
  if (ranks_.rank() == comm::Rank(0)) {
    ABSL_ASSIGN_OR_RETURN(folder, RunFolder::Create(options_.out, options_.resume));
  }
  ABSL_ASSIGN_OR_RETURN(path_, ranks_.BroadcastText(folder ? folder->path().string() : "",
                                                    comm::Rank(0), "the run's folder"));
  ABSL_RETURN_IF_ERROR(OpenCheckpoints());
  ABSL_ASSIGN_OR_RETURN(const Resumption resumption,
                        options_.resume ? checkpoints_->Resume() : Resumption());
  steps_done_ = resumption.step;
  if (folder != nullptr) {
    folder_ = std::move(folder);
    ABSL_RETURN_IF_ERROR(SetAsideEarlierRun());
    ABSL_RETURN_IF_ERROR(BeginOutput(resumption, placement));
  }
  ABSL_RETURN_IF_ERROR(ranks_.CheckAgreement({}));  // Until the earlier run's files have moved.
  watch_.SetFolder(path_);
  return absl::OkStatus();
}

absl::Status RankRun::OpenCheckpoints() {
  ABSL_ASSIGN_OR_RETURN(checkpoints_, Checkpoints::Create(job_, ranks_, *trainer_, health_, path_,
                                                          std::bind_front(&RankRun::Say, this)));
  return absl::OkStatus();
}

absl::Status RankRun::SetAsideEarlierRun() {
  const std::filesystem::path checkpoints = path_ / kCheckpointsFolder;
  if (options_.checkpoint_every > 0 && steps_done_ < options_.steps &&
      access(checkpoints.c_str(), W_OK) != 0 && errno != ENOENT) {
    return io::FileError(errno, "write to", checkpoints);
  }
  ABSL_RETURN_IF_ERROR(folder_->SetAsideEarlierRun(steps_done_));
  const bool is_current = steps_done_ == options_.steps && !folder_->rewound();
  for (const auto& [name, input] : {std::pair(kModelFolder, std::filesystem::path(options_.model)),
                                    {kAdapterFolder, options_.adapter}}) {
    std::error_code ignored;
    // A resumption needs the input where it is.
    if (std::filesystem::equivalent(input, path_ / name, ignored) ||
        std::filesystem::equivalent(input.parent_path(), path_ / name, ignored)) {
      Say(absl::StrCat("Note: ", input.string(), " is this run's input, and not its result"));
    } else if (!is_current || options_.export_model) {
      ABSL_RETURN_IF_ERROR(folder_->SetAsideExport(name));
    }
  }
  return absl::OkStatus();
}

void RankRun::DescribeRun(std::string_view placement) {
  if (ranks_.rank() == comm::Rank(0)) console_.DescribeRun(job_, ranks_.device(), placement);
  if (const std::string& reason = trainer_->model().attention_note(); !reason.empty()) {
    Say("Warning: attention runs in tiles, which is slower: " + reason);
  }
  if (const std::string note = models::DescribeExport(job_.model.units, ExportTypeOf(options_));
      options_.export_model && !note.empty()) {
    Say("Note: " + note);
  }
}

absl::Status RankRun::BeginOutput(const Resumption& resumption, std::string_view placement) {
  std::string record =
      RunRecord(job_, path_.string(), ranks_.device().description(),
                trainer_->model().uses_cudnn() ? "cudnn" : "tiled", steps_done_, resumption.record);
  ABSL_RETURN_IF_ERROR(folder_->Append(kRunFile, record));
  checkpoints_->SetRecord(std::move(record));
  DescribeRun(placement);
  for (const std::string& note : resumption.notes) Say(note);
  if (!folder_->earlier().empty()) {
    Say("Note: moved the files of an earlier run to " + folder_->earlier().string());
  }
  Say("Writing to " + path_.string());
  return absl::OkStatus();
}

void RankRun::Say(std::string_view text) {
  if (ranks_.rank() == comm::Rank(0)) console_.Say(text);
}

absl::Status RankRun::WriteStep(const StepMetrics& metrics) {
  ABSL_RETURN_IF_ERROR(trace_ ? trace_->Flush(folder_.get()) : absl::OkStatus());
  ABSL_ASSIGN_OR_RETURN(const std::string fp8, TakesFp8Stats(options_, metrics.step)
                                                   ? trainer_->ShareFp8Lines(metrics)
                                                   : "");
  const fsdp::ShardManager& shards = trainer_->shards();
  if (shards.mesh().data_rank() == 0 && shards.fp8_scaler() != nullptr) {
    console_.WarnOfMisfits(metrics, shards.fp8_scaler()->products());
  }
  if (folder_ == nullptr) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(folder_->Append(kMetricsFile, MetricsLine(metrics)));
  ABSL_RETURN_IF_ERROR(fp8.empty() ? absl::OkStatus() : folder_->Append(kFp8File, fp8));
  console_.ShowProgress(metrics, options_.steps);
  return absl::OkStatus();
}

// The flags give that state again, so a run that goes well need not have saved it.
absl::Status RankRun::SaveInitialState() {
  std::string record = checkpoints_->record();
  checkpoints_.reset();
  trainer_.reset();
  ABSL_ASSIGN_OR_RETURN(trainer_, RankTrainer::Create(job_, ranks_));
  ABSL_RETURN_IF_ERROR(OpenCheckpoints());
  checkpoints_->SetRecord(std::move(record));
  return checkpoints_->Save(0, folder_.get(), /*in_background=*/false);
}

absl::Status RankRun::Diverged(std::string_view sign) {
  std::string advice =
      "No step has trained, so --lr is not the cause. Check the model and the FP8 options.";
  if (health_.has_trained || checkpoints_->newest() > 0) {
    ABSL_ASSIGN_OR_RETURN(const FallBack fall_back, checkpoints_->ChooseFallBack());
    ABSL_RETURN_IF_ERROR(fall_back.needs_initial_state ? SaveInitialState() : absl::OkStatus());
    advice = fall_back.advice;
  }
  diverged_ = true;
  return absl::FailedPreconditionError(
      absl::StrCat(sign, options_.export_model ? ", so nothing was exported.\n" : ".\n", advice));
}

absl::Status RankRun::Train() {
  if (steps_done_ == options_.steps) {
    ABSL_RETURN_IF_ERROR(job_.val_data ? ValidateWithoutTraining() : absl::OkStatus());
  }
  for (; steps_done_ < options_.steps && !stopped_; ++steps_done_) {
    ABSL_ASSIGN_OR_RETURN(StepMetrics metrics,
                          trainer_->Step(steps_done_, [&] { return checkpoints_->Flags(); }));
    if (job_.val_data &&
        (metrics.step % options_.eval_every == 0 || metrics.step == options_.steps)) {
      ABSL_ASSIGN_OR_RETURN(const Evaluation validation, trainer_->Validate(*job_.val_data));
      metrics.val_loss = validation.loss;
    }
    ABSL_RETURN_IF_ERROR(WriteStep(metrics));
    health_.Note(metrics);
    if (health_.failed_in_a_row == kMaxFailedInARow ||
        (!health_.has_trained && health_.failed_in_a_row > 0 && metrics.step == options_.steps)) {
      return Diverged(absl::StrCat("steps ", metrics.step - health_.failed_in_a_row + 1, " to ",
                                   metrics.step,
                                   " all had gradients that are not finite, or have vanished"));
    }
    const absl::StatusOr<bool> stops = checkpoints_->AfterStep(metrics, folder_.get());
    if (RefusesWeights(stops.status())) return Diverged(stops.status().message());
    ABSL_ASSIGN_OR_RETURN(stopped_, stops);
  }
  if (!stopped_) return Finish();
  if (steps_done_ == options_.replay.last_step) {
    Say(absl::StrCat("The recorded phase ends after step ", steps_done_, ", with a checkpoint."));
    return absl::OkStatus();
  }
  Say(absl::StrCat(
      "Stopped after step ", steps_done_,
      checkpoints_->newest() == steps_done_ ? ", with a checkpoint" : ", with no new checkpoint",
      ". To continue, run again with --resume --out=", program::ShellQuoted(path_.string())));
  if (health_.last_sound < steps_done_) {
    Say("Warning: the last step was not sound, so the run may be diverging; try a lower --lr");
  }
  return absl::OkStatus();
}

absl::Status RankRun::ValidateWithoutTraining() {
  ABSL_ASSIGN_OR_RETURN(const Evaluation validation, trainer_->Validate(*job_.val_data));
  const double loss = validation.loss;
  Say(absl::StrFormat("step %d/%d  val_loss %.4f", steps_done_, options_.steps, loss));
  return folder_ ? folder_->AddValidationLoss(steps_done_, loss) : absl::OkStatus();
}

// A step's loss is from before its update, so no step has tested the last one.
absl::Status RankRun::CheckFinalModel() {
  const int64_t one_round = options_.microbatch_size * DataRanksOf(options_);
  ABSL_ASSIGN_OR_RETURN(Evaluation last, trainer_->EvaluateBefore(steps_done_, one_round));
  if (!health_.IsWithinLimit(last.loss) || health_.last_sound < steps_done_ || last.tokens == 0) {
    ABSL_ASSIGN_OR_RETURN(last, trainer_->EvaluateBefore(steps_done_, INT64_MAX));
  }
  const double loss = last.loss;
  // A dead model's logits are zero.
  if (health_.failed_in_a_row > 0 || std::abs(loss / health_.GuessingLoss() - 1) < 1e-4) {
    ABSL_ASSIGN_OR_RETURN(const StepMetrics next,
                          trainer_->TryStep(steps_done_, [] { return StepFlags(); }));
    if (!Health::Trains(next)) {
      return Diverged("the run has diverged: its gradients are not finite, or have vanished");
    }
  }
  const std::string sign = absl::StrFormat(
      "the final model's loss is %.4g, where guessing gives %.4g", loss, health_.GuessingLoss());
  if (!health_.IsWithinLimit(loss)) {
    return Diverged(
        absl::StrCat("the run has diverged: ", sign,
                     std::isfinite(loss) ? " (--allow_high_loss would accept that)" : ""));
  }
  if (loss > 1.1 * health_.GuessingLoss()) Say("Warning: " + sign);
  return absl::OkStatus();
}

absl::Status RankRun::Finish() {
  ABSL_RETURN_IF_ERROR(CheckFinalModel());
  if (options_.checkpoint_every > 0 && checkpoints_->newest() < steps_done_) {
    // Its last steps were not sound, but the model has turned out to be.
    ABSL_RETURN_IF_ERROR(checkpoints_->Save(steps_done_, folder_.get(), /*in_background=*/false));
  }
  ABSL_RETURN_IF_ERROR(Export(path_));
  return ShowSample();
}

absl::Status RankRun::Export(const std::filesystem::path& folder) {
  if (!exporter_.has_value()) return absl::OkStatus();
  return exporter_->Write(*trainer_, folder, std::bind_front(&RankRun::Say, this));
}

absl::Status RankRun::ShowSample() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<uint32_t> tokens, Sample(job_, *trainer_));
  if (ranks_.rank() == comm::Rank(0)) Say("\nSample:\n" + SampleText(job_, tokens));
  return absl::OkStatus();
}

// It does not lock the folder, so it also works beside a run that is still training there.
absl::Status RankRun::Inspect(std::string_view placement) {
  DescribeRun(placement);
  if (InspectsCheckpoint(options_)) {
    ABSL_ASSIGN_OR_RETURN(path_, ranks_.BroadcastText(options_.out, comm::Rank(0), "--out"));
    ABSL_RETURN_IF_ERROR(OpenCheckpoints());
    ABSL_ASSIGN_OR_RETURN(steps_done_, checkpoints_->LoadChosen());
  } else if (options_.given.contains("config")) {
    Say("Note: --config brings no trained weights; --out with --checkpoint does");
  }
  if (options_.eval_only) {
    const Dataset& data = job_.held_out();
    ABSL_ASSIGN_OR_RETURN(const Evaluation result, trainer_->Validate(data));
    if (!std::isfinite(result.loss)) return absl::FailedPreconditionError("the loss is not finite");
    Say(absl::StrFormat(
        "loss %.6f  perplexity %.6g  on %d tokens of %d of the %d sequences%s", result.loss,
        std::exp(result.loss), result.tokens, result.sequences, data.sequences(),
        result.sequences < data.sequences() ? "; --eval_sequences takes more" : ""));
  }
  ABSL_RETURN_IF_ERROR(Export(fsdp::StepFolder(path_ / kExportsFolder, steps_done_)));
  return job_.prompt.empty() ? absl::OkStatus() : ShowSample();
}

}  // namespace shard8::train
