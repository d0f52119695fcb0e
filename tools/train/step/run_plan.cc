#include "tools/train/step/run_plan.h"

#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "io/consensus.h"
#include "models/hugging_face/export.h"
#include "nlohmann/json.hpp"
#include "tools/program/installation.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {
namespace {

// Keeps every product of sizes well inside 64 bits.
constexpr double kMaxParameterPasses = 1e17;

using Rows = std::vector<std::pair<std::string_view, int64_t>>;

Rows MemoryRows(const RunPlan& plan) {
  Rows rows;
  for (int purpose = 0; purpose < kPurposeCount; ++purpose) {
    rows.emplace_back(Name(static_cast<Purpose>(purpose)), plan.rank.memory_bytes[purpose]);
  }
  rows.emplace_back("total", plan.memory_bytes());
  return rows;
}

Rows WireRows(const RunPlan& plan) {
  return {{"gathers", plan.rank.gather_bytes},
          {"reductions", plan.rank.reduce_bytes},
          {"across replicas", plan.rank.replica_bytes},
          {"between stages", plan.stage_bytes},
          {"total", plan.wire_bytes()}};
}

double InMebibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

std::string AsLines(const Rows& rows) {
  std::string lines;
  for (const auto& [name, bytes] : rows) {
    absl::StrAppendFormat(&lines, "  %-17s%12.1f MiB\n", name, InMebibytes(bytes));
  }
  return lines;
}

// `placement` is null without a pipeline.
absl::StatusOr<RunPlan> PlanRank(const Options& options, const models::LlamaSpec& model,
                                 const pipeline::Placement* placement, bool on_mpi) {
  const bool on_cpu = options.device == "cpu";
  const fsdp::PlanShape shape = {.shards = DataRanksOf(options) / options.replicas,
                                 .replicas = options.replicas,
                                 .global_microbatches = static_cast<int>(MicrobatchesOf(options)),
                                 .pipeline_ranks = options.pipeline_ranks,
                                 .mpi = on_mpi && on_cpu};
  RunPlan plan = {.parameters = model.config.parameter_count(),
                  .stage_bytes = placement ? placement->sent_bytes() : 0,
                  .note = DescribeIdleRanks(options)};
  ABSL_ASSIGN_OR_RETURN(
      plan.rank, placement ? fsdp::PlanShards(placement->units(), shape, placement->options())
                           : fsdp::PlanShards(model.units, shape, ShardOptionsOf(options)));
  BufferArena arena =
      models::Llama::Plan(model, placement, on_cpu ? DeviceKind::kCpu : DeviceKind::kCuda);
  const RankTrainer::Buffers buffers(options, DataRanksOf(options), arena);
  arena.Count(placement ? placement->buffer_bytes() : 0, Purpose::kActivations);
  arena.Count(io::Consensus::kDeviceBytes);  // The checkpointer's.
  if (options.export_model) models::PlanExport(model.units, arena);
  for (int purpose = 0; purpose < kPurposeCount; ++purpose) {
    plan.rank.memory_bytes[purpose] += arena.bytes()[purpose];
  }
  return plan;
}

absl::StatusOr<RunPlan> PlanModel(const Options& options, const models::LlamaSpec& model,
                                  bool on_mpi) {
  if (static_cast<double>(model.config.parameter_count()) * static_cast<double>(RoundsOf(options)) >
      kMaxParameterPasses) {
    return absl::InvalidArgumentError("parameters times microbatches per rank exceed 10^17");
  }
  if (!model.pipeline.has_value()) return PlanRank(options, model, nullptr, on_mpi);
  RunPlan largest;
  for (int rank = 0; rank < options.pipeline_ranks; ++rank) {
    ABSL_ASSIGN_OR_RETURN(
        const auto placement,
        pipeline::Placement::Create(model.pipeline->schedule, model.pipeline->stages,
                                    comm::Rank(rank), ShardOptionsOf(options)));
    ABSL_ASSIGN_OR_RETURN(const RunPlan plan, PlanRank(options, model, &placement, on_mpi));
    if (plan.memory_bytes() > largest.memory_bytes()) largest = plan;
  }
  return largest;
}

// The copy that a checkpoint is written from. It is in host memory, which only a CPU trains in.
int64_t SnapshotBytes(const Options& options, const RunPlan& plan) {
  if (options.device != "cpu" || options.checkpoint_every == 0) return 0;
  const auto& bytes = plan.rank.memory_bytes;
  return (bytes[static_cast<int>(Purpose::kMasterWeights)] +
          bytes[static_cast<int>(Purpose::kOptimizerState)]) /
         options.replicas;
}

}  // namespace

int64_t RunPlan::memory_bytes() const {
  return std::accumulate(rank.memory_bytes.begin(), rank.memory_bytes.end(), int64_t{0});
}

absl::StatusOr<RunPlan> PlanRun(const Options& options, bool on_mpi) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(const auto model, Model::Load(options, /*read_weights=*/false));
  return PlanModel(options, model, on_mpi);
}

absl::Status CheckMemory(const Job& job, int64_t bytes_available_per_rank, bool on_mpi) {
  ABSL_ASSIGN_OR_RETURN(const RunPlan plan, PlanModel(job.options, job.model, on_mpi));
  const int64_t snapshot = SnapshotBytes(job.options, plan);
  if (plan.memory_bytes() + snapshot <= bytes_available_per_rank) return absl::OkStatus();
  Rows rows = MemoryRows(plan);
  if (snapshot > 0) rows.emplace_back("and a checkpoint", snapshot);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "this run would be out of memory: with %d parameters and --ranks=%d, a rank needs %.1f MiB "
      "and has %.1f MiB\n%s"
      "Ranks on more machines or GPUs, or --freeze, shrink the shards. --recompute, or a smaller "
      "--microbatch_size or --seq_len, shrinks the activations. To try such flags, pass them to\n  "
      "%s",
      plan.parameters, job.options.ranks, InMebibytes(plan.memory_bytes() + snapshot),
      InMebibytes(bytes_available_per_rank), AsLines(rows), program::CommandFor("plan")));
}

bool FitsWithTiles(const Job& job, int64_t bytes_available_per_rank) {
  if (job.options.attention != "auto" || job.options.device != "cuda") return false;
  const auto plan = PlanModel(job.options, WithTiles(job.model), /*on_mpi=*/false);
  return plan.ok() && plan->memory_bytes() <= bytes_available_per_rank;
}

std::string AsTable(const RunPlan& plan) {
  return absl::StrFormat("Parameters: %d\nMemory per rank:\n%sSent per rank and step:\n%s%s",
                         plan.parameters, AsLines(MemoryRows(plan)), AsLines(WireRows(plan)),
                         plan.note.empty() ? "" : "Note: " + plan.note + "\n");
}

std::string AsJson(const RunPlan& plan) {
  nlohmann::ordered_json json = {{"parameters", plan.parameters}};
  for (const auto& [title, rows] :
       {std::pair("memory_bytes", MemoryRows(plan)), {"wire_bytes", WireRows(plan)}}) {
    for (const auto& [name, bytes] : rows) {
      json[title][absl::StrReplaceAll(name, {{" ", "_"}})] = bytes;
    }
  }
  if (!plan.note.empty()) json["note"] = plan.note;
  return json.dump(2) + "\n";
}

}  // namespace shard8::train
