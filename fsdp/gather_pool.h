#ifndef SHARD8_FSDP_GATHER_POOL_H_
#define SHARD8_FSDP_GATHER_POOL_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "fp8/tensor.h"
#include "fsdp/fence.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/shard_store.h"
#include "fsdp/tracer.h"

namespace shard8::fsdp {

enum class Direction : uint8_t { kForward, kBackward };

// The orientations of a unit's quantised weights.
struct Orientations {
  bool plain = false;  // `fp8::Tensor::bytes`, for forward products.
  bool transposed = false;
};

// The buffers of gathered weights, and which unit is in which. Where nothing is sharded, a buffer
// holds only what is derived from the weights.
//
// Whether to gather depends only on logical residency, which changes in `Open`, `Close`, `Unshard`
// and `Reshard`: calls that all ranks make alike. `Release` is local. It lets a later gather
// overwrite the buffer from that point of the stream on, but decides nothing.
//
// The ranks of a dense shard group hold different experts, and so open different passes on them.
// Experts therefore share only with each other, and a pass on one never gathers a dense unit.
class GatherPool {
 public:
  GatherPool(const Layout& layout, const Options& options, const Groups& groups, ShardStore& store,
             BufferArena& arena);
  // `options` has its streams by now.
  absl::Status Start() { return tracer_.Attach(options_.trace, gather_stream(), "gathers"); }

  // Holds the unit, with its weights ready on `stream`, and prefetches the next units.
  absl::Status Open(int unit, Direction direction, Orientations reads,
                    std::optional<int> microbatch, Stream& stream);
  // Each `Open` is followed by one `Release`, and then one `Close`.
  absl::Status Release(int unit, Stream& stream);
  void Close(int unit);

  absl::Status Unshard(int unit);
  void Reshard(int unit);
  // After a write. Under `kOnRequest` it gathers again what `Unshard` holds, so that no pass has
  // to.
  absl::Status RenewHeldUnits();

  // Whether a pass, a policy, `Unshard` or a prefetch keeps current weights of the unit.
  bool IsUnsharded(int unit) const;

  // Of the units that are in a buffer.
  int64_t gathered_bytes() const { return gathered_bytes_; }

  // Orders `stream` after every gather and every released pass, and drops unused prefetches.
  absl::Status Drain(Stream& stream);

  // For a unit that is open.
  View Param(int unit, int param, Orientations reads) const;
  fp8::Tensor Fp8Param(int unit, int param, Orientations reads) const;
  fp8::Scaler* scaler() const { return store_.scaler(); }

 private:
  struct Slot {
    View buffer;
    int unit = -1;
    int64_t version = 0;  // The store's, when the weights were gathered.
    // What has been made of the gathered weights since, on the streams of passes.
    Orientations derived;
    Fence ready;  // After that, and after the casts of weights that are used where they lie.
    Fence readers;
    std::vector<comm::Future> gathers;
    CollectiveTracer::Span span;
  };

  struct Residency {
    Slot* slot = nullptr;
    Slot* own_slot = nullptr;
    int passes = 0;
    int unreleased = 0;   // Passes that still read the weights.
    bool keeps = false;   // What the policy says for the latest pass.
    bool pinned = false;  // By `Unshard`.
    bool prefetched = false;

    bool held() const { return passes > 0 || keeps || pinned; }
  };

  Stream& gather_stream() const { return *options_.gather_stream; }
  bool on_request() const { return options_.reduce == Reduce::kOnRequest; }
  const fp8::Recipe& RecipeOf(int layer) const { return scaler()->products()[layer].recipe; }
  Slot* FindSlot(int unit, int spare_from, int spare_to);
  absl::Status Require(int unit, std::optional<int> microbatch);
  absl::Status Gather(int unit, std::optional<int> microbatch, Slot& slot);
  absl::Status StartGathers(int unit, std::optional<int> microbatch, Slot& slot);
  absl::Status AwaitGathers(Slot& slot, Stream& stream);
  absl::Status Prefetch(int unit, Sharding sharding, Direction direction,
                        std::optional<int> microbatch);
  absl::Status DeriveFp8(int unit, Orientations reads, Stream& stream);
  View Gathered(int unit, int param) const;
  void VacateIfUnheld(int unit);

  const Layout& layout_;
  const Options& options_;
  const Groups& groups_;
  ShardStore& store_;
  std::array<std::vector<Slot>, kShardings.size()> shared_;
  std::vector<Slot> own_;
  std::vector<Residency> units_;
  int64_t gathered_bytes_ = 0;
  CollectiveTracer tracer_;
  Fence casts_;  // A weight has one state, whichever slot it is cast in.
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_GATHER_POOL_H_
