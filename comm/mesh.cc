#include "comm/mesh.h"

#include <algorithm>
#include <numeric>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::comm {
namespace {

absl::Status CheckShape(const MeshShape& shape, int ranks) {
  const auto& [replicas, pipeline_ranks, tensor_ranks, expert_ranks] = shape;
  int shards = ranks;
  for (const int factor : {pipeline_ranks.value_or(1), tensor_ranks.value_or(1), replicas}) {
    if (factor < 1 || shards % factor != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          ranks, " ranks cannot form ", replicas, " equal replicas",
          pipeline_ranks ? absl::StrCat(" on each of ", *pipeline_ranks, " pipeline ranks") : "",
          tensor_ranks ? absl::StrCat(" with tensor groups of ", *tensor_ranks) : ""));
    }
    shards /= factor;
  }
  const int experts = expert_ranks.value_or(1);
  if (experts >= 1 && replicas * shards % experts == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the ", replicas * shards,
                   " ranks that train on different data cannot form expert groups of ", experts));
}

}  // namespace

int ExpertShards(int shards, int expert_ranks) { return shards / std::gcd(shards, expert_ranks); }

std::vector<Communicator*> Mesh::groups() const {
  std::vector<Communicator*> groups;
  for (Communicator* group : {shard, replicate, data, pipeline, world, tensor, stage, expert,
                              expert_shard, expert_replicate}) {
    if (group != nullptr && std::ranges::count(groups, group) == 0) groups.push_back(group);
  }
  return groups;
}

absl::StatusOr<Communicator*> MeshGroups::Add(Communicator& parent, int color,
                                              std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(groups_.emplace_back(), parent.Split(color, 0, name));
  return groups_.back().get();
}

absl::Status MeshGroups::AddExpertGroups(Communicator& data, int expert_ranks) {
  const int shards = ExpertShards(mesh_.shard->size(), expert_ranks);
  const int holder = data.rank().value() / expert_ranks;
  const int expert = data.rank().value() % expert_ranks;
  ABSL_ASSIGN_OR_RETURN(mesh_.expert, Add(data, holder, "expert"));
  ABSL_ASSIGN_OR_RETURN(mesh_.expert_shard,
                        Add(data, holder / shards * expert_ranks + expert, "expert shard"));
  if (shards * expert_ranks == data.size()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(mesh_.expert_replicate,
                        Add(data, holder % shards * expert_ranks + expert, "expert replicate"));
  return absl::OkStatus();
}

absl::StatusOr<MeshGroups> MeshGroups::Split(Communicator& world, const MeshShape& shape) {
  ABSL_RETURN_IF_ERROR(CheckShape(shape, world.size()));
  MeshGroups groups;
  Mesh& mesh = groups.mesh_;
  Communicator* data = &world;
  if (shape.pipeline_ranks.has_value()) {
    const int width = world.size() / *shape.pipeline_ranks;
    mesh.world = &world;
    ABSL_ASSIGN_OR_RETURN(data, groups.Add(world, world.rank().value() / width, "stage"));
    ABSL_ASSIGN_OR_RETURN(mesh.pipeline,
                          groups.Add(world, world.rank().value() % width, "pipeline"));
  }
  if (shape.tensor_ranks.has_value()) {
    const int rank = data->rank().value();
    mesh.world = &world;
    mesh.stage = data;
    ABSL_ASSIGN_OR_RETURN(mesh.tensor,
                          groups.Add(*mesh.stage, rank / *shape.tensor_ranks, "tensor"));
    ABSL_ASSIGN_OR_RETURN(data, groups.Add(*mesh.stage, rank % *shape.tensor_ranks, "data"));
  }
  mesh.shard = data;
  if (shape.replicas > 1) {
    const int shards = data->size() / shape.replicas;
    mesh.data = data;
    ABSL_ASSIGN_OR_RETURN(mesh.shard, groups.Add(*data, data->rank().value() / shards, "shard"));
    ABSL_ASSIGN_OR_RETURN(mesh.replicate,
                          groups.Add(*data, data->rank().value() % shards, "replicate"));
  }
  if (shape.expert_ranks.has_value()) {
    ABSL_RETURN_IF_ERROR(groups.AddExpertGroups(*data, *shape.expert_ranks));
  }
  return groups;
}

}  // namespace shard8::comm
