#ifndef SHARD8_COMM_MPI_MPI_TRANSPORT_H_
#define SHARD8_COMM_MPI_MPI_TRANSPORT_H_

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "comm/mpi/deputy.h"
#include "comm/transport.h"

namespace shard8::comm::mpi {

// Collective. See `Session::Create`. MPI's counts are `int`, so no call is given one above
// `max_count`, which tests lower.
absl::StatusOr<std::unique_ptr<Transport>> CreateTransport(Device& device, MPI_Comm comm,
                                                           absl::Duration timeout,
                                                           std::unique_ptr<Deputy> initializer,
                                                           int max_count = 1 << 27);

}  // namespace shard8::comm::mpi

#endif  // SHARD8_COMM_MPI_MPI_TRANSPORT_H_
