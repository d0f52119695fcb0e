#ifndef SHARD8_FSDP_OPEN_PASSES_H_
#define SHARD8_FSDP_OPEN_PASSES_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/gather_pool.h"
#include "fsdp/pass.h"
#include "fsdp/reducer.h"
#include "fsdp/step_ledger.h"
#include "fsdp/trigger.h"

namespace shard8::fsdp {

class OpenPasses;

// Shared by a `Pass` and `OpenPasses`, either of which may close it.
struct PassState {
  // As in `unit "layers.3", microbatch 2`.
  std::string Where() const;
  // Puts `Where` in front of an error.
  absl::Status Locate(const absl::Status& status) const;
  std::optional<int> microbatch_number() const;
  Trace::Note NoteOf(std::string_view category) const;

  OpenPasses* owner = nullptr;  // Null once closed.
  const UnitLayout* layout = nullptr;
  int unit = 0;
  std::optional<MicrobatchId> microbatch;  // None for evaluation and for an idle round.
  Stream* stream = nullptr;
  std::optional<ReshardTrigger> trigger;  // For a backward pass.
  GradientBuffer* gradients = nullptr;
  Orientations reads;
  bool paused = false;
  bool released = false;
  uint64_t profiler_range = 0;
  Trace::SpanId span = 0;

  View GradientOf(int param) const;
};

// The life of each pass: it opens, releases its weights when its trigger fires, and closes.
class OpenPasses {
 public:
  using Opened = absl::StatusOr<std::shared_ptr<PassState>>;

  OpenPasses(const Layout& layout, const Options& options, GatherPool& pool, Reducer& reducer,
             StepLedger& ledger)
      : layout_(layout), options_(options), pool_(pool), reducer_(reducer), ledger_(ledger) {}
  ~OpenPasses();

  bool empty() const { return open_.empty(); }

  // The stream belongs to the manager's device.
  Opened OpenForward(UnitId unit, std::optional<MicrobatchId> microbatch, Stream& stream);
  Opened OpenBackward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                      const BackwardOptions& options);
  // Opens and closes a pass on every unit, as an idle round does.
  absl::Status RunEmpty(Direction direction, Stream& stream);

  View Param(const PassState& pass, int index) const {
    return pool_.Param(pass.unit, index, pass.reads);
  }
  Fp8Weight Fp8Param(const PassState& pass, int index) const;
  absl::Status Resume(PassState& pass);
  absl::Status NoteArrival(PassState& pass);
  absl::Status Close(PassState& pass);
  // Their errors go to the ledger.
  void CloseAll();
  // Orders `stream` after all passes that have closed, and after all gathers.
  absl::Status Drain(Stream& stream);

 private:
  Opened Open(UnitId unit, std::optional<MicrobatchId> microbatch, Stream& stream,
              std::optional<ReshardTrigger>&& trigger, const BackwardOptions& options = {});
  absl::Status CheckLimit(int unit) const;
  absl::Status TakeGradients(PassState& pass);
  absl::Status Release(PassState& pass);
  // Zeroes the gradients that did not arrive, and marks the buffer as ready to reduce.
  absl::Status SettleGradients(PassState& pass);
  absl::Status CompleteBackward(PassState& pass);
  void BeginSpan(PassState& pass, std::string_view category) const;
  void EndSpan(const PassState& pass) const;
  void TraceGatheredBytes(Stream& stream) const;

  const Layout& layout_;
  const Options& options_;
  GatherPool& pool_;
  Reducer& reducer_;
  StepLedger& ledger_;
  std::vector<std::shared_ptr<PassState>> open_;
  Fence closed_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPEN_PASSES_H_
