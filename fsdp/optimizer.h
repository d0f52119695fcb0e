#ifndef SHARD8_FSDP_OPTIMIZER_H_
#define SHARD8_FSDP_OPTIMIZER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "fsdp/shard_manager.h"
#include "fsdp/state_tensor.h"

namespace shard8::fsdp {

class Updater;
struct MuonOptions;

// Not thread-safe. The manager must outlive it.
//
// What `AdamW` and `Muon` have in common. Both keep their moments as the manager's
// `Options::optimizer_state` and `Options::offload` say. An optimizer of your own does not derive
// from this: it needs only the manager.
class Optimizer {
 public:
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  virtual ~Optimizer();

  // Collective, once after each finished step. It changes nothing if that step was not finite, and
  // leaves alone a parameter that no rank used, its step count and weight decay included.
  absl::Status Step(Stream& stream, double lr);

  // For checkpoints: each trainable parameter's moments and step count. The views live as long as
  // this.
  std::vector<StateTensor> State();

 private:
  friend class AdamW;
  friend class Muon;

  Optimizer();
  absl::Status Start(ShardManager& shards, const MuonOptions& options);

  ShardManager* shards_ = nullptr;
  std::unique_ptr<Updater> updater_;
  int64_t last_step_ = 0;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIMIZER_H_
