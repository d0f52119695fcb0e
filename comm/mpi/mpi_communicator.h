// Communicators on MPI, for ranks that are processes with CPU devices.
//
// Operations advance only while a rank is in a call on one of its related communicators, so a
// deadline counts from the start of the wait. A reduce-scatter adds in rank order, like threads,
// and needs a workspace the size of the other ranks' pieces. An all-reduce of at least 16 KiB for
// each rank adds in rank order too, and a smaller one may not. All add narrow floats in FP32.
//
// MPI cannot cancel a collective, and would go on writing to its buffers. So after a failure make
// no MPI call but `MPI_Abort`, or just end the process with an error; the launcher then ends the
// job.
//
// Like MPI's own set-up, the functions here are not thread-safe.

#ifndef SHARD8_COMM_MPI_MPI_COMMUNICATOR_H_
#define SHARD8_COMM_MPI_MPI_COMMUNICATOR_H_

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "comm/communicator.h"

namespace shard8::comm::mpi {

// Initialises MPI, and connects all processes of the job. It blocks until they have called it, or
// until the timeout. Unless there was a failure, MPI is finalised with the last related
// communicator, so a process can do this once.
absl::StatusOr<std::unique_ptr<Communicator>> Connect(Device& device, const Options& options = {});

// For a program that has initialised MPI. Collective. Works on duplicates of `comm`, so it neither
// changes nor frees yours. Destroy the result before `MPI_Finalize`.
//
// MPI is called on the thread that issues or waits. From `MPI_THREAD_SERIALIZED` on, `Split` hands
// its one blocking call to another thread meanwhile; below that level, that call has no deadline.
absl::StatusOr<std::unique_ptr<Communicator>> Borrow(Device& device, MPI_Comm comm,
                                                     const Options& options = {});

}  // namespace shard8::comm::mpi

#endif  // SHARD8_COMM_MPI_MPI_COMMUNICATOR_H_
