#ifndef SHARD8_FSDP_REDUCER_H_
#define SHARD8_FSDP_REDUCER_H_

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "fsdp/fence.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/shard_store.h"
#include "fsdp/shard_sums.h"
#include "fsdp/tracer.h"

namespace shard8::fsdp {

// The full gradient of one backward pass.
struct GradientBuffer {
  View memory;
  bool taken = false;
  bool accumulates = false;  // Whether it holds the gradients of earlier passes.
  Fence users;
};

// Lends out full gradients, and adds their reductions to this rank's gradient shards. One unit's
// reduction is in flight while the next unit's backward pass runs. After a unit's last backward
// pass of the step, its shards are summed over the other ranks that hold them.
//
// Dense units and experts each have a lane of their own. So when a dense collective is issued never
// depends on passes on experts, which differ between its ranks.
class Reducer {
 public:
  Reducer(const Layout& layout, const Options& options, const Groups& groups, ShardStore& store,
          BufferArena& arena);
  // `options` has its streams by now.
  absl::Status Start();

  // The workspaces that MPI needs for the reductions in flight, the largest first.
  std::vector<int64_t> MpiWorkspaces() const;

  // `rounds` is how many backward passes a unit can have.
  void Begin(int rounds, float divisor);
  // What the shards of each `Sharding` have yet to be divided by after `Finish`.
  LateDivisors late_divisors() const {
    return {lanes_[kDense].divides_late ? divisor_ : 1,
            lanes_[kExperts].divides_late ? divisor_ : 1};
  }

  // A buffer that `stream` may write, with its padding zeroed, or null if the unit is frozen. There
  // is one for every pass that may be open.
  absl::StatusOr<GradientBuffer*> Take(int unit, Stream& stream);

  // Collective. Takes the buffer back after its `users`, and reduces it or keeps it for later.
  absl::Status Submit(int unit, std::optional<int> microbatch, GradientBuffer& buffer);

  // Collective. Starts reducing what is kept of the unit, if anything.
  absl::Status Flush(int unit);

  // Completes the step's reductions, zeroes the shards that had none, and orders `stream` after
  // that.
  absl::Status Finish(Stream& stream);

 private:
  struct Unit {
    View accumulator;                         // Unless every microbatch is reduced.
    std::vector<GradientBuffer> own_buffers;  // For a tied unit; in place, the accumulator.
    int passes = 0;
    bool accumulated = false;
    bool reduced = false;
  };

  struct InFlight {
    int unit = 0;
    GradientBuffer* buffer = nullptr;
    bool add = false;
    bool last = false;
    absl::InlinedVector<std::pair<comm::Future, View>, 2> results;  // Each with its shard.
    CollectiveTracer::Span span;
  };

  struct Lane {
    // Passes add to the gradient shards themselves, and nothing is reduced.
    bool in_shards = false;
    bool in_place = false;  // Passes add to the accumulators, which may be those shards.
    bool divides_late = false;
    std::vector<GradientBuffer> buffers;
    View wire;  // For compressed gradients, or for the pieces that reproducible mode receives.
    InFlight in_flight;
  };

  void Allocate(Sharding sharding, BufferArena& arena);
  Lane& LaneOf(int unit) { return lanes_[layout_.units[unit].sharding]; }
  absl::StatusOr<comm::Future> Issue(int unit, const FlatLayout& flat, comm::Label label,
                                     View gradients, View shard);
  GradientBuffer* FreeBuffer(int unit);
  absl::Status StartReduction(int unit, std::optional<int> microbatch, GradientBuffer& buffer);
  absl::Status Complete(Lane& lane);
  Stream& reduce_stream() const { return *options_.reduce_stream; }
  bool on_request() const { return options_.reduce == Reduce::kOnRequest; }

  const Layout& layout_;
  const Options& options_;
  const Groups& groups_;
  ShardStore& store_;
  std::vector<Unit> units_;
  int rounds_ = 0;
  float divisor_ = 1;
  CollectiveTracer tracer_;
  Fence finished_;
  std::array<Lane, kShardings.size()> lanes_;
  ShardSums sums_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_REDUCER_H_
