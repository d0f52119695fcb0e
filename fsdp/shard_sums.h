#ifndef SHARD8_FSDP_SHARD_SUMS_H_
#define SHARD8_FSDP_SHARD_SUMS_H_

#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/shard_store.h"
#include "fsdp/tracer.h"

namespace shard8::fsdp {

// Once in each step, on the reduce stream, adds this rank's gradient shards to those of the other
// ranks that hold them: first replicas, then the tensor group if a gradient is partial, and then
// the pipeline ranks that share a unit.
class ShardSums {
 public:
  ShardSums(const Layout& layout, const Options& options, const Groups& groups,
            const ShardStore& store, CollectiveTracer& tracer)
      : layout_(layout),
        options_(options),
        groups_(groups),
        store_(store),
        tracer_(tracer),
        started_(layout.units.size()) {}
  void Start();

  // Collective. Starts the sum over a unit's replicas, unless that has happened in this step.
  absl::Status SumReplicas(int unit);

  // Collective. Completes the step's sums. Only a unit that was `reduced` has gradients here, but
  // no rank knows which passes another pipeline rank has run.
  absl::Status Finish(absl::FunctionRef<bool(int unit)> reduced);

 private:
  absl::Status SumUnit(comm::Communicator& ranks, std::string_view name, int unit);
  absl::Status Sum(comm::Communicator& ranks, std::string_view name, const FlatLayout& flat,
                   View gradients);
  absl::Status Await();

  const Layout& layout_;
  const Options& options_;
  const Groups& groups_;
  const ShardStore& store_;
  CollectiveTracer& tracer_;
  std::vector<bool> started_;  // By unit.
  std::vector<GradientRun> partial_;
  std::vector<std::pair<comm::Future, CollectiveTracer::Span>> pending_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_SUMS_H_
