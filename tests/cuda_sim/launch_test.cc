// Jobs with a process for each GPU. Threads play the processes, and share only files and NCCL.

#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/cuda_sim/sim.h"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

std::map<std::string, std::string> Variables(bool torchrun, int rank) {
  const std::string number = std::to_string(rank);
  if (!torchrun) {
    return {{"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_PROCID", number}, {"SLURM_LOCALID", number}};
  }
  return {
      {"TORCHELASTIC_RUN_ID", "x"}, {"WORLD_SIZE", "2"}, {"RANK", number}, {"LOCAL_RANK", number}};
}

train::Options Short(const TempFolder& folder) {
  train::Options options = FixtureOptions("even");
  options.steps = 2;
  options.global_batch = 2 * options.microbatch_size;
  options.out = folder.path();
  return options;
}

std::vector<std::unique_ptr<Run>> Launch(train::Options first, train::Options second,
                                         bool torchrun = true) {
  sim::SetProcessPerGpu();
  first.environment = Variables(torchrun, 0);
  second.environment = Variables(torchrun, 1);
  auto other = std::async(std::launch::async, [&] { return std::make_unique<Run>(second); });
  std::vector<std::unique_ptr<Run>> runs;
  runs.push_back(std::make_unique<Run>(first));
  runs.push_back(other.get());
  return runs;
}

TEST_CASE("torchrun and srun give the bits of one process with two GPUs") {
  const TempFolder alone, launched;
  train::Options options = Short(launched);
  options.ranks = 7;
  const auto runs = Launch(options, options, GENERATE(true, false));
  Must(runs[0]->status());
  Must(runs[1]->status());
  CHECK(runs[0]->Record()["options"]["ranks"] == 2);
  CHECK(runs[1]->console().empty());
  ExpectSameCurve(runs[0]->Lines(), Run(Short(alone)).Lines(), 0, 0);
}

TEST_CASE("A process with no GPU of its own is refused") {
  const TempFolder folder;
  train::Options options = Short(folder);
  options.environment = {{"WORLD_SIZE", "8"}, {"RANK", "4"}, {"LOCAL_RANK", "4"}};
  ExpectError(Run(options).status(), {"process 4 on its host, which has 4 GPUs"});
}

TEST_CASE("An NCCL error in one rank ends the run, and names the collective") {
  const TempFolder folder;
  sim::FailNcclOperation(/*gpu=*/1, /*skipped=*/9);
  const Run run(Short(folder));
  ExpectError(run.status(), {"rank 1", "NCCL: remote process exited", "was stuck in operation"});
  CHECK(ReadFile(folder.path() / "collectives/rank-0.json").find("\"stuck\"") != std::string::npos);
  CHECK_FALSE(std::filesystem::exists(folder.path() / "metrics.jsonl"));
}

TEST_CASE("After an NCCL error in one process, the other ends at its deadline") {
  const TempFolder folder;
  train::Options options = Short(folder);
  options.timeout = absl::Seconds(3);
  sim::FailNcclOperation(/*gpu=*/1, /*skipped=*/9);
  const auto runs = Launch(options, options);
  ExpectError(runs[0]->status(), {"rank 0 waited 3s in", "Rank 0 was stuck in"});
  ExpectError(runs[1]->status(), {"NCCL: remote process exited"});
}

}  // namespace
}  // namespace shard8::testing
