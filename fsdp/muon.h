#ifndef SHARD8_FSDP_MUON_H_
#define SHARD8_FSDP_MUON_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/adamw.h"
#include "fsdp/optimizer.h"
#include "fsdp/shard_manager.h"

namespace shard8::fsdp {

// They must be the same on all ranks.
struct MuonOptions {
  // The values of `ParamSpec::group` that Muon takes. Their trainable parameters must be matrices.
  std::vector<int> matrix_groups;
  // For all other parameters. Its clipping and groups apply to the matrices too.
  AdamWOptions adamw;
  double momentum = 0.95;
};

// Not thread-safe. The manager must outlive it.
//
// PyTorch's Muon with `adjust_lr_fn="match_rms_adamw"` for some matrices, and AdamW for the rest,
// under one learning rate. The momentum is sharded. In each step, every matrix's update is
// orthogonalised by one rank of `Mesh::data`, which exchanges it with the ranks that own its
// shards. For a matrix that is cut, the ranks of a tensor group do so together.
class Muon : public Optimizer {
 public:
  // Collective over `Mesh::stage`.
  static absl::StatusOr<std::unique_ptr<Muon>> Create(ShardManager& shards,
                                                      const MuonOptions& options);

 private:
  Muon() = default;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_MUON_H_
