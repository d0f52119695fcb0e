#include <sys/ioctl.h>
#include <unistd.h>

#include <optional>
#include <string>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeline/csv.h"
#include "pipeline/generators.h"
#include "pipeline/notation.h"
#include "tools/program/program.h"
#include "tools/schedule/report.h"

ABSL_FLAG(int, ranks, 4, "Pipeline ranks of a named schedule; a file has its own");
ABSL_FLAG(int, microbatches, 8, "Microbatches of a named schedule; a file has its own");
ABSL_FLAG(int, units_per_stage, 1, "The units that a stage gathers, such as its layers");
ABSL_FLAG(std::string, format, "timeline",
          "timeline, with the costs; csv; or lowered_csv, with all communication written out");
ABSL_FLAG(std::optional<int>, width, std::nullopt,
          "Where the timeline wraps. By default, the terminal's width, or else 100");

namespace shard8::schedule {
namespace {

std::string Usage() {
  return absl::StrCat("schedule NAME_OR_FILE, with a CSV file or one of ",
                      absl::StrJoin(pipeline::kScheduleNames, ", "));
}

int DefaultWidth() {
  winsize size = {};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : ReportOptions().width;
}

absl::StatusOr<std::string> Run(int argc, char** argv) {
  const program::Usage usage = {
      absl::StrCat("Usage: ", Usage(),
                   ".\nValidates a pipeline schedule, and shows its timeline and costs."),
      "schedule zero_bubble --ranks=4 --microbatches=8"};
  ABSL_ASSIGN_OR_RETURN(const auto words, program::Start(argc, argv, usage));
  if (words.size() != 1) {
    return absl::InvalidArgumentError(absl::StrCat("name one schedule: ", Usage(), "; see --help"));
  }
  const ReportOptions options = {.units_per_stage = absl::GetFlag(FLAGS_units_per_stage),
                                 .width = absl::GetFlag(FLAGS_width).value_or(DefaultWidth())};
  if (options.units_per_stage < 1) {
    return absl::InvalidArgumentError("--units_per_stage must be at least 1");
  }
  if (options.width < 1) return absl::InvalidArgumentError("--width must be at least 1");

  ABSL_ASSIGN_OR_RETURN(const pipeline::CheckedSchedule schedule,
                        pipeline::LoadCheckedSchedule(words[0], absl::GetFlag(FLAGS_ranks),
                                                      absl::GetFlag(FLAGS_microbatches)));
  const std::string format = absl::GetFlag(FLAGS_format);
  if (format == "timeline") return Report(schedule, options);
  if (format == "csv") return ToCsv(schedule.written());
  if (format == "lowered_csv") return ToCsv(schedule.lowered());
  return absl::InvalidArgumentError(absl::StrCat("unknown --format \"", pipeline::Escaped(format),
                                                 "\"; use timeline, csv or lowered_csv"));
}

}  // namespace
}  // namespace shard8::schedule

int main(int argc, char** argv) {
  return shard8::program::Finish("schedule", shard8::schedule::Run(argc, argv));
}
