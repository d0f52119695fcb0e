// NCCL's operations once they are in a stream. Everything here needs the lock.

#ifndef SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_
#define SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_

#include <nccl.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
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

enum class Algorithm : uint8_t { kRing, kTree };

// Those that one rank wants to connect with a peer.
struct Directions {
  bool send = false;
  bool receive = false;
};

struct Match;

// What the ranks of one communicator share.
struct Clique {
  int size = 0;
  std::map<int, int> gpus;                   // By rank.
  std::map<Algorithm, std::set<int>> users;  // The ranks that have made their first call with it.
  std::map<std::pair<int, int>, std::vector<Directions>> offers;  // By rank and peer, in order.
  std::map<std::pair<int, int>, int> buffered_sends;              // By sender and receiver.
  // By sender, receiver and sequence number. Collectives have -1 for both ranks.
  std::map<std::tuple<int, int, int64_t>, std::shared_ptr<Match>> unmatched;
};

struct Member {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int gpu = 0;
  std::map<std::pair<int, int>, int64_t> issued;
  std::set<std::pair<int, bool>> connected;  // A peer, and whether for sending.
  bool stopped = false;                      // Aborted or revoked.
  ncclResult_t error = ncclSuccess;
  const char* warning = "";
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

inline bool IsTransfer(const Call& call) {
  return call.kind == Kind::kSend || call.kind == Kind::kReceive;
}

// Whether the real NCCL would take these arguments and give a defined result.
bool IsValid(const Call& call);

// Whether another thread of this GPU's process is held up in the driver, and keeps its lock.
bool DriverIsLocked(int gpu);

// Queues one kernel for calls on one stream. It holds the GPU until all of them are matched, except
// for small sends that find room in the peer's buffer.
cudaError_t QueueKernel(const std::vector<Call>& calls);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_NCCL_OPERATIONS_H_
