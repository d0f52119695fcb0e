#ifndef SHARD8_FSDP_ADAMW_H_
#define SHARD8_FSDP_ADAMW_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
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
class AdamW {
 public:
  static absl::StatusOr<std::unique_ptr<AdamW>> Create(ShardManager& shards,
                                                       const AdamWOptions& options = {});

  // Collective, once after each finished step. It changes nothing if that step was not finite, and
  // leaves alone a parameter that no rank used, its step count and weight decay included.
  absl::Status Step(Stream& stream, double lr);

  // For checkpoints: each trainable parameter's moments and step count. The views live as long as
  // this.
  std::vector<StateTensor> State();

  // Not public. Its device memory: the means and the squares.
  static std::pair<View, View> NewMoments(int64_t gradient_count, BufferArena& arena);

 private:
  struct ParamState {
    int64_t offset = 0;  // Of its moments.
    int64_t steps = 0;
  };

  AdamW(ShardManager& shards, AdamWOptions options);

  ShardManager* shards_;
  AdamWOptions options_;
  std::vector<ParamState> states_;
  std::vector<Buffer> buffers_;
  View means_, squares_;
  int64_t last_step_ = 0;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_ADAMW_H_
