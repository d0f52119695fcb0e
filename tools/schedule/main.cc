#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeline/csv.h"
#include "pipeline/generators.h"
#include "pipeline/notation.h"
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

// Abseil's own help names source files and exits with a failure.
std::string Help() {
  std::map<std::string_view, std::string> lines;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (!flag->Filename().starts_with("tools/")) continue;
    lines[name] =
        absl::StrFormat("  --%s=%s\n      %s.\n", name, flag->DefaultValue(), flag->Help());
  }
  std::string help =
      absl::StrCat("Usage: ", Usage(), ".\nValidates a pipeline schedule, and shows ",
                   "its timeline and costs. The flags, with their defaults:\n");
  for (const auto& [name, line] : lines) help += line;
  return help;
}

int DefaultWidth() {
  winsize size = {};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : ReportOptions().width;
}

absl::StatusOr<std::string> Run(int argc, char** argv) {
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY"); folder && chdir(folder) != 0) {
    return absl::ErrnoToStatus(errno, pipeline::Escaped(folder));
  }
  const auto asks_for_help = [](std::string_view word) { return word == "--help" || word == "-h"; };
  if (std::any_of(argv, argv + argc, asks_for_help)) return Help();
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  if (words.size() != 2) {
    return absl::InvalidArgumentError(absl::StrCat("name one schedule: ", Usage(), "; see --help"));
  }
  const ReportOptions options = {.units_per_stage = absl::GetFlag(FLAGS_units_per_stage),
                                 .width = absl::GetFlag(FLAGS_width).value_or(DefaultWidth())};
  if (options.units_per_stage < 1) {
    return absl::InvalidArgumentError("--units_per_stage must be at least 1");
  }
  if (options.width < 1) return absl::InvalidArgumentError("--width must be at least 1");

  ABSL_ASSIGN_OR_RETURN(
      const pipeline::Schedule schedule,
      pipeline::Load(words[1], absl::GetFlag(FLAGS_ranks), absl::GetFlag(FLAGS_microbatches)));
  const std::string format = absl::GetFlag(FLAGS_format);
  if (format == "timeline") return Report(schedule, options);
  if (format == "csv") return ToCsv(schedule);
  if (format == "lowered_csv") {
    ABSL_ASSIGN_OR_RETURN(const pipeline::Schedule lowered, Lower(schedule));
    return ToCsv(lowered);
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown --format \"", pipeline::Escaped(format),
                                                 "\"; use timeline, csv or lowered_csv"));
}

}  // namespace
}  // namespace shard8::schedule

int main(int argc, char** argv) {
  // A closed pipe or a file size limit then fails the write instead of killing the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  const absl::StatusOr<std::string> output = shard8::schedule::Run(argc, argv);
  if (output.ok() && std::cout << *output << std::flush) return EXIT_SUCCESS;
  std::cerr << "schedule: " << (output.ok() ? "cannot write the output" : output.status().message())
            << '\n';
  return EXIT_FAILURE;
}
