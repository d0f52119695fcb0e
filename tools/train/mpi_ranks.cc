#include "comm/mpi/mpi_communicator.h"
#include "tools/train/local_ranks.h"

namespace shard8::train {

absl::StatusOr<std::unique_ptr<comm::Communicator>> ConnectMpi(Device& device,
                                                               const comm::Options& options) {
  return comm::mpi::Connect(device, options);
}

}  // namespace shard8::train
