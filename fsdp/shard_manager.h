#ifndef SHARD8_FSDP_SHARD_MANAGER_H_
#define SHARD8_FSDP_SHARD_MANAGER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "fsdp/options.h"
#include "fsdp/pass.h"
#include "fsdp/results.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::fsdp {

// Not thread-safe. The manager must outlive it.
//
// The right to change master weights, on one stream. Closing it makes every gathered or cast copy
// stale. Under `Reduce::kOnRequest` that also gathers again the units that `Unshard` holds, so all
// ranks close it at the same point.
class ShardWriter {
 public:
  ShardWriter(ShardWriter&& other) noexcept;
  ShardWriter& operator=(ShardWriter&&) = delete;
  ~ShardWriter();

  absl::Status Close();
  // Closes a writer through which nothing was written. Copies stay valid, and nothing is gathered.
  absl::Status Cancel();

 private:
  friend class ShardManager;

  ShardWriter(Runtime& runtime, Stream& stream) : runtime_(&runtime), stream_(&stream) {}

  Runtime* runtime_;
  Stream* stream_;
};

// Not thread-safe: it belongs to the thread that issues this rank's collectives. The mesh's
// communicators and their device must outlive it.
//
// Owns one rank's shard of a model, and gathers whole units while they are in use. All memory is
// allocated by `Create`. Calls marked collective are made by all ranks in the same order.
class ShardManager {
 public:
  // Collective. Ranks whose units or options differ get an error that names the first difference.
  static absl::StatusOr<std::unique_ptr<ShardManager>> Create(const comm::Mesh& mesh,
                                                              absl::Span<const UnitSpec> units,
                                                              const Options& options = {});
  ~ShardManager();

  Device& device() const;
  // Its `data` and `world` are always set.
  const comm::Mesh& mesh() const;

  // Collective. One step runs at a time.
  absl::StatusOr<Step> BeginStep(const StepOptions& options);

  // Collective. A forward pass that belongs to no microbatch, inside or outside a step.
  absl::StatusOr<Pass> Evaluate(UnitId unit, Stream& stream);

  // Collective. `Unshard` starts gathering a unit and keeps it, in a buffer of the pool, until
  // `Reshard`. That takes effect once no pass holds the unit, and is harmless to repeat.
  absl::Status Unshard(UnitId unit);
  absl::Status Reshard(UnitId unit);

  // Whether anything holds the unit's current weights on this rank. A trigger changes this, so it
  // must not decide whether to make a collective call.
  bool IsUnsharded(UnitId unit) const;

  // This rank's slice of every parameter, in the order of declaration.
  absl::Span<const ParamShard> params() const;

  // Its `number` is 0 before the first step finishes.
  const StepResult& last_step() const;

  // Collective, outside steps and passes. Orders `stream` after all that reads the weights.
  absl::StatusOr<ShardWriter> Write(Stream& stream);

  // Has a product for each E4M3 parameter, with its name, and is null if there is none. The manager
  // updates it. Load its state only while a `ShardWriter` is open.
  fp8::Scaler* fp8_scaler() const;

 private:
  explicit ShardManager(std::unique_ptr<Runtime> runtime);

  std::unique_ptr<Runtime> runtime_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_MANAGER_H_
