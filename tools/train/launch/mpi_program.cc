#include "tools/train/launch/mpi_program.h"

#include <unistd.h>

#include <optional>

#include "tools/program/installation.h"
#include "tools/train/launch/launcher.h"
#include "tools/train/launch/local_ranks.h"

namespace shard8::train {

void SwitchToMpiProgram(char** argv) {
  const std::optional<Launcher> launcher = Launcher::Detect("cpu").value_or(std::nullopt);
  if (ConnectMpi != nullptr || !launcher.has_value() || !launcher->has_mpi) return;
  execv(program::OwnPath().concat("_mpi").c_str(), argv);
}

}  // namespace shard8::train
