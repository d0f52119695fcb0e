#ifndef SHARD8_FSDP_GROUPS_H_
#define SHARD8_FSDP_GROUPS_H_

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "comm/mesh.h"
#include "fsdp/options.h"

namespace shard8::fsdp {

// A shard manager's communicators, by what a step does with them. A step's code reads only these
// roles, so a new kind of parallelism starts as new entries here.
struct Groups {
  // Ranks that hold the same shards as this one, and add their gradients once in each step.
  struct Sum {
    comm::Communicator* ranks = nullptr;
    std::string_view name;  // For traces.
    // Without it, the ranks share all units and run the same passes. With it, they share only this
    // unit, and no rank knows which passes the others have run on it.
    std::optional<int> unit;
  };

  // The mesh has passed `CheckMesh`.
  static Groups Of(comm::Mesh mesh, const Options& options);

  // Whether this rank, of all that hold its shard of the unit, is the one that adds it to the norm.
  bool CountsInNorm(int unit) const;
  // Whether several of this rank's pipeline stages may each run a microbatch's backward on it.
  bool AllowsRepeats(const UnitSpec& unit) const { return staged && unit.tied; }
  // For an error after which this rank's collectives no longer match the others'.
  absl::Status AbortIfError(absl::Status status) const;

  comm::Mesh mesh;                       // Its `data` and `world` are set.
  comm::Communicator* gather = nullptr;  // Gathers weights, and reduce-scatters gradients.
  std::vector<Sum> sums;                 // In the order in which they are taken.
  comm::Communicator* amax = nullptr;    // All ranks that hold these units.
  comm::Communicator* norm = nullptr;    // All ranks that share the norm and the decision to skip.
  // Whether ranks hold different units, and so may see different numbers of backward passes.
  bool staged = false;
  std::vector<comm::Communicator*> all;  // They fail together.
};

// What is wrong with a mesh in itself, and then what is wrong with it for these options and units.
absl::Status CheckMesh(const comm::Mesh& mesh);
absl::Status CheckMeshFor(const comm::Mesh& mesh, const Options& options, int64_t units);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_GROUPS_H_
