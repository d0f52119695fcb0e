#ifndef SHARD8_FSDP_SHARD_STORE_H_
#define SHARD8_FSDP_SHARD_STORE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "fp8/scaler.h"
#include "fp8/sharded_weights.h"
#include "fsdp/fence.h"
#include "fsdp/kernels.h"
#include "fsdp/layout.h"
#include "fsdp/results.h"

namespace shard8::fsdp {

// This rank's shard of one flat.
struct FlatShard {
  View master;
  View gradients;  // Empty if frozen.
  View wire;       // What a gather sends: `master` itself, or its cast.
};

// This rank's master weights, their gradients, and the casts that travel. The version counts writes
// to the masters, so that every copy can tell whether it is stale.
class ShardStore {
 public:
  static absl::StatusOr<std::unique_ptr<ShardStore>> Create(Stream& stream, const Layout& layout,
                                                            comm::Communicator& ranks,
                                                            const fp8::ScalerOptions& fp8);

  const Kernels& kernels() const { return kernels_; }
  const FlatShard& flat(int unit, int flat) const { return flats_[unit][flat]; }
  const std::vector<ParamShard>& params() const { return params_; }
  View all_gradients() const { return gradients_.view(); }
  int64_t version() const { return version_; }

  // Both are null if no parameter is FP8.
  fp8::Scaler* scaler() const { return scaler_.get(); }
  fp8::ShardedWeights* fp8_weights() const { return fp8_weights_.get(); }

  // Orders `stream` after every use that was marked, which includes the casts.
  absl::Status Guard(Stream& stream) const { return uses_.Guard(stream); }
  absl::Status MarkUse(Stream& stream) { return uses_.Mark(stream); }

  // `MarkUse` that also makes every cast and gathered copy stale.
  absl::Status MarkWritten(Stream& stream);

  // Collective. Casts the masters if they have changed, and orders `stream` after the casts.
  absl::Status Refresh(Stream& stream);

 private:
  ShardStore(const Kernels& kernels, comm::Communicator& ranks)
      : kernels_(kernels), ranks_(ranks) {}

  absl::Status Allocate(Stream& stream, const Layout& layout);
  std::vector<fp8::WeightSlice> FindParams(const Layout& layout);
  absl::Status Initialize(Stream& stream);

  const Kernels& kernels_;
  comm::Communicator& ranks_;
  Buffer masters_, gradients_, casts_;
  std::vector<std::vector<FlatShard>> flats_;
  std::vector<ParamShard> params_;
  std::unique_ptr<fp8::Scaler> scaler_;
  std::unique_ptr<fp8::ShardedWeights> fp8_weights_;
  int64_t version_ = 1;
  int64_t cast_version_ = 0;
  Fence uses_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_STORE_H_
