#include "tools/train/command_line.h"

#include <sysexits.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <iostream>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "tools/train/built_in_text.h"
#include "tools/train/flags.h"
#include "tools/train/launch/launcher.h"
#include "tools/train/launch/local_ranks.h"
#include "tools/train/launch/stop_signals.h"
#include "tools/train/loop/trainer.h"
#include "tools/train/output/console.h"
#include "tools/train/output/run_folder.h"

namespace shard8::train {
namespace {

// A launcher ends all processes when one fails. This gives the others time to write their reports.
constexpr absl::Duration kLinger = absl::Seconds(1);

void Print(const absl::Status& error) {
  std::cout.flush();
  // In one piece, since other processes write here too.
  std::cerr << "train: " + Printable(error.message()) + "\n";
}

// Without destructors and exit handlers, which could wait for a stuck GPU or meet a thread that is
// still inside MPI.
[[noreturn]] void ExitAfterLingering(const absl::Status& error) {
  Print(error);
  absl::SleepFor(kLinger);
  std::_Exit(EXIT_FAILURE);
}

absl::Status Run(int argc, char** argv,
                 const std::shared_ptr<const fp8::CustomRecipe>& custom_recipe) try {
  SwitchToMpiProgram(argv);
  const program::Usage usage = {"Trains or fine-tunes a sharded Llama, Mistral, Qwen or SmolLM3.",
                                "train --data=book.txt --model=small --out=runs/book"};
  ABSL_ASSIGN_OR_RETURN(auto phases, ParseFlags(argc, argv, usage));
  ABSL_ASSIGN_OR_RETURN(const std::optional<Launcher> launcher, Launcher::Detect(phases[0].device));
  if (phases.size() > 1 && phases[0].out.empty() && !launcher.has_value()) {
    ABSL_ASSIGN_OR_RETURN(const auto folder, RunFolder::Create(""));
    for (Options& phase : phases) phase.out = folder->path();
  }
  absl::Status status;
  for (Options& options : phases) {
    options.default_text = BuiltInText();
    options.custom_recipe = custom_recipe;
    options.should_stop = StopSignalArrived;
    options.give_up = ExitAfterLingering;
    options.resume = options.resume || absl::IsCancelled(status);
    status = Train(options, std::cout, isatty(STDOUT_FILENO) != 0);
    // A launched process can join its job only once, so its next phase needs another launch.
    if (!absl::IsCancelled(status) || StopSignalArrived() || launcher.has_value()) break;
  }
  if (absl::IsCancelled(status) && launcher && launcher->rank == 0 && phases[0].replay.last_step) {
    std::cout << "To go on, launch the replay again with --resume and its --out\n" << std::flush;
  }
  if (!status.ok() && !absl::IsCancelled(status) && launcher.has_value()) {
    ExitAfterLingering(status);
  }
  return status;
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public.
int Main(int argc, char** argv, std::shared_ptr<const fp8::CustomRecipe> custom_recipe) {
  const absl::Status status = Run(argc, argv, custom_recipe);
  if (status.ok()) return EXIT_SUCCESS;
  // Not a success, or a script or a scheduler would take the run for finished.
  if (absl::IsCancelled(status)) return EX_TEMPFAIL;
  Print(status);
  return EXIT_FAILURE;
}

}  // namespace shard8::train
