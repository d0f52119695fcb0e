#include <dlfcn.h>

#include <csignal>

#include "comm/mpi/mpi_communicator.h"
#include "tools/train/launch/local_ranks.h"

namespace shard8::train {
namespace {

// Open MPI may load UCX, which takes over SIGHUP to raise its log level. This gives it back.
__attribute__((constructor)) void RestoreHangupSignal() {
  void* const restore = dlsym(RTLD_DEFAULT, "ucs_debug_disable_signal");
  if (restore != nullptr) reinterpret_cast<void (*)(int)>(restore)(SIGHUP);
}

}  // namespace

absl::StatusOr<std::unique_ptr<comm::Communicator>> ConnectMpi(Device& device,
                                                               const comm::Options& options) {
  return comm::mpi::Connect(device, options);
}

}  // namespace shard8::train
