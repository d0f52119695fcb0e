#include <string>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "tools/program/program.h"
#include "tools/train/flags.h"
#include "tools/train/step/run_plan.h"

ABSL_FLAG(bool, json, false, "Print JSON instead of a table");
ABSL_FLAG(bool, mpi, false,
          "Plan for CPU ranks under mpirun, whose reductions need a workspace. For several hosts, "
          "also give --threads");

namespace {

absl::StatusOr<std::string> Run(int argc, char** argv) {
  const shard8::program::Usage usage = {
      "Predicts the memory and traffic of a training run. It takes all flags of train, and shows "
      "here\nthose that change a plan.",
      "plan --model=config.json --device=cuda --ranks=512 --recompute"};
  ABSL_ASSIGN_OR_RETURN(const auto phases,
                        shard8::train::ParseFlags(argc, argv, usage, shard8::train::kPlanned));
  ABSL_ASSIGN_OR_RETURN(const auto plan,
                        shard8::train::PlanRun(phases.back(), absl::GetFlag(FLAGS_mpi)));
  return absl::GetFlag(FLAGS_json) ? AsJson(plan) : AsTable(plan);
}

}  // namespace

int main(int argc, char** argv) { return shard8::program::Finish("plan", Run(argc, argv)); }
