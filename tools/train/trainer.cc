#include "tools/train/trainer.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/run_ranks.h"
#include "tools/train/console.h"
#include "tools/train/failure_watch.h"
#include "tools/train/job.h"
#include "tools/train/launcher.h"
#include "tools/train/local_ranks.h"
#include "tools/train/machine.h"
#include "tools/train/rank_trainer.h"
#include "tools/train/records.h"
#include "tools/train/run_folder.h"
#include "tools/train/run_plan.h"
#include "tools/train/sample.h"
#include "tools/train/trace_file.h"

namespace shard8::train {
namespace {

constexpr int kMaxSkippedInARow = 10;
constexpr int64_t kValidateEvery = 100;

absl::Status CheckRecipes(const Job& job, const Device& device) {
  for (const fsdp::UnitSpec& unit : job.units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      const absl::Status status = fp8::CheckRecipe(param.recipe, &device);
      if (status.ok()) continue;
      return {status.code(),
              absl::StrCat(status.message(), "; put \"emulate\": true in --fp8_config")};
    }
  }
  return absl::OkStatus();
}

// One rank's part in a run. Only rank 0 prints, and holds the folder.
class RankRun {
 public:
  RankRun(const Job& job, comm::Communicator& ranks, Console& console)
      : job_(job),
        options_(job.options),
        ranks_(ranks),
        console_(console),
        watch_(ranks, job.options.give_up) {}

  // Only processes can differ in their `facts`.
  absl::Status Run(absl::Span<const comm::Fact> facts, const LocalRanks& local) {
    absl::Status status = SetUp(facts, local);
    if (status.ok()) status = Train();
    if (trace_ != nullptr) status.Update(trace_->Close(folder_.get()));
    if (status.ok()) return status;
    ranks_.Abort(status);
    return watch_.Report(status);
  }

 private:
  absl::Status SetUp(absl::Span<const comm::Fact> facts, const LocalRanks& local) {
    ABSL_RETURN_IF_ERROR(ranks_.CheckAgreement(facts));
    ABSL_RETURN_IF_ERROR(CheckRecipes(job_, ranks_.device()));
    ABSL_RETURN_IF_ERROR(CheckMemory(job_, local.bytes_per_rank));
    if (options_.trace) {
      ABSL_ASSIGN_OR_RETURN(trace_, TraceFile::Create(ranks_));
    }
    ABSL_ASSIGN_OR_RETURN(trainer_,
                          RankTrainer::Create(job_, ranks_, trace_ ? &trace_->trace() : nullptr));
    ABSL_RETURN_IF_ERROR(ranks_.rank() == comm::Rank(0) ? BeginOutput(local.placement)
                                                        : absl::OkStatus());
    ABSL_ASSIGN_OR_RETURN(
        const std::string path,
        ranks_.BroadcastText(folder_ ? folder_->path().string() : "", comm::Rank(0)));
    watch_.SetFolder(path);
    return absl::OkStatus();
  }

  absl::Status BeginOutput(std::string_view placement) {
    const Device& device = ranks_.device();
    ABSL_ASSIGN_OR_RETURN(folder_, RunFolder::Create(options_.out));
    const std::string path = folder_->path().string();
    ABSL_RETURN_IF_ERROR(folder_->Append(kRunFile, RunRecord(job_, path, device.description())));
    console_.DescribeRun(job_, device, placement);
    if (!folder_->earlier().empty()) {
      Say("Note: moved the files of an earlier run to " + folder_->earlier().string());
    }
    Say("Writing to " + path);
    return absl::OkStatus();
  }

  void Say(std::string_view text) {
    if (folder_ != nullptr) console_.Say(text);
  }

  absl::Status WriteStep(const StepMetrics& metrics) {
    ABSL_RETURN_IF_ERROR(trace_ ? trace_->Flush(folder_.get()) : absl::OkStatus());
    if (folder_ == nullptr) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(folder_->Append(kMetricsFile, MetricsLine(metrics)));
    const fp8::Scaler* scaler = trainer_->shards().fp8_scaler();
    if (options_.fp8_stats && scaler != nullptr) {
      ABSL_RETURN_IF_ERROR(folder_->Append(kFp8File, Fp8Lines(metrics, scaler->products())));
    }
    console_.ShowProgress(metrics, options_.steps);
    return absl::OkStatus();
  }

  absl::Status Train() {
    int skipped_in_a_row = 0;
    for (int64_t index = 0; index < options_.steps; ++index) {
      ABSL_ASSIGN_OR_RETURN(StepMetrics metrics, trainer_->Step(index));
      if (job_.val_data && (metrics.step % kValidateEvery == 0 || metrics.step == options_.steps)) {
        ABSL_ASSIGN_OR_RETURN(metrics.val_loss, trainer_->Validate(*job_.val_data));
      }
      ABSL_RETURN_IF_ERROR(WriteStep(metrics));
      skipped_in_a_row = metrics.skipped ? skipped_in_a_row + 1 : 0;
      if (skipped_in_a_row == kMaxSkippedInARow) {
        return absl::FailedPreconditionError(
            absl::StrCat("steps ", metrics.step - kMaxSkippedInARow + 1, " to ", metrics.step,
                         " all had gradients that are not finite; try a lower --lr"));
      }
    }
    if (skipped_in_a_row > 0) {
      Say("Warning: the run ended on a skipped step; try a lower --lr");
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(const std::string sample, Sample(job_, *trainer_));
    Say("\nSample:\n" + sample);
    return absl::OkStatus();
  }

  const Job& job_;
  const Options& options_;
  comm::Communicator& ranks_;
  Console& console_;
  FailureWatch watch_;  // First, since destroying the others can hang on a GPU.
  std::unique_ptr<RunFolder> folder_;
  std::unique_ptr<TraceFile> trace_;
  std::unique_ptr<RankTrainer> trainer_;
};

}  // namespace

absl::Status Train(const Options& options, std::ostream& out, bool is_terminal) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<Launcher> launcher, Launcher::Detect(options));
  Options launched = options;
  if (launcher.has_value()) {
    launched.ranks = launcher->size;
    if (!options.threads && !options.reproducible)
      launched.threads = UsableCores(launcher->local_size);
  }
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(launched));
  const std::vector<comm::Fact> facts = launcher ? FactsOf(job) : std::vector<comm::Fact>();
  ABSL_ASSIGN_OR_RETURN(LocalRanks local, LocalRanks::Create(job.options, launcher));
  // mpirun gives its processes a terminal, wherever their output goes.
  Console console(out, is_terminal && !launcher);
  absl::Status status = comm::RunRanks(
      std::move(local.communicators),
      [&](comm::Communicator& ranks) { return RankRun(job, ranks, console).Run(facts, local); });
  console.EndLine();
  return status;
}

}  // namespace shard8::train
