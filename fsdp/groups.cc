#include "fsdp/groups.h"

#include <algorithm>

namespace shard8::fsdp {

Groups Groups::Of(comm::Mesh mesh, const Options& options) {
  if (mesh.data == nullptr) mesh.data = mesh.shard;
  if (mesh.world == nullptr) mesh.world = mesh.data;
  Groups groups = {.mesh = mesh,
                   .gather = mesh.shard,
                   .amax = mesh.data,
                   .norm = mesh.world,
                   .staged = mesh.pipeline != nullptr,
                   .all = mesh.groups()};
  if (mesh.replicate != nullptr) groups.sums.push_back({mesh.replicate, "sum replicas"});
  for (const auto& [unit, holders] : options.shared_units) {
    groups.sums.push_back({holders, "sum stages", unit.value()});
    groups.all.push_back(holders);
  }
  return groups;
}

bool Groups::CountsInNorm(int unit) const {
  return std::ranges::all_of(sums, [&](const Sum& sum) {
    return sum.unit.value_or(unit) != unit || sum.ranks->rank() == comm::Rank(0);
  });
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
  if (mesh.pipeline == nullptr && mesh.world != nullptr &&
      mesh.world != (mesh.data ? mesh.data : mesh.shard)) {
    return absl::InvalidArgumentError(
        "without a `pipeline`, the mesh's `world` must be its `data`");
  }
  if (mesh.pipeline != nullptr &&
      (mesh.world == nullptr || mesh.world->size() != mesh.pipeline->size() * mesh.data_size())) {
    return absl::InvalidArgumentError(
        "the mesh's `world` must hold every rank of its `pipeline`'s stages");
  }
  return absl::OkStatus();
}

absl::Status CheckMeshFor(const comm::Mesh& mesh, const Options& options, int64_t units) {
  if (options.reproducible && mesh.pipeline != nullptr) {
    return absl::InvalidArgumentError("reproducible mode refuses a pipeline");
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
