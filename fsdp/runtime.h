#ifndef SHARD8_FSDP_RUNTIME_H_
#define SHARD8_FSDP_RUNTIME_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/mesh.h"
#include "fsdp/gather_pool.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/reducer.h"
#include "fsdp/shard_store.h"
#include "fsdp/step_summary.h"
#include "fsdp/trigger.h"

namespace shard8::fsdp {

class Runtime;

// Shared by a `Pass` and the runtime, either of which may close it.
struct PassState {
  // As in `unit "layers.3", microbatch 2`.
  std::string Where() const;
  // Puts `Where` in front of an error.
  absl::Status Locate(const absl::Status& status) const;
  std::optional<int> microbatch_number() const;
  Trace::Note NoteOf(std::string_view category) const;

  Runtime* runtime = nullptr;  // Null once closed.
  const UnitLayout* layout = nullptr;
  int unit = 0;
  std::optional<MicrobatchId> microbatch;  // None for evaluation and for an idle round.
  Stream* stream = nullptr;
  std::optional<ReshardTrigger> trigger;  // For a backward pass.
  GradientBuffer* gradients = nullptr;
  bool paused = false;
  bool released = false;
  uint64_t profiler_range = 0;
  Trace::SpanId span = 0;

  View GradientOf(int param) const;
};

// The state behind `ShardManager`, `Step` and `Pass`, whose headers give the contracts.
class Runtime {
 public:
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(const comm::Mesh& mesh,
                                                         absl::Span<const UnitSpec> units,
                                                         const Options& options);
  ~Runtime();

  const Layout& layout() const { return layout_; }
  const comm::Mesh& mesh() const { return mesh_; }
  ShardStore& store() const { return *store_; }
  GatherPool& pool() const { return *pool_; }
  const StepResult& last_step() const { return last_step_; }

  absl::Status CheckUnit(UnitId unit) const;
  absl::Status Unshard(UnitId unit);
  absl::Status BeginWrite(Stream& stream);
  absl::Status EndWrite(Stream& stream);
  absl::Status CancelWrite(Stream& stream);

  absl::Status BeginStep(const StepOptions& options);
  absl::Status Idle(Stream& stream);
  absl::Status ReduceGradients(UnitId unit);
  absl::StatusOr<StepResult> FinishStep(Stream& stream, View sums);
  void AbandonStep();

  using OpenPass = absl::StatusOr<std::shared_ptr<PassState>>;
  OpenPass OpenForward(UnitId unit, std::optional<MicrobatchId> microbatch, Stream& stream);
  OpenPass OpenBackward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                        const BackwardOptions& options);
  absl::Status Resume(PassState& pass);
  absl::Status NoteArrival(PassState& pass);
  absl::Status Close(PassState& pass);

 private:
  struct Round {
    std::vector<bool> forward_ran;  // By unit.
    std::vector<bool> backward_ran;
    bool contributed = false;
    bool has_gradients = false;
  };

  struct StepState {
    StepOptions options;
    std::vector<Round> rounds;              // One for each of this rank's microbatches.
    std::vector<MicrobatchId> last_closed;  // By unit, of its backward passes.
    LocalFindings findings;
    absl::Status error;
    bool idled = false;

    float divisor() const {
      return options.divisor.value_or(static_cast<float>(options.global_microbatches));
    }
  };

  Runtime(const comm::Mesh& mesh, Layout layout, Options options);

  absl::Status Allocate();
  absl::Status CheckAccess(const Stream& stream) const;
  absl::Status CheckOpening(UnitId unit, std::optional<MicrobatchId> microbatch,
                            const Stream& stream) const;
  OpenPass Open(UnitId unit, std::optional<MicrobatchId> microbatch, Stream& stream,
                std::optional<ReshardTrigger> trigger, bool paused = false);
  absl::Status CheckRoom(int unit) const;
  absl::Status TakeGradients(PassState& pass);
  void BeginSpan(PassState& pass, std::string_view category) const;
  void EndSpan(const PassState& pass) const;
  absl::Status Replay(Direction direction, Stream& stream);
  absl::Status Release(PassState& pass);
  // Zeroes the gradients that did not arrive, and marks the buffer as ready to reduce.
  absl::Status SettleGradients(PassState& pass);
  absl::Status CompleteBackward(PassState& pass);
  void TraceGatheredBytes(Stream& stream) const;
  Round& RoundOf(MicrobatchId microbatch);
  absl::Status CheckBackwardsComplete() const;
  absl::StatusOr<GlobalFindings> EndStep(Stream& stream, View sums);
  // For an error after which this rank's collectives no longer match the others'.
  absl::Status AbortIfError(absl::Status status);
  // Adds the likeliest cause to a mismatch in a step whose microbatches are uneven.
  absl::Status SuggestIdle(const absl::Status& status) const;

  const comm::Mesh mesh_;  // Its `data` and `world` are set.
  Device& device_;
  const Layout layout_;
  Options options_;
  std::vector<std::unique_ptr<Stream>> own_streams_;
  std::unique_ptr<ShardStore> store_;
  std::unique_ptr<GatherPool> pool_;
  std::unique_ptr<Reducer> reducer_;
  StepSummary summary_;

  std::vector<std::shared_ptr<PassState>> open_;
  Fence closed_passes_;
  bool writing_ = false;
  std::optional<StepState> step_;
  StepResult last_step_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_RUNTIME_H_
