#include "comm/mesh.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::comm {

absl::StatusOr<MeshGroups> MeshGroups::Split(Communicator& all, int replicas) {
  if (replicas < 1 || all.size() % replicas != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(all.size(), " ranks cannot form ", replicas, " equal replicas"));
  }
  MeshGroups groups(all);
  if (replicas == 1) return groups;
  const int shards = all.size() / replicas;
  ABSL_ASSIGN_OR_RETURN(groups.shard_, all.Split(all.rank().value() / shards, 0, "shard"));
  ABSL_ASSIGN_OR_RETURN(groups.replicate_, all.Split(all.rank().value() % shards, 0, "replicate"));
  return groups;
}

}  // namespace shard8::comm
