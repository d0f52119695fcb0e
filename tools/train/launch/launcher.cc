#include "tools/train/launch/launcher.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <initializer_list>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "device/view.h"

namespace shard8::train {
namespace {

class Variables {
 public:
  explicit Variables(const Environment& given) : given_(given) {}

  // An empty one counts as unset.
  std::string Get(const char* name) const {
    if (given_.has_value()) return given_->contains(name) ? given_->at(name) : "";
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
  }
  bool Has(const char* name) const { return !Get(name).empty(); }
  bool CountsSeveral(const char* name) const { return Has(name) && Get(name) != "1"; }

  absl::StatusOr<int> Number(const char* name, int min, int max,
                             std::optional<int> if_unset = {}) const {
    int value = if_unset.value_or(min - 1);
    if ((!Has(name) || absl::SimpleAtoi(Get(name), &value)) && value >= min && value <= max) {
      return value;
    }
    return absl::InvalidArgumentError(absl::StrCat("the launcher's ", name, " must be from ", min,
                                                   " to ", max, ", not \"", Get(name), "\""));
  }

  std::string Join(std::initializer_list<const char*> names) const {
    std::string text;
    for (const char* name : names) absl::StrAppend(&text, Get(name), "/");
    return text;
  }

 private:
  const Environment& given_;
};

absl::Status ReadRanks(const Variables& env, const char* rank, const char* size,
                       const char* local_rank, Launcher& launcher) {
  ABSL_ASSIGN_OR_RETURN(launcher.size, env.Number(size, 1, kMaxRanks));
  ABSL_ASSIGN_OR_RETURN(launcher.rank, env.Number(rank, 0, launcher.size - 1));
  ABSL_ASSIGN_OR_RETURN(launcher.local_rank, env.Number(local_rank, 0, launcher.size - 1, 0));
  return absl::OkStatus();
}

std::string SlurmStep(const Variables& env) {
  return env.Join({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
}

absl::StatusOr<Launcher> Torchrun(const Variables& env) {
  Launcher launcher = {.name = "torchrun"};
  ABSL_RETURN_IF_ERROR(ReadRanks(env, "RANK", "WORLD_SIZE", "LOCAL_RANK", launcher));
  ABSL_ASSIGN_OR_RETURN(launcher.local_size, env.Number("LOCAL_WORLD_SIZE", 1, launcher.size, 1));
  // The address is left out, since hosts may know it by different names. So is the Slurm step,
  // since each host's torchrun may have its own.
  launcher.job = env.Join({"TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID"});
  // Each host counts only the restarts that it caused, so several hosts would disagree on that.
  if (launcher.local_size == launcher.size) {
    std::array<char, HOST_NAME_MAX + 1> host = {};
    gethostname(host.data(), HOST_NAME_MAX);
    launcher.job += env.Join({"TORCHELASTIC_RESTART_COUNT"}) + host.data();
  }
  return launcher;
}

absl::StatusOr<Launcher> Mpirun(const Variables& env) {
  Launcher launcher = {.name = "mpirun", .has_mpi = true};
  ABSL_RETURN_IF_ERROR(ReadRanks(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_LOCAL_RANK", launcher));
  ABSL_ASSIGN_OR_RETURN(launcher.local_size,
                        env.Number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, launcher.size, 1));
  return launcher;
}

absl::StatusOr<Launcher> Srun(const Variables& env) {
  Launcher launcher = {.name = "srun", .has_mpi = env.Has("PMIX_RANK"), .job = SlurmStep(env)};
  ABSL_RETURN_IF_ERROR(
      ReadRanks(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", launcher));
  ABSL_ASSIGN_OR_RETURN(const int hosts, env.Number("SLURM_STEP_NUM_NODES", 1, launcher.size, 1));
  launcher.local_size = static_cast<int>(CeilDiv(launcher.size, hosts));
  return launcher;
}

absl::Status Unknown(const char* variable) {
  return absl::FailedPreconditionError(
      absl::StrCat(variable, " is set by a launcher that this program cannot join; use Open MPI's ",
                   "mpirun, srun or torchrun, as the manual's launching.md shows"));
}

// Launchers nest, and the innermost counts: torchrun runs in srun, and an mpiexec uses it.
absl::StatusOr<std::optional<Launcher>> Find(const Variables& env) {
  if (env.Has("TORCHELASTIC_RUN_ID")) return Torchrun(env);
  if (env.Has("OMPI_COMM_WORLD_SIZE")) return Mpirun(env);
  if (env.Has("MPI_LOCALNRANKS") && env.CountsSeveral("PMI_SIZE")) return Unknown("PMI_SIZE");
  // A step of one task is often a shell, and its program should have all of --ranks.
  if (env.CountsSeveral("SLURM_STEP_NUM_TASKS")) return Srun(env);
  if (env.CountsSeveral("WORLD_SIZE")) return Torchrun(env);
  for (const char* size : {"PMI_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE"}) {
    if (env.CountsSeveral(size)) return Unknown(size);
  }
  for (const char* rank : {"PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}) {
    if (env.Has(rank) && !env.Has("SLURM_STEP_NUM_TASKS")) return Unknown(rank);
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::optional<Launcher>> Launcher::Detect(std::string_view device,
                                                         const Environment& environment) {
  ABSL_ASSIGN_OR_RETURN(std::optional<Launcher> launcher, Find(Variables(environment)));
  if (!launcher || launcher->has_mpi || launcher->size == 1 || device != "cpu") {
    return launcher;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      launcher->name, " started ", launcher->size, " processes without MPI, which ranks on CPUs ",
      "need; use mpirun or srun --mpi=pmix, or pass --device=cuda"));
}

}  // namespace shard8::train
