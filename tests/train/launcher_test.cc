#include "tools/train/launch/launcher.h"

#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "tests/support/files.h"
#include "tools/train/launch/rendezvous.h"

namespace shard8::testing {
namespace {

using train::Launcher;
using Environment = std::map<std::string, std::string>;

Environment Srun() {
  return {{"SLURM_JOB_ID", "77"},        {"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "5"},
          {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "1"}, {"SLURM_STEP_NUM_NODES", "2"}};
}

Environment Torchrun() {
  return {{"TORCHELASTIC_RUN_ID", "none"},
          {"TORCHELASTIC_RESTART_COUNT", "0"},
          {"RANK", "11"},
          {"WORLD_SIZE", "16"},
          {"LOCAL_RANK", "3"},
          {"LOCAL_WORLD_SIZE", "8"}};
}

Environment Mpirun() {
  return {{"OMPI_COMM_WORLD_RANK", "2"},
          {"OMPI_COMM_WORLD_SIZE", "3"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
          {"PMIX_RANK", "2"}};
}

Environment With(Environment base, const Environment& changes) {
  for (const auto& [name, value] : changes) base[name] = value;
  return base;
}

absl::StatusOr<std::optional<Launcher>> Detect(const Environment& environment,
                                               std::string_view device = "cuda") {
  return Launcher::Detect(device, environment);
}

std::string Place(const Environment& environment) {
  const std::optional<Launcher> found = Must(Detect(environment));
  if (!found.has_value()) return "alone";
  return found->name + " " + std::to_string(found->rank) + "/" + std::to_string(found->size) + " " +
         std::to_string(found->local_rank) + "/" + std::to_string(found->local_size) +
         (found->has_mpi ? " mpi" : "");
}

TEST_CASE("The innermost launcher gives a process its place") {
  CHECK(Place({}) == "alone");
  CHECK(Place(Srun()) == "srun 5/8 1/4");
  CHECK(Place(With(Srun(), {{"PMIX_RANK", "5"}})) == "srun 5/8 1/4 mpi");
  CHECK(Place(With(Srun(), Torchrun())) == "torchrun 11/16 3/8");
  CHECK(Place(With(Mpirun(), Torchrun())) == "torchrun 11/16 3/8");
  CHECK(Place(With(Srun(), Mpirun())) == "mpirun 2/3 0/1 mpi");
  CHECK(Place({{"RANK", "1"}, {"WORLD_SIZE", "2"}}) == "torchrun 1/2 0/1");
  // A batch script, and a shell on a node.
  CHECK(Place({{"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}) == "alone");
  CHECK(Place(With(Srun(), {{"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}})) == "alone");
}

TEST_CASE("A job's key is the same on its ranks, and new after a restart") {
  const auto key = [](const Environment& environment) { return Must(Detect(environment))->job; };
  CHECK(key(Torchrun()) == key(With(Torchrun(), {{"RANK", "0"}, {"LOCAL_RANK", "0"}})));
  const Environment restarted = {{"TORCHELASTIC_RESTART_COUNT", "1"}};
  const Environment one_host = With(Torchrun(), {{"LOCAL_WORLD_SIZE", "16"}});
  CHECK(key(one_host) != key(With(one_host, restarted)));
  CHECK(key(Torchrun()) == key(With(Torchrun(), restarted)));  // Hosts differ in their counts.
  CHECK(key(Torchrun()) != key(With(Torchrun(), {{"TORCHELASTIC_RUN_ID", "other"}})));
  CHECK(key(Srun()) == key(With(Srun(), {{"SLURM_PROCID", "0"}})));
  for (const char* name : {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}) {
    CHECK(key(Srun()) != key(With(Srun(), {{name, "9"}})));
  }
}

TEST_CASE("A launcher that cannot be served is an error") {
  ExpectError(Detect(Torchrun(), "cpu").status(), {"torchrun started 16 processes without MPI"});
  ExpectError(Detect(Srun(), "cpu").status(), {"srun --mpi=pmix"});
  ExpectError(Detect({{"PMI_SIZE", "2"}, {"PMI_RANK", "0"}}).status(), {"PMI_SIZE", "cannot join"});
  ExpectError(Detect(With(Srun(), {{"PMI_SIZE", "8"}, {"MPI_LOCALNRANKS", "4"}})).status(),
              {"cannot join"});
  ExpectError(Detect({{"PMIX_RANK", "0"}}).status(), {"PMIX_RANK"});
  ExpectError(Detect({{"WORLD_SIZE", "2"}}).status(), {"RANK must be from 0 to 1, not \"\""});
  ExpectError(Detect(With(Torchrun(), {{"RANK", "16"}})).status(), {"RANK must be from 0 to 15"});
  ExpectError(Detect(With(Torchrun(), {{"WORLD_SIZE", "many"}})).status(), {"WORLD_SIZE", "many"});
}

TEST_CASE("Ranks get rank 0's text through a file, whatever an earlier job left there") {
  const TempFolder folder;
  const auto share = [&](int rank, const std::string& text, absl::Duration timeout) {
    return std::async(std::launch::async, [=, path = folder.path()] {
      return train::ShareThroughFile(path, {.rank = rank, .size = 3, .job = "job"}, text, timeout);
    });
  };
  // This job loses rank 2, and leaves an answer behind. Then one leaves only a request.
  auto lonely = share(0, "stale", absl::Seconds(2));
  CHECK(Must(share(1, "", absl::Minutes(1)).get()) == "stale");
  ExpectError(lonely.get().status(), {"rank 0 waited 2s for rank 2", "share that folder"});
  ExpectError(share(2, "", absl::Milliseconds(50)).get().status(), {"for rank 0"});

  const std::string fresh("fresh\n\0id", 9);
  auto first = share(1, "", absl::Minutes(1));
  CHECK(first.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  auto root = share(0, fresh, absl::Minutes(1));
  CHECK(Must(first.get()) == fresh);
  CHECK(Must(share(2, "", absl::Minutes(1)).get()) == fresh);
  CHECK(Must(root.get()) == fresh);
  CHECK(std::filesystem::is_empty(folder.path()));
}

// On NFS a read fails while the file is being replaced. A folder in the file's place does the same.
TEST_CASE("The rendezvous tries again after a read error, and names one that lasts") {
  namespace fs = std::filesystem;
  const TempFolder folder;
  const auto share = [&](int rank, absl::Duration timeout) {
    return std::async(std::launch::async, [=, path = folder.path()] {
      return train::ShareThroughFile(path, {.rank = rank, .size = 2, .job = "job"}, "id", timeout);
    });
  };
  const auto briefly = absl::Milliseconds(50);
  ExpectError(share(0, briefly).get().status(), {"for rank 1"});
  const fs::path place = fs::directory_iterator(folder.path())->path();
  fs::create_directory(place / "rank-1");
  ExpectError(share(0, briefly).get().status(), {"for rank 1", "rank-1: it is a folder"});
  fs::remove(place / "rank-1");
  fs::create_directory(place / "id");
  ExpectError(share(1, briefly).get().status(), {"for rank 0", "id: it is a folder"});

  auto other = share(1, absl::Minutes(1));
  CHECK(other.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  fs::remove(place / "id");
  CHECK(Must(share(0, absl::Minutes(1)).get()) == "id");
  CHECK(Must(other.get()) == "id");
}

}  // namespace
}  // namespace shard8::testing
