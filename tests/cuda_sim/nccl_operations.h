// NCCL's operations once they are in a stream. Everything here needs the lock.

#ifndef SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_
#define SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_

#include <nccl.h>

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

namespace shard8::sim {

enum class Kind : uint8_t {
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kBroadcast,
  kAllToAll,
  kSend,
  kReceive
};

struct Match;

// What the ranks of one communicator share.
struct Clique {
  int size = 0;
  // By sender, receiver and sequence number. Collectives have -1 for both ranks.
  std::map<std::tuple<int, int, int64_t>, std::shared_ptr<Match>> unmatched;
};

struct Member {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int gpu = 0;
  std::map<std::pair<int, int>, int64_t> issued;
  bool stopped = false;  // Aborted or revoked.
  ncclResult_t error = ncclSuccess;
};

struct Call {
  std::shared_ptr<Member> member;
  Kind kind = Kind::kAllGather;
  const void* send = nullptr;
  void* receive = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  int peer = 0;  // Or the root.
  cudaStream_t stream = nullptr;
};

// Whether the real NCCL would take these arguments and give a defined result.
bool IsValid(const Call& call);

// Queues one kernel for calls on one stream. It holds the GPU until all of them are matched.
cudaError_t QueueKernel(const std::vector<Call>& calls);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_
