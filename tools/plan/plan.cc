#include "tools/plan/plan.h"

#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"
#include "tools/train/job.h"

namespace shard8::plan {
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
          {"total", plan.wire_bytes()}};
}

}  // namespace

int64_t RunPlan::memory_bytes() const {
  return std::accumulate(rank.memory_bytes.begin(), rank.memory_bytes.end(), int64_t{0});
}

absl::StatusOr<RunPlan> PlanRun(const train::Options& options) {
  ABSL_RETURN_IF_ERROR(train::CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(const auto model, train::Model::Load(options, /*read_weights=*/false));
  const int64_t microbatches = options.global_batch / options.microbatch_size;
  const int64_t rounds = CeilDiv(microbatches, options.ranks);
  RunPlan plan = {.parameters = model.config.parameter_count()};
  if (static_cast<double>(plan.parameters) * static_cast<double>(rounds) > kMaxParameterPasses) {
    return absl::InvalidArgumentError("parameters times microbatches per rank exceed 10^17");
  }
  ABSL_ASSIGN_OR_RETURN(plan.rank,
                        fsdp::PlanShards(model.units,
                                         {.shards = options.ranks / options.replicas,
                                          .replicas = options.replicas,
                                          .global_microbatches = static_cast<int>(microbatches)},
                                         ShardOptionsOf(options)));
  ABSL_ASSIGN_OR_RETURN(
      const models::LlamaMemory llama,
      models::Llama::Plan(model.config, model.units, LlamaOptionsOf(options),
                          options.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda,
                          ThreadsOf(options)));
  const int64_t tokens_and_targets = 2 * rounds * options.microbatch_size * options.seq_len;
  plan.rank.memory_bytes[static_cast<int>(Purpose::kActivations)] +=
      llama.activation_bytes + tokens_and_targets * SizeOf(DType::kU32);
  plan.rank.memory_bytes[static_cast<int>(Purpose::kWorkspace)] += llama.workspace_bytes;
  return plan;
}

std::string AsTable(const RunPlan& plan) {
  std::string table = absl::StrFormat("Parameters: %d\n", plan.parameters);
  for (const auto& [title, rows] : {std::pair("Memory per rank", MemoryRows(plan)),
                                    {"Sent per rank and step", WireRows(plan)}}) {
    absl::StrAppendFormat(&table, "%s:\n", title);
    for (const auto& [name, bytes] : rows) {
      absl::StrAppendFormat(&table, "  %-17s%12.1f MiB\n", name,
                            static_cast<double>(bytes) / (1 << 20));
    }
  }
  return table;
}

std::string AsJson(const RunPlan& plan) {
  nlohmann::ordered_json json = {{"parameters", plan.parameters}};
  for (const auto& [title, rows] :
       {std::pair("memory_bytes", MemoryRows(plan)), {"wire_bytes", WireRows(plan)}}) {
    for (const auto& [name, bytes] : rows) {
      json[title][absl::StrReplaceAll(name, {{" ", "_"}})] = bytes;
    }
  }
  return json.dump(2) + "\n";
}

}  // namespace shard8::plan
