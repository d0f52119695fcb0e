#ifndef SHARD8_COMM_MESH_H_
#define SHARD8_COMM_MESH_H_

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/communicator.h"

namespace shard8::comm {

// The groups that one rank of a job belongs to. They are borrowed, and are on one device. Like
// them, it belongs to that rank's thread.
struct Mesh {
  // The ranks over which parameters are sharded.
  Communicator* shard = nullptr;
  // For hybrid sharding, set both of these: the ranks that hold the same shard as this one, and the
  // ranks of all replicas together, which each train on different data.
  Communicator* replicate = nullptr;
  Communicator* data = nullptr;
  // For a pipeline, set both of these: the ranks that hold the other stages for this one's data,
  // and every rank of every stage. The groups above then span one pipeline rank's stages.
  Communicator* pipeline = nullptr;
  Communicator* world = nullptr;

  // Where this rank stands among all that train on different data.
  int data_rank() const {
    return (replicate == nullptr ? 0 : replicate->rank().value()) * shard->size() +
           shard->rank().value();
  }
  int data_size() const { return (replicate == nullptr ? 1 : replicate->size()) * shard->size(); }

  // The groups that are set, each once.
  std::vector<Communicator*> groups() const;
};

// The ranks that remain for each replica are its shards.
struct MeshShape {
  int replicas = 1;
  // If set, even to 1, the mesh is a pipeline's.
  std::optional<int> pipeline_ranks;
};

// Not thread-safe.
//
// The groups of a pipeline x replicas x shards mesh, in which neighbouring ranks share a replica.
class MeshGroups {
 public:
  // Collective. `replicas` times `pipeline_ranks` must divide the number of ranks, and `world` must
  // outlive the result.
  static absl::StatusOr<MeshGroups> Split(Communicator& world, const MeshShape& shape);

  const Mesh& mesh() const { return mesh_; }

 private:
  MeshGroups() = default;

  absl::StatusOr<Communicator*> Add(Communicator& parent, int color, std::string_view name);

  Mesh mesh_;
  std::vector<std::unique_ptr<Communicator>> groups_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_MESH_H_
