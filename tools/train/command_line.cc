#include "tools/train/command_line.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <utility>

#include "absl/status/status_macros.h"
#include "tools/train/built_in_text.h"
#include "tools/train/flags.h"
#include "tools/train/records.h"
#include "tools/train/trainer.h"

namespace shard8::train {
namespace {

absl::Status Run(int argc, char** argv,
                 std::shared_ptr<const fp8::CustomRecipe> custom_recipe) try {
  ABSL_ASSIGN_OR_RETURN(Options options, ParseFlags(argc, argv, "Trains a sharded Llama."));
  options.default_text = BuiltInText();
  options.custom_recipe = std::move(custom_recipe);
  return Train(options, std::cout, isatty(STDOUT_FILENO) != 0);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

int Main(int argc, char** argv, std::shared_ptr<const fp8::CustomRecipe> custom_recipe) {
  // A closed pipe or a file size limit then fails the write instead of killing the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  const absl::Status status = Run(argc, argv, std::move(custom_recipe));
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "train: " << Printable(status.message()) << '\n';
  return EXIT_FAILURE;
}

}  // namespace shard8::train
