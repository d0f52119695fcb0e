#include <cstdlib>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "tools/train/flags.h"
#include "tools/train/run_plan.h"

ABSL_FLAG(bool, json, false, "Print JSON instead of a table");

namespace {

absl::Status Run(int argc, char** argv) {
  ABSL_ASSIGN_OR_RETURN(
      const auto options,
      shard8::train::ParseFlags(argc, argv, "Predicts the memory and traffic of a training run."));
  ABSL_ASSIGN_OR_RETURN(const auto plan, shard8::train::PlanRun(options));
  std::cout << (absl::GetFlag(FLAGS_json) ? AsJson(plan) : AsTable(plan));
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc, argv);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "plan: " << status.message() << '\n';
  return EXIT_FAILURE;
}
