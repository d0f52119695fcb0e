#include "tools/train/trainer.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/run_ranks.h"
#include "tools/train/console.h"
#include "tools/train/job.h"
#include "tools/train/local_ranks.h"
#include "tools/train/rank_trainer.h"
#include "tools/train/records.h"
#include "tools/train/run_folder.h"
#include "tools/train/sample.h"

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

absl::StatusOr<std::unique_ptr<RunFolder>> BeginOutput(const Job& job, const Device& device,
                                                       std::string_view placement,
                                                       Console& console) {
  ABSL_ASSIGN_OR_RETURN(auto folder, RunFolder::Create(job.options.out));
  const std::string path = folder->path().string();
  ABSL_RETURN_IF_ERROR(folder->Append(kRunFile, RunRecord(job, path, device.description())));
  console.DescribeRun(job, device, placement);
  if (!folder->earlier().empty()) {
    console.Say("Note: moved the files of an earlier run to " + folder->earlier().string());
  }
  console.Say("Writing to " + path);
  return folder;
}

absl::Status WriteStep(const RunFolder& folder, const Job& job, const RankTrainer& trainer,
                       const StepMetrics& metrics) {
  ABSL_RETURN_IF_ERROR(folder.Append(kMetricsFile, MetricsLine(metrics)));
  const fp8::Scaler* scaler = trainer.shards().fp8_scaler();
  if (!job.options.fp8_stats || scaler == nullptr) return absl::OkStatus();
  return folder.Append(kFp8File, Fp8Lines(metrics, scaler->products()));
}

// Only rank 0 writes and prints.
absl::Status RunRank(const Job& job, comm::Communicator& ranks, std::string_view placement,
                     Console& console) {
  const Options& options = job.options;
  ABSL_ASSIGN_OR_RETURN(const auto trainer, RankTrainer::Create(job, ranks));
  std::unique_ptr<RunFolder> folder;
  if (ranks.rank() == comm::Rank(0)) {
    ABSL_ASSIGN_OR_RETURN(folder, BeginOutput(job, ranks.device(), placement, console));
  }
  int skipped_in_a_row = 0;
  for (int64_t index = 0; index < options.steps; ++index) {
    ABSL_ASSIGN_OR_RETURN(StepMetrics metrics, trainer->Step(index));
    if (job.val_data && (metrics.step % kValidateEvery == 0 || metrics.step == options.steps)) {
      ABSL_ASSIGN_OR_RETURN(metrics.val_loss, trainer->Validate(*job.val_data));
    }
    if (folder != nullptr) {
      ABSL_RETURN_IF_ERROR(WriteStep(*folder, job, *trainer, metrics));
      console.ShowProgress(metrics, options.steps);
    }
    skipped_in_a_row = metrics.skipped ? skipped_in_a_row + 1 : 0;
    if (skipped_in_a_row == kMaxSkippedInARow) {
      return absl::FailedPreconditionError(
          absl::StrCat("steps ", metrics.step - kMaxSkippedInARow + 1, " to ", metrics.step,
                       " all had gradients that are not finite; try a lower --lr"));
    }
  }
  if (skipped_in_a_row > 0) {
    if (folder != nullptr) {
      console.Say("Warning: the run ended on a skipped step; try a lower --lr");
    }
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const std::string sample, Sample(job, *trainer));
  if (folder != nullptr) console.Say("\nSample:\n" + sample);
  return absl::OkStatus();
}

}  // namespace

absl::Status Train(const Options& options, std::ostream& out, bool is_terminal) {
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
  ABSL_ASSIGN_OR_RETURN(LocalRanks local, LocalRanks::Create(job.options));
  for (const auto& device : local.devices) ABSL_RETURN_IF_ERROR(CheckRecipes(job, *device));
  Console console(out, is_terminal);
  absl::Status status = comm::RunRanks(
      std::move(local.communicators),
      [&](comm::Communicator& ranks) { return RunRank(job, ranks, local.placement, console); });
  console.EndLine();
  return status;
}

}  // namespace shard8::train
