#include "tools/train/step/run_plan.h"

#include <array>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "io/consensus.h"
#include "models/hugging_face/export.h"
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

constexpr std::array kKeptInCheckpoints = {Purpose::kMasterWeights, Purpose::kOptimizerState};

Rows HostRows(const RunPlan& plan) {
  Rows rows;
  for (const Purpose purpose : kKeptInCheckpoints) {
    rows.emplace_back(Name(purpose), plan.rank.host_memory_bytes[static_cast<int>(purpose)]);
  }
  rows.emplace_back("checkpoint copy", plan.checkpoint_bytes);
  rows.emplace_back("total", plan.host_memory_bytes());
  return rows;
}

Rows WireRows(const RunPlan& plan) {
  return {{"gathers", plan.rank.gather_bytes},          {"reductions", plan.rank.reduce_bytes},
          {"across replicas", plan.rank.replica_bytes}, {"between stages", plan.stage_bytes},
          {"optimizer", plan.rank.optimizer_bytes},     {"total", plan.wire_bytes()}};
}

std::string AsLines(const Rows& rows) {
  std::string lines;
  for (const auto& [name, bytes] : rows) {
    absl::StrAppendFormat(&lines, "  %-17s%16s\n", name, SizeText(bytes));
  }
  return lines;
}

std::string MemoryText(const RunPlan& plan) {
  std::string text = "Memory per rank:\n" + AsLines(MemoryRows(plan));
  if (plan.host_memory_bytes() > 0) text += "Host memory per rank:\n" + AsLines(HostRows(plan));
  return text;
}

// `placement` is null without a pipeline.
absl::StatusOr<RunPlan> PlanRank(const Options& options, const models::LlamaSpec& model,
                                 const pipeline::Placement* placement, bool on_mpi) {
  const bool on_cpu = options.device == "cpu";
  const fsdp::PlanShape shape = {.shards = DataRanksOf(options) / options.replicas,
                                 .replicas = options.replicas,
                                 .global_microbatches = static_cast<int>(MicrobatchesOf(options)),
                                 .pipeline_ranks = options.pipeline_ranks,
                                 .mpi = on_mpi && on_cpu,
                                 .muon_groups = OptimizerOf(options).matrix_groups};
  RunPlan plan = {.parameters = model.config.parameter_count(),
                  .stage_bytes = placement ? placement->sent_bytes() : 0,
                  .note = DescribeIdleRanks(options)};
  ABSL_ASSIGN_OR_RETURN(plan.rank,
                        placement ? placement->PlanShards(shape)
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
  if (options.checkpoint_every == 0 || !SavesInBackground(options) || !Trains(options)) return plan;
  const auto bytes = [&](Purpose of) { return plan.rank.memory_bytes[static_cast<int>(of)]; };
  // Under LoRA only the adapters are saved. Those are the weights that have FP32 gradients.
  const int64_t masters = UsesLora(options)
                              ? bytes(Purpose::kGradientShards) / SizeOf(DType::kF32) *
                                    SizeOf(ShardOptionsOf(options).master_dtype)
                              : bytes(Purpose::kMasterWeights);
  plan.checkpoint_bytes = (masters + bytes(Purpose::kOptimizerState)) / options.replicas;
  return plan;
}

absl::StatusOr<RunPlan> PlanModel(const Options& options, const models::LlamaSpec& model,
                                  bool on_mpi) {
  if (static_cast<double>(model.config.parameter_count()) * static_cast<double>(RoundsOf(options)) >
      kMaxParameterPasses) {
    return absl::InvalidArgumentError("parameters times microbatches per rank exceed 10^17");
  }
  if (!model.pipeline.has_value()) return PlanRank(options, model, nullptr, on_mpi);
  RunPlan largest, largest_on_host;
  for (int rank = 0; rank < options.pipeline_ranks; ++rank) {
    ABSL_ASSIGN_OR_RETURN(
        const auto placement,
        pipeline::Placement::Create(model.pipeline->schedule, model.pipeline->stages,
                                    comm::Rank(rank), ShardOptionsOf(options)));
    ABSL_ASSIGN_OR_RETURN(const RunPlan plan, PlanRank(options, model, &placement, on_mpi));
    if (plan.memory_bytes() > largest.memory_bytes()) largest = plan;
    if (plan.host_memory_bytes() > largest_on_host.host_memory_bytes()) largest_on_host = plan;
  }
  largest.rank.host_memory_bytes = largest_on_host.rank.host_memory_bytes;
  largest.checkpoint_bytes = largest_on_host.checkpoint_bytes;
  return largest;
}

}  // namespace

int64_t RunPlan::memory_bytes() const {
  return std::accumulate(rank.memory_bytes.begin(), rank.memory_bytes.end(), int64_t{0});
}

int64_t RunPlan::host_memory_bytes() const {
  return std::accumulate(rank.host_memory_bytes.begin(), rank.host_memory_bytes.end(),
                         checkpoint_bytes);
}

int64_t ReservedBytes(const RankOptions& options) {
  constexpr int64_t kForCuda = int64_t{2} << 30;
  constexpr int64_t kForCommunicator = 512 << 20;
  if (options.device == "cpu") return 0;
  // Each axis splits a communicator in two ways.
  const int axes = (options.replicas > 1 ? 1 : 0) + (options.pipeline_ranks > 1 ? 1 : 0);
  return kForCuda + (options.ranks > 1 ? (1 + 2 * axes) * kForCommunicator : 0);
}

absl::StatusOr<RunPlan> PlanRun(const Options& options, bool on_mpi) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(const auto model, Model::Load(options, /*read_weights=*/false));
  return PlanModel(options, model, on_mpi);
}

absl::Status CheckMemory(const Job& job, int64_t bytes_available_per_rank, bool on_mpi) {
  ABSL_ASSIGN_OR_RETURN(const RunPlan plan, PlanModel(job.options, job.model, on_mpi));
  const int64_t needed = NeededBytes(job.options, plan);
  if (needed <= bytes_available_per_rank) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "this run would be out of memory: with %d parameters and --ranks=%d, a rank needs %s and has "
      "%s\n%s"
      "For the changes of flags that would fit, pass this run's flags to\n  %s --device=%s "
      "--ranks=%d --device_memory=%dMiB",
      plan.parameters, job.options.ranks, SizeText(needed), SizeText(bytes_available_per_rank),
      MemoryText(plan), program::CommandFor("plan"), job.options.device, job.options.ranks,
      (bytes_available_per_rank + ReservedBytes(job.options)) >> 20));
}

absl::Status CheckHostMemory(const Job& job, int64_t bytes_available_per_rank) {
  if (job.options.device == "cpu" || job.options.offload == "none") return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const RunPlan plan, PlanModel(job.options, job.model, /*on_mpi=*/false));
  if (plan.host_memory_bytes() <= bytes_available_per_rank) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("this run would be out of host memory: with --offload=optimizer a rank needs "
                      "%s, and its share of the host is %s\n%s"
                      "--optimizer_state, --master_dtype, --freeze and more hosts shrink that.",
                      SizeText(plan.host_memory_bytes()), SizeText(bytes_available_per_rank),
                      AsLines(HostRows(plan))));
}

bool FitsWithTiles(const Job& job, int64_t bytes_available_per_rank) {
  if (job.options.attention != "auto" || job.options.device != "cuda") return false;
  const auto plan = PlanModel(job.options, WithTiles(job.model), /*on_mpi=*/false);
  return plan.ok() && plan->memory_bytes() <= bytes_available_per_rank;
}

std::string SizeText(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? absl::StrFormat("%.1f MiB", mebibytes)
                          : absl::StrFormat("%.2f GiB", mebibytes / 1024);
}

std::string AsTable(const RunPlan& plan) {
  return absl::StrFormat("Parameters: %d\n%sSent per rank and step:\n%s%s", plan.parameters,
                         MemoryText(plan), AsLines(WireRows(plan)),
                         plan.note.empty() ? "" : "Note: " + plan.note + "\n");
}

nlohmann::ordered_json AsJson(const RunPlan& plan) {
  nlohmann::ordered_json json = {{"parameters", plan.parameters}};
  for (const auto& [title, rows] : {std::pair("memory_bytes", MemoryRows(plan)),
                                    {"host_memory_bytes", HostRows(plan)},
                                    {"wire_bytes", WireRows(plan)}}) {
    for (const auto& [name, bytes] : rows) {
      json[title][absl::StrReplaceAll(name, {{" ", "_"}})] = bytes;
    }
  }
  if (!plan.note.empty()) json["note"] = plan.note;
  return json;
}

}  // namespace shard8::train
