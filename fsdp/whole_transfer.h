// Moving a parameter's elements between the ranks that own them and one rank that has them whole.

#ifndef SHARD8_FSDP_WHOLE_TRANSFER_H_
#define SHARD8_FSDP_WHOLE_TRANSFER_H_

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "fsdp/layout.h"

namespace shard8::fsdp {

struct WholeTransfer {
  // The elements of `range` that a rank of the shard group owns, by their indices in the parameter.
  Interval PartOf(int owner) const;
  // Where that rank's part lies in `whole`.
  View InWhole(int owner) const;

  ParamPlace place;
  Interval range;
  int root = 0;  // As `Mesh::data_rank` counts.
  View whole;    // The range, on the root.
  View own;      // This rank's part.
};

// Collective over `Mesh::data`. A root gets the parts from its own replica, and scatters to all
// replicas. The transfers of one call progress together, and are complete on `stream`.
absl::Status GatherToRoots(Stream& stream, const comm::Mesh& mesh,
                           absl::Span<const WholeTransfer> transfers);
absl::Status ScatterFromRoots(Stream& stream, const comm::Mesh& mesh,
                              absl::Span<const WholeTransfer> transfers);

// Collective over `Mesh::shard`. Fills `whole` on every rank, whatever the root.
absl::Status GatherToAll(Stream& stream, const comm::Mesh& mesh, const WholeTransfer& transfer);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_WHOLE_TRANSFER_H_
