#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "absl/status/status_macros.h"
#include "tools/train/built_in_text.h"
#include "tools/train/flags.h"
#include "tools/train/trainer.h"

namespace {

absl::Status Run(int argc, char** argv) try {
  ABSL_ASSIGN_OR_RETURN(auto options,
                        shard8::train::ParseFlags(argc, argv, "Trains a sharded Llama."));
  options.default_text = shard8::train::BuiltInText();
  return shard8::train::Train(options, std::cout, isatty(STDOUT_FILENO) != 0);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

int main(int argc, char** argv) {
  // A closed pipe or a file size limit then fails the write instead of killing the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  const absl::Status status = Run(argc, argv);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "train: " << status.message() << '\n';
  return EXIT_FAILURE;
}
