#ifndef SHARD8_FSDP_ADAMW_H_
#define SHARD8_FSDP_ADAMW_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/optimizer.h"
#include "fsdp/shard_manager.h"
#include "fsdp/state_tensor.h"

namespace shard8::fsdp {

struct AdamWOptions {
  struct Group {
    double weight_decay = 0;
    double lr_factor = 1;
  };

  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  // If positive, gradients are scaled down so that their norm over all ranks is at most this.
  double clip_norm = 0;
  // Indexed by `ParamSpec::group`.
  std::vector<Group> groups = {Group{}};
};

// Not thread-safe. The manager must outlive it.
//
// PyTorch's AdamW on this rank's shards, with clipping fused into its one pass over the data.
class AdamW : public Optimizer {
 public:
  static absl::StatusOr<std::unique_ptr<AdamW>> Create(ShardManager& shards,
                                                       const AdamWOptions& options = {});

 private:
  AdamW() = default;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_ADAMW_H_
