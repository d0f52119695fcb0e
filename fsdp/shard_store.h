#ifndef SHARD8_FSDP_SHARD_STORE_H_
#define SHARD8_FSDP_SHARD_STORE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "device/arena.h"
#include "fp8/scaler.h"
#include "fp8/sharded_weights.h"
#include "fsdp/fence.h"
#include "fsdp/groups.h"
#include "fsdp/kernels.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/results.h"

namespace shard8::fsdp {

// Which master weights a `ShardReader` or a `ShardWriter` may have changed.
enum class Written : uint8_t { kNone, kTrainable, kAll };

// This rank's shard of one flat.
struct FlatShard {
  View master;
  View gradients;  // Empty unless trainable.
  View wire;       // What a gather sends: `master` itself, or its cast in this phase.
  bool trainable = false;
  std::vector<int> fp8_layers;  // Those whose weights are in it.
  int64_t version = 1;          // The store's, when this flat was last written.
  int64_t cast_ahead_of = 0;    // The version that `CastAhead` last covered all of.
  int params = 0;
  int params_cast_ahead = 0;  // During the current write.
};

// Neighbouring gradients of one flat's shard that a tensor group treats alike.
struct GradientRun {
  enum class Kind : uint8_t {
    kOwn,      // No other rank of the group has them.
    kSame,     // All have the same.
    kPartial,  // All have the same once they have been summed.
  };

  int unit = 0;
  int flat = 0;
  Kind kind = Kind::kOwn;
  View gradients;
};

// By `Sharding`.
using LateDivisors = std::array<float, kShardings.size()>;

// Joins neighbouring runs that have the same `key`, with the padding between them.
template <typename Run, typename Key>
std::vector<Run> Joined(const std::vector<Run>& runs, const Key& key) {
  std::vector<Run> joined;
  for (const Run& run : runs) {
    if (joined.empty() || key(joined.back()) != key(run)) joined.push_back(run);
    const View next = run.gradients;
    View& all = joined.back().gradients;
    all.count = next.as<float>() + next.count - all.as<float>();
  }
  return joined;
}

// This rank's master weights, their gradients, and the casts that travel. The version counts
// writes. A copy of a flat is stale if it was made at an earlier version than the flat's.
class ShardStore {
 public:
  ShardStore(const Layout& layout, const Options& options, const Groups& groups,
             BufferArena& arena);
  // Counts the FP8 state, which `Start` allocates. Returns the bytes that a step all-reduces for
  // it.
  int64_t PlanFp8(const fp8::ScalerOptions& options, BufferArena& arena) const;
  absl::Status Start(Stream& stream, const fp8::ScalerOptions& fp8);

  const Kernels& kernels() const { return *kernels_; }
  const FlatShard& flat(int unit, int flat) const { return flats_[unit][flat]; }
  const std::vector<ParamShard>& params() const { return params_; }
  View all_gradients() const { return gradients_; }
  // In the order of their addresses. What lies between them is padding, and zero.
  std::vector<GradientRun> GradientRuns() const;
  // FP32 device memory for masters on their way to or from other ranks. It is empty if the masters
  // are such memory themselves.
  View staging() const { return staging_; }
  int64_t version() const { return version_; }
  bool IsWrittenSince(int unit, int64_t version) const;

  // Those of the current recipe phase. Both are null if no parameter is quantised.
  fp8::Scaler* scaler() const { return phases_[phase_].scaler.get(); }
  fp8::ShardedWeights* fp8_weights() const { return phases_[phase_].weights.get(); }
  // All copies of the weights must be made stale next.
  absl::Status SetPhase(Stream& stream, int phase);

  // Orders `stream` after every use that was marked, which includes the casts.
  absl::Status Guard(Stream& stream) const { return uses_.Guard(stream); }
  absl::Status MarkUse(Stream& stream) { return uses_.Mark(stream); }

  // Notes the FP8 weights whose next scale is not the one that they were cast with.
  void NoteScales(absl::Span<const fp8::SlotReport> reports);
  // Makes stale the copies of what was written, and of those FP8 weights.
  void MarkWritten(Written written);

  // Collective. Casts the flats that have changed, and orders `stream` after the casts.
  absl::Status Refresh(Stream& stream);

  // Saves `Refresh` a trip to offloaded masters. While a parameter is written, this casts a copy on
  // the device of its new masters, from the slice's element `first` on. All ranks give all pieces
  // of a parameter in order, and an empty slice has one.
  absl::Status CastAhead(Stream& stream, int param, int64_t first, View masters);

 private:
  struct RecipePhase {
    std::unique_ptr<fp8::Scaler> scaler;
    std::unique_ptr<fp8::ShardedWeights> weights;
  };

  // By FP8 layer, without their views and offsets.
  std::vector<fp8::WeightSlice> Fp8Parts() const;
  std::vector<fp8::WeightSlice> PlaceParams();
  absl::Status Initialize(Stream& stream);

  const Layout& layout_;
  const Groups& groups_;
  const bool offloaded_;
  View masters_, gradients_, casts_, staging_;
  const Kernels* kernels_ = nullptr;
  std::vector<std::vector<FlatShard>> flats_;
  std::vector<ParamShard> params_;
  std::vector<RecipePhase> phases_;
  int phase_ = 0;
  // By FP8 layer: whether its scale has moved, and whether `Refresh` must cast it.
  std::vector<bool> rescaled_, uncast_;
  int64_t version_ = 1;
  int64_t cast_version_ = 0;
  Fence uses_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_STORE_H_
