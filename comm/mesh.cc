#include "comm/mesh.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::comm {

std::vector<Communicator*> Mesh::groups() const {
  std::vector<Communicator*> groups;
  for (Communicator* group : {shard, replicate, data, pipeline, world}) {
    if (group != nullptr && std::ranges::count(groups, group) == 0) groups.push_back(group);
  }
  return groups;
}

absl::StatusOr<Communicator*> MeshGroups::Add(Communicator& parent, int color,
                                              std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(groups_.emplace_back(), parent.Split(color, 0, name));
  return groups_.back().get();
}

absl::StatusOr<MeshGroups> MeshGroups::Split(Communicator& world, const MeshShape& shape) {
  const auto& [replicas, pipeline_ranks] = shape;
  const int parts = pipeline_ranks.value_or(1);
  if (replicas < 1 || parts < 1 || world.size() % parts != 0 ||
      world.size() / parts % replicas != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(world.size(), " ranks cannot form ", replicas, " equal replicas",
                     pipeline_ranks ? absl::StrCat(" on each of ", parts, " pipeline ranks") : ""));
  }
  MeshGroups groups;
  Mesh& mesh = groups.mesh_;
  Communicator* data = &world;
  if (pipeline_ranks.has_value()) {
    const int width = world.size() / parts;
    mesh.world = &world;
    ABSL_ASSIGN_OR_RETURN(data, groups.Add(world, world.rank().value() / width, "stage"));
    ABSL_ASSIGN_OR_RETURN(mesh.pipeline,
                          groups.Add(world, world.rank().value() % width, "pipeline"));
  }
  mesh.shard = data;
  if (replicas == 1) return groups;
  const int shards = data->size() / replicas;
  mesh.data = data;
  ABSL_ASSIGN_OR_RETURN(mesh.shard, groups.Add(*data, data->rank().value() / shards, "shard"));
  ABSL_ASSIGN_OR_RETURN(mesh.replicate,
                        groups.Add(*data, data->rank().value() % shards, "replicate"));
  return groups;
}

}  // namespace shard8::comm
