#include "tools/train/loop/trainer.h"

#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/run_ranks.h"
#include "tools/train/job/job.h"
#include "tools/train/launch/launcher.h"
#include "tools/train/launch/local_ranks.h"
#include "tools/train/loop/rank_run.h"
#include "tools/train/options/machine.h"
#include "tools/train/output/console.h"
#include "tools/train/output/run_record.h"

namespace shard8::train {

absl::Status Train(const Options& options, std::ostream& out, bool is_terminal) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<Launcher> launcher,
                        Launcher::Detect(options.device, options.environment));
  Options launched = options;
  if (launcher.has_value()) {
    launched.ranks = launcher->size;
    if (!options.threads && !options.reproducible) {
      launched.threads = UsableCores(launcher->local_size);
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(launched));
  const std::vector<comm::Fact> facts = launcher ? FactsOf(job) : std::vector<comm::Fact>();
  const LaunchOptions launch = {
      job.options,
      {.timeout = options.timeout, .check_collectives = options.check_collectives},
      options.out.empty() ? std::string(kRunsFolder) : options.out,
      options.tune_products};
  ABSL_ASSIGN_OR_RETURN(LocalRanks local, LocalRanks::Create(launch, launcher));
  // mpirun gives its processes a terminal, wherever their output goes.
  Console console(out, is_terminal && !launcher);
  std::atomic<bool> stopped = false;
  absl::Status status =
      comm::RunRanks(std::move(local.communicators), [&](comm::Communicator& ranks) {
        RankRun run(job, ranks, console);
        absl::Status outcome = run.Run(facts, local);
        if (run.stopped()) stopped = true;
        return outcome;
      });
  console.EndLine();
  return status.ok() && stopped ? absl::CancelledError("stopped before the last step") : status;
}

}  // namespace shard8::train
