// Communicators on NCCL, with one GPU for each rank.
//
// NCCL does not compare the ranks' calls. Without `Options::check_collectives`, a mismatch ends at
// the deadline, or gives wrong data and different values of `Communicator::hash`. A rank's failure
// reaches ranks in other processes as an NCCL error, or at their deadline.
//
// After a failure, `Communicator::Await` returns the error and the data of recent operations is
// undefined, on the other ranks too. The groups of a shard manager's mesh fail together, even if
// they are not related.
//
// Between processes, an exchange starts none of its messages until it has connected to all its new
// peers. So a peer must not wait for one of those messages, directly or through other ranks, before
// its own first transfer with this rank. An `AllToAll` that is not empty connects all peers.
//
// The first `AllToAllV` of a communicator, whatever its counts, blocks the host while it splits off
// a second NCCL communicator and connects all peers on that. NCCL allocates buffers for it then.
//
// NCCL needs one order of all operations on a GPU. Those of all communicators on one `Device` run
// in the order in which they were issued, whatever their streams.
//
// What a split holds in NCCL is freed with the last communicator that is related to it. The
// functions here are thread-safe.

#ifndef SHARD8_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define SHARD8_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <nccl.h>

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"

namespace shard8::comm::nccl {

// For one process with several GPUs: a rank for each device, in order, each for a thread of its
// own. Destroy them on those threads too, as `RunRanks` does, since NCCL may wait for the others.
//
// The ranks of each operation wait for each other on the host, before and after they launch it. So
// a thread may allocate, or launch a kernel for the first time, without deadlocking with NCCL.
// That covers the operation's own ranks; docs/gpu.md has a limit for threads outside a split.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    absl::Span<Device* const> devices, const Options& options = {});

// For a process per GPU: one rank creates the id and sends it to the others by some means.
// `Connect` blocks until all ranks have called it, or until the timeout. Ranks that are threads of
// one process need `CreateCommunicators` instead.
absl::StatusOr<ncclUniqueId> CreateId();
absl::StatusOr<std::unique_ptr<Communicator>> Connect(Device& device, const ncclUniqueId& id,
                                                      Rank rank, int size,
                                                      const Options& options = {});

// Wraps a communicator of yours, in a process with one GPU, and never destroys it. If it is a
// blocking one, deadlines cover its work on the GPU but not the calls on the host. The first
// collective of each size waits on the host for the operations before it. Two ranks must group
// their first transfer in each direction alike, unless an `AllToAll` came before;
// `check_collectives` checks that.
//
// A failure revokes it, which stops its work on the GPU, and waits up to 2 seconds for NCCL to
// finish. Destroy the result of this call. Then abort yours, or destroy it once it polls as
// `ncclSuccess`; do not finalize it. NCCL cannot revoke during a call. If one is stuck, its error
// says so: abort yours before anything else.
//
// To place your own operations in the GPU's order, issue them on a stream that has waited for our
// latest future, and order our next operation's stream after them; or set
// NCCL_LAUNCH_ORDER_IMPLICIT=1.
absl::StatusOr<std::unique_ptr<Communicator>> Borrow(Device& device, ncclComm_t comm,
                                                     const Options& options = {});

// The same for one process with several GPUs, given all ranks of a communicator in order. They wait
// for each other as those of `CreateCommunicators` do. Put a barrier of your threads before and
// after your own NCCL calls too.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> BorrowAll(
    absl::Span<Device* const> devices, absl::Span<const ncclComm_t> comms,
    const Options& options = {});

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_NCCL_COMMUNICATOR_H_
