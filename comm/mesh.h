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
  // For tensor parallelism, set this and `world`: the ranks that work on the same microbatch, each
  // with its part of the parameters that are cut. `shard`, `replicate`, `data` and `pipeline` then
  // hold only ranks with this one's place in it.
  Communicator* tensor = nullptr;
  // With both `tensor` and `pipeline`, also set this: all ranks that hold this one's stages.
  Communicator* stage = nullptr;
  // For expert parallelism, set the first two of these, which regroup the ranks of `data`: the
  // ranks that hold different experts and exchange tokens, and those over which this rank's experts
  // are sharded. If other ranks hold the same shards of them, set the third too.
  Communicator* expert = nullptr;
  Communicator* expert_shard = nullptr;
  Communicator* expert_replicate = nullptr;

  // Where this rank stands among all that train on different data.
  int data_rank() const {
    return (replicate == nullptr ? 0 : replicate->rank().value()) * shard->size() +
           shard->rank().value();
  }
  int data_size() const { return (replicate == nullptr ? 1 : replicate->size()) * shard->size(); }

  // Without the group, there is one rank.
  int tensor_rank() const { return tensor == nullptr ? 0 : tensor->rank().value(); }
  int tensor_size() const { return tensor == nullptr ? 1 : tensor->size(); }
  int expert_rank() const { return expert == nullptr ? 0 : expert->rank().value(); }
  int expert_size() const { return expert == nullptr ? 1 : expert->size(); }

  // The groups that are set, each once.
  std::vector<Communicator*> groups() const;
};

// The ranks that remain for each replica are its shards.
struct MeshShape {
  int replicas = 1;
  // If set, even to 1, the mesh is a pipeline's.
  std::optional<int> pipeline_ranks;
  // If set, even to 1, the mesh has a tensor group of this size.
  std::optional<int> tensor_ranks = {};
  // The same for an expert group. It takes no further ranks, and must divide replicas times shards.
  std::optional<int> expert_ranks = {};
};

// Not public. Over how many ranks `MeshGroups` shards each expert, if it shards the dense units
// over `shards`. An expert group takes its ranks from a replica's shards as far as it can, and then
// from replicas.
int ExpertShards(int shards, int expert_ranks);

// Not thread-safe.
//
// The groups of a pipeline x replicas x shards x tensor mesh, in which neighbouring ranks share a
// tensor group, and then a replica. An expert group is neighbouring ranks of `Mesh::data`.
class MeshGroups {
 public:
  // Collective. The product of `replicas`, `pipeline_ranks` and `tensor_ranks` must divide the
  // number of ranks, and `world` must outlive the result.
  static absl::StatusOr<MeshGroups> Split(Communicator& world, const MeshShape& shape);

  const Mesh& mesh() const { return mesh_; }

 private:
  MeshGroups() = default;

  absl::StatusOr<Communicator*> Add(Communicator& parent, int color, std::string_view name);
  absl::Status AddExpertGroups(Communicator& data, int expert_ranks);

  Mesh mesh_;
  std::vector<std::unique_ptr<Communicator>> groups_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_MESH_H_
