#include <string>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "tools/program/program.h"
#include "tools/train/flags.h"
#include "tools/train/run_plan.h"

ABSL_FLAG(bool, json, false, "Print JSON instead of a table");

namespace {

absl::StatusOr<std::string> Run(int argc, char** argv) {
  ABSL_ASSIGN_OR_RETURN(
      const auto phases,
      shard8::train::ParseFlags(argc, argv, "Predicts the memory and traffic of a training run."));
  ABSL_ASSIGN_OR_RETURN(const auto plan, shard8::train::PlanRun(phases.back()));
  return absl::GetFlag(FLAGS_json) ? AsJson(plan) : AsTable(plan);
}

}  // namespace

int main(int argc, char** argv) { return shard8::program::Finish("plan", Run(argc, argv)); }
