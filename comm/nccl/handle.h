// One NCCL communicator, and the ways to end it.

#ifndef SHARD8_COMM_NCCL_HANDLE_H_
#define SHARD8_COMM_NCCL_HANDLE_H_

#include <nccl.h>

#include <list>

#include "absl/functional/function_ref.h"

namespace shard8::comm::nccl {

struct Handle {
  ncclComm_t comm = nullptr;
  bool owned = true;
  // NCCL may write `comm` at any time until the parent's split is complete or aborted.
  bool awaits_split = false;
  // A call of ours has not polled as a success. If this is still so after `EndHandles`, the
  // communicator is borrowed and could not be revoked.
  bool in_call = false;
};

// The state of the latest call. A null communicator is in progress.
ncclResult_t Poll(ncclComm_t comm);

// Start a call of ours, and poll it while they return `ncclInProgress`. They keep `in_call`.
ncclResult_t StartCall(Handle& handle, absl::FunctionRef<ncclResult_t()> call);
ncclResult_t PollCall(Handle& handle);

// Destroys the owned communicators. If they have `failed`, it aborts them instead, and revokes the
// borrowed ones. Either way it lets go of all, after a bounded wait.
void EndHandles(std::list<Handle>& handles, bool failed);

// For ended handles that are about to be freed. Keeps those that NCCL may still write to.
void KeepUnfinishedSplits(std::list<Handle>& handles);

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_HANDLE_H_
