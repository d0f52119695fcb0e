#ifndef SHARD8_FSDP_RUNTIME_H_
#define SHARD8_FSDP_RUNTIME_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "device/arena.h"
#include "fsdp/gather_pool.h"
#include "fsdp/groups.h"
#include "fsdp/open_passes.h"
#include "fsdp/reducer.h"
#include "fsdp/shard_store.h"
#include "fsdp/step_ledger.h"
#include "fsdp/step_summary.h"

namespace shard8::fsdp {

// Owns the parts of a `ShardManager`, and takes them through its two phases: a step, and access to
// the master weights between steps. The public headers give the contracts.
class Runtime {
 public:
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(const comm::Mesh& mesh,
                                                         absl::Span<const UnitSpec> units,
                                                         const Options& options);
  // Each part takes its device memory from the arena as it is constructed, and uses no stream or
  // group yet. So the planner constructs a runtime too, with no device and no groups.
  Runtime(Layout layout, Options options, Groups groups, Device* device);

  const Layout& layout() const { return layout_; }
  const Options& options() const { return options_; }
  const Groups& groups() const { return groups_; }
  const comm::Mesh& mesh() const { return groups_.mesh; }
  BufferArena& arena() { return arena_; }
  const StepResult& last_step() const { return last_step_; }
  ShardStore& store() { return store_; }
  GatherPool& pool() { return pool_; }
  const Reducer& reducer() const { return reducer_; }
  StepSummary& summary() { return summary_; }
  OpenPasses& passes() { return passes_; }

  // Whether a pass or a gather may start on the stream.
  absl::Status CheckAccess(const Stream& stream) const;
  absl::Status AbortIfError(const absl::Status& status) const {
    return ledger_.AbortIfError(status);
  }
  absl::Status Unshard(UnitId unit);

  absl::Status BeginAccess(Stream& stream);
  // Without `written`, the access is cancelled.
  absl::Status EndAccess(Stream& stream, std::optional<Written> written);
  absl::Status SetRecipePhase(int phase, Stream& stream);
  absl::Status SetFrozen(absl::Span<const int> params);

  absl::Status BeginStep(const StepOptions& options);
  absl::Status Idle(Stream& stream);
  absl::Status ReduceGradients(UnitId unit);
  absl::StatusOr<StepResult> FinishStep(Stream& stream, View sums);
  void AbandonStep();

 private:
  absl::Status Start();
  absl::Status CastIfSpread();
  absl::Status SettleDivisor(Stream& stream, GlobalFindings& global);
  absl::StatusOr<GlobalFindings> EndStep(Stream& stream, View sums);

  Layout layout_;
  Options options_;
  const Groups groups_;
  BufferArena arena_;
  std::vector<std::unique_ptr<Stream>> own_streams_;
  ShardStore store_;
  GatherPool pool_;
  Reducer reducer_;
  StepSummary summary_;
  StepLedger ledger_;
  OpenPasses passes_;
  bool accessing_ = false;
  StepResult last_step_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_RUNTIME_H_
