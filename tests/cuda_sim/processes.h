// The other ways in which a program can come by NCCL communicators. Each runs `body` on a thread
// for each rank, and the test fails if any of them throws.

#ifndef SHARD8_TESTS_CUDA_SIM_PROCESSES_H_
#define SHARD8_TESTS_CUDA_SIM_PROCESSES_H_

#include <nccl.h>

#include <functional>
#include <memory>

#include "tests/support/bench.h"

namespace shard8::testing {

// More than the simulated NCCL buffers, and what it reduces on a ring and not on a tree.
inline constexpr int kLargeCount = 2000;

inline absl::Status SumOver(const Rank& rank, comm::Communicator& group, View data) {
  return rank.Complete(group.AllReduceInPlace(rank.stream(), data, comm::ReduceOp::kSum));
}

// Each rank calls `Connect`, as a process would.
void OnConnectedRanks(int count, const std::function<void(Rank&)>& body,
                      const comm::Options& options = {.timeout = kLongTimeout});

// One call of `BorrowAll` serves all ranks.
void OnBorrowedRanks(int count, const std::function<void(Rank&)>& body);

// Each rank has a non-blocking communicator that shard8 does not know of.
void OnOwnCommunicators(int count, const std::function<void(Device&, ncclComm_t, int rank)>& body);

struct AbortOwn {
  void operator()(ncclComm_t comm) const { ncclCommAbort(comm); }
};
using OwnCommunicator = std::unique_ptr<ncclComm, AbortOwn>;

void PollToSuccess(ncclComm_t comm);

// Non-blocking communicators on the current GPU, which are ready when these return.
ncclComm_t ConnectOwn(const ncclUniqueId& id, int rank, int size);
ncclComm_t SplitOwn(ncclComm_t parent, int color);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_CUDA_SIM_PROCESSES_H_
