#include <cstdint>
#include <string>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "tools/plan/verdict.h"
#include "tools/program/program.h"
#include "tools/train/flags.h"
#include "tools/train/output/records.h"
#include "tools/train/step/run_plan.h"

ABSL_FLAG(bool, json, false, "Print JSON instead of a table");
ABSL_FLAG(bool, mpi, false,
          "Plan for CPU ranks under mpirun, whose reductions need a workspace. For several hosts, "
          "also give --threads");
ABSL_FLAG(
    std::string, device_memory, "unknown",
    "The memory of one rank's device, as in 80GiB. Says whether the run fits, and if not, which "
    "flags would make it. --device then defaults to cuda");

namespace {

using shard8::train::Dump;

absl::StatusOr<std::string> Run(int argc, char** argv) {
  const shard8::program::Usage usage = {
      "Predicts the memory and traffic of a training run. It takes all flags of train, and shows "
      "here\nthose that change a plan.",
      "plan --model=config.json --ranks=8 --device_memory=80GiB"};
  ABSL_ASSIGN_OR_RETURN(const auto phases,
                        shard8::train::ParseFlags(argc, argv, usage, shard8::train::kPlanned));
  shard8::train::Options options = phases.back();
  const bool json = absl::GetFlag(FLAGS_json), mpi = absl::GetFlag(FLAGS_mpi);
  const std::string memory = absl::GetFlag(FLAGS_device_memory);
  if (memory == "unknown") {
    ABSL_ASSIGN_OR_RETURN(const auto plan, shard8::train::PlanRun(options, mpi));
    return json ? Dump(AsJson(plan), /*indent=*/2) : AsTable(plan);
  }
  if (!options.given.contains("device") && !options.given.contains("config") && !mpi) {
    options.device = "cuda";
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, shard8::plan::ParseSize(memory));
  ABSL_ASSIGN_OR_RETURN(const auto verdict, shard8::plan::Judge(options, bytes, mpi));
  return json ? Dump(AsJson(verdict), /*indent=*/2) : AsText(verdict);
}

}  // namespace

int main(int argc, char** argv) { return shard8::program::Finish("plan", Run(argc, argv)); }
