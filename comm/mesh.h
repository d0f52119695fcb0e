#ifndef SHARD8_COMM_MESH_H_
#define SHARD8_COMM_MESH_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/communicator.h"

namespace shard8::comm {

// The groups that one rank of a job belongs to. They are borrowed, and are on one device.
struct Mesh {
  // The ranks over which parameters are sharded.
  Communicator* shard = nullptr;
  // For hybrid sharding, set both of these: the ranks that hold the same shard as this one, and the
  // ranks of all replicas together.
  Communicator* replicate = nullptr;
  Communicator* all = nullptr;

  // Where this rank stands among all that train on different data.
  int data_rank() const {
    return (replicate == nullptr ? 0 : replicate->rank().value()) * shard->size() +
           shard->rank().value();
  }
  int data_size() const { return (replicate == nullptr ? 1 : replicate->size()) * shard->size(); }
};

// The groups of a replicas x shards mesh, in which neighbouring ranks share a replica.
class MeshGroups {
 public:
  // Collective. `replicas` must divide the number of ranks, and `all` must outlive the result.
  static absl::StatusOr<MeshGroups> Split(Communicator& all, int replicas);

  Mesh mesh() const {
    return replicate_ == nullptr ? Mesh{all_} : Mesh{shard_.get(), replicate_.get(), all_};
  }

 private:
  explicit MeshGroups(Communicator& all) : all_(&all) {}

  Communicator* all_;
  std::unique_ptr<Communicator> shard_;
  std::unique_ptr<Communicator> replicate_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_MESH_H_
