#ifndef SHARD8_FSDP_GROUPS_H_
#define SHARD8_FSDP_GROUPS_H_

#include <array>
#include <vector>

#include "absl/status/status.h"
#include "comm/mesh.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"

namespace shard8::fsdp {

// A shard manager's communicators, by what a step does with them.
struct Groups {
  // The mesh has passed `CheckMesh`.
  static Groups Of(comm::Mesh mesh, const Options& options);

  Device& device() const { return mesh.shard->device(); }
  MeshPlace Place() const;
  // Gathers the unit's weights, and reduce-scatters its gradients.
  comm::Communicator& ShardsOf(const UnitLayout& unit) const {
    return *shardings[unit.sharding].shard;
  }
  bool IsFirstReplica(const UnitLayout& unit) const;
  // Whether several of this rank's pipeline stages may each run a microbatch's backward on it.
  bool AllowsRepeats(const UnitSpec& unit) const { return staged && unit.tied; }
  // For an error after which this rank's collectives no longer match the others'.
  absl::Status AbortIfError(absl::Status status) const;

  comm::Mesh mesh;  // Its `data`, `stage` and `world` are set.
  // The mesh as the units of each `Sharding` see it, with only `shard`, `replicate` and `tensor`.
  std::array<comm::Mesh, kShardings.size()> shardings;
  // The ranks that together hold every element of every weight of this stage.
  comm::Communicator* weights = nullptr;
  // Whether ranks declare different units, and so may see different numbers of backward passes.
  bool staged = false;
  std::vector<comm::Communicator*> all;  // They fail together.
};

// What is wrong with a mesh in itself, and then what is wrong with it for these options and units.
absl::Status CheckMesh(const comm::Mesh& mesh);
absl::Status CheckMeshFor(const comm::Mesh& mesh, const Options& options, int64_t units);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_GROUPS_H_
