#include "tools/program/program.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/program/installation.h"

namespace shard8::program {
namespace {

// Abseil's own help names source files and exits with a failure.
std::string Help(const Usage& usage) {
  std::map<std::string_view, std::string> lines;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (absl::StrContains(flag->Filename(), "absl/")) continue;
    lines[name] =
        absl::StrFormat("  --%s=%s\n      %s.\n", name, flag->DefaultValue(), flag->Help());
  }
  std::string help = absl::StrCat(usage.purpose, " For example:\n\n  ", usage.example, "\n\n",
                                  "Flags are shown with their defaults. --flagfile=FILE reads more "
                                  "from a file, one on each line.\n");
  for (const auto& [title, flags] : usage.groups) {
    std::string section;
    for (const std::string_view flag : flags) section += lines.extract(flag).mapped();
    if (!title.empty()) absl::StrAppend(&help, "\n", title, ":\n", section);
  }
  if (!lines.empty()) help += usage.groups.empty() ? "\n" : "\nOther flags:\n";
  for (const auto& [name, line] : lines) help += line;
  return help;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Start(int argc, char** argv, const Usage& usage) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY"); folder && chdir(folder) != 0) {
    return absl::ErrnoToStatus(errno, "cannot return to the folder that bazel ran in");
  }
  const auto asks_for_help = [](std::string_view word) { return word == "--help" || word == "-h"; };
  if (std::any_of(argv, argv + argc, asks_for_help)) std::exit(Finish("--help", Help(usage)));
  if (std::find(argv, argv + argc, std::string_view("--version")) != argv + argc) {
    std::exit(Finish("--version", absl::StrCat("shard8 ", kVersion, "\n")));
  }
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  return std::vector<std::string>(words.begin() + 1, words.end());
}

int Finish(std::string_view name, const absl::StatusOr<std::string>& output) {
  if (output.ok() && std::cout << *output << std::flush) return EXIT_SUCCESS;
  std::cerr << name << ": " << (output.ok() ? "cannot write the output" : output.status().message())
            << '\n';
  return EXIT_FAILURE;
}

}  // namespace shard8::program
