#include "tools/train/loop/exporter.h"

#include <string>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "models/hugging_face/adapter.h"
#include "models/hugging_face/export.h"
#include "tools/train/output/run_folder.h"

namespace shard8::train {
namespace {

namespace fs = std::filesystem;

// For PEFT, which may open it from anywhere. A model with random weights has none.
std::string BaseFolder(const std::string& model) {
  std::error_code ignored;
  if (models::NamedConfig(model) || !fs::is_directory(model, ignored)) return "";
  return fs::absolute(model, ignored).lexically_normal();
}

}  // namespace

absl::StatusOr<Exporter> Exporter::Create(const Job& job, bool is_first_rank) {
  Exporter exporter(job);
  if (!is_first_rank) return exporter;
  const std::string& model = job.options.model;
  std::error_code ignored;
  if (job.model.lora.has_value() && Trains(job.options) && !job.options.out.empty() &&
      fs::equivalent(model, fs::path(job.options.out) / kModelFolder, ignored)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--export would replace ", model,
                     ", which the adapters need as their base; choose another --out"));
  }
  ABSL_ASSIGN_OR_RETURN(
      exporter.files_,
      models::ReadModelFiles(job.model.config, models::NamedConfig(model) ? "" : model));
  return exporter;
}

absl::Status Exporter::Write(RankTrainer& trainer, const fs::path& folder,
                             absl::FunctionRef<void(std::string_view)> say) const {
  const Model& model = job_->model;
  fsdp::ShardManager& shards = *trainer.Part().shards;
  const auto report = [&](std::string_view what, const absl::StatusOr<fs::path>& earlier) {
    if (!earlier.ok()) return earlier.status();
    if (!earlier->empty()) {
      say(absl::StrCat("Note: moved an earlier ", what, " to ", earlier->string()));
    }
    say(absl::StrCat("Exported the ", what, " to ", (folder / what).string()));
    return absl::OkStatus();
  };
  if (model.lora.has_value()) {
    const std::string config =
        AdapterConfigText(*model.lora, model.units, BaseFolder(job_->options.model));
    ABSL_RETURN_IF_ERROR(
        report(kAdapterFolder,
               models::ExportAdapter(trainer.stream(), shards, config, folder / kAdapterFolder)));
  }
  return report(kModelFolder,
                models::ExportModel(trainer.stream(), shards, files_, folder / kModelFolder,
                                    ExportTypeOf(job_->options), model.options.lora_scale));
}

}  // namespace shard8::train
