#include "fsdp/groups.h"

#include <algorithm>

namespace shard8::fsdp {

namespace {

int SizeOrOne(const comm::Communicator* group) { return group == nullptr ? 1 : group->size(); }

// Names the groups that need no name of their own.
comm::Mesh Completed(comm::Mesh mesh) {
  if (mesh.data == nullptr) mesh.data = mesh.shard;
  if (mesh.world == nullptr) mesh.world = mesh.data;
  if (mesh.stage == nullptr) mesh.stage = mesh.tensor == nullptr ? mesh.data : mesh.world;
  return mesh;
}

}  // namespace

Groups Groups::Of(comm::Mesh mesh, const Options& options) {
  mesh = Completed(mesh);
  Groups groups = {
      .mesh = mesh,
      .shardings = {{{.shard = mesh.shard, .replicate = mesh.replicate, .tensor = mesh.tensor},
                     {.shard = mesh.expert_shard,
                      .replicate = mesh.expert_replicate,
                      .tensor = mesh.tensor}}},
      .weights = mesh.tensor == nullptr && mesh.expert == nullptr ? mesh.shard : mesh.stage,
      .staged = mesh.pipeline != nullptr,
      .all = mesh.groups()};
  for (const SharedUnit& shared : options.shared_units) groups.all.push_back(shared.holders);
  return groups;
}

MeshPlace Groups::Place() const {
  return {.data_ranks = mesh.data_size(),
          .data_rank = mesh.data_rank(),
          .shards = {mesh.shard->size(), mesh.expert == nullptr ? 0 : mesh.expert_shard->size()},
          .tensor_ranks = mesh.tensor_size(),
          .tensor_rank = mesh.tensor_rank(),
          .expert_ranks = mesh.expert_size(),
          .expert_rank = mesh.expert_rank()};
}

bool Groups::IsFirstReplica(const UnitLayout& unit) const {
  const comm::Communicator* replicas = shardings[unit.sharding].replicate;
  return replicas == nullptr || replicas->rank() == comm::Rank(0);
}

absl::Status Groups::AbortIfError(absl::Status status) const {
  if (status.ok()) return status;
  for (comm::Communicator* group : all) group->Abort(status);
  return status;
}

absl::Status CheckMesh(const comm::Mesh& mesh) {
  if (mesh.shard == nullptr) return absl::InvalidArgumentError("the mesh has no shard group");
  if (mesh.data == nullptr ? mesh.replicate != nullptr : mesh.data->size() != mesh.data_size()) {
    return absl::InvalidArgumentError("the mesh's `data` must hold every shard of every replica");
  }
  const comm::Mesh full = Completed(mesh);
  const int stage_size = mesh.data_size() * mesh.tensor_size();
  if (mesh.pipeline == nullptr && mesh.tensor == nullptr && full.world != full.data) {
    return absl::InvalidArgumentError(
        "without a `pipeline` or a `tensor` group, the mesh's `world` must be its `data`");
  }
  if ((mesh.pipeline != nullptr || mesh.tensor != nullptr) &&
      (mesh.world == nullptr || mesh.world->size() != SizeOrOne(mesh.pipeline) * stage_size)) {
    return absl::InvalidArgumentError(
        "the mesh's `world` must hold every rank of its `pipeline`'s stages and of its `tensor` "
        "groups");
  }
  if (full.stage->size() != stage_size) {
    return absl::InvalidArgumentError(
        "the mesh's `stage` must hold the `tensor` group of each rank of its `data`");
  }
  const int expert_size =
      mesh.expert_size() * SizeOrOne(mesh.expert_shard) * SizeOrOne(mesh.expert_replicate);
  if ((mesh.expert != nullptr || mesh.expert_shard != nullptr ||
       mesh.expert_replicate != nullptr) &&
      (mesh.expert == nullptr || mesh.expert_shard == nullptr || expert_size != mesh.data_size())) {
    return absl::InvalidArgumentError(
        "the mesh's `expert` and `expert_shard`, with any `expert_replicate`, must together make "
        "up its `data`");
  }
  return absl::OkStatus();
}

absl::Status CheckMeshFor(const comm::Mesh& mesh, const Options& options, int64_t units) {
  if (options.reproducible && mesh.pipeline != nullptr) {
    return absl::InvalidArgumentError("reproducible mode refuses a pipeline");
  }
  if (options.reproducible && (mesh.tensor != nullptr || mesh.expert != nullptr)) {
    return absl::InvalidArgumentError("reproducible mode refuses a tensor or an expert group");
  }
  const auto elsewhere = [&](const auto* part) {
    return part != nullptr && &part->device() != &mesh.shard->device();
  };
  if (std::ranges::any_of(mesh.groups(), elsewhere) || elsewhere(options.gather_stream) ||
      elsewhere(options.reduce_stream)) {
    return absl::InvalidArgumentError("a group or a borrowed stream belongs to another device");
  }
  for (const auto& [unit, holders] : options.shared_units) {
    if (mesh.pipeline == nullptr || holders == nullptr || unit.value() < 0 ||
        unit.value() >= units) {
      return absl::InvalidArgumentError(
          "a shared unit needs a pipeline, its holders, and to exist");
    }
  }
  return CheckOptions(options, mesh.data_size() / mesh.shard->size());
}

}  // namespace shard8::fsdp
