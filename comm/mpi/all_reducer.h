#ifndef SHARD8_COMM_MPI_ALL_REDUCER_H_
#define SHARD8_COMM_MPI_ALL_REDUCER_H_

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "comm/mpi/session.h"

namespace shard8::comm::mpi {

// Belongs to the rank's own thread.
//
// One communicator's large all-reduces. Open MPI's own first copies all of its input to new memory,
// and takes ten times as long as a copy. These go in rounds that fit a cache. In each, a rank
// fetches the others' parts of its own piece, adds them in rank order, and sends the sum to all.
class AllReducer : public std::enable_shared_from_this<AllReducer> {
 public:
  // `comm` carries nothing else. No message has more than `max_bytes`.
  AllReducer(MPI_Comm comm, std::unique_ptr<Stream> stream, int max_bytes);

  // MPI's own takes fewer steps for a small input, but has no narrow floats.
  bool Suits(View input) const;

  // Makes `flight` do the all-reduce as its session polls it, after those that came before.
  void Enqueue(const Collective& call, Flight& flight);

 private:
  // What `rank` adds up in a round. In the last round, that may be nothing.
  View PieceOf(View all, int64_t round, int rank) const;
  // Both return MPI's result.
  int Fetch(const Collective& call, int64_t round, Flight& flight);
  int Share(const Collective& call, int64_t round, Flight& flight) const;
  absl::Status Add(const Collective& call, int64_t round);

  MPI_Comm comm_;
  std::unique_ptr<Stream> stream_;
  int rank_ = 0;
  int size_ = 0;
  int64_t piece_bytes_ = 0;
  // A piece for each rank. Like MPI's own buffers, it is not the device's memory.
  std::vector<std::byte> fetched_;
  // The all-reduces take turns at `fetched_`.
  int64_t enqueued_ = 0;
  int64_t turn_ = 0;
};

}  // namespace shard8::comm::mpi

#endif  // SHARD8_COMM_MPI_ALL_REDUCER_H_
