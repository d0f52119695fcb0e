#ifndef SHARD8_FSDP_SHARD_MANAGER_H_
#define SHARD8_FSDP_SHARD_MANAGER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "fsdp/options.h"
#include "fsdp/pass.h"
#include "fsdp/results.h"
#include "fsdp/shard_access.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::fsdp {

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
  // Its `data`, `stage` and `world` are always set.
  const comm::Mesh& mesh() const;

  // False for an expert of other ranks. A pass on that is an error; `Unshard`, `Reshard` and
  // `Step::ReduceGradients` do nothing.
  bool Holds(UnitId unit) const;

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
  // Room for all of their gradients, each aligned. It is the same on all ranks of a shard group.
  int64_t gradient_count() const;

  // Its `number` is 0 before the first step finishes.
  const StepResult& last_step() const;

  // Collective, outside steps and passes. They order `stream` after all that uses the weights.
  absl::StatusOr<ShardReader> Read(Stream& stream);
  absl::StatusOr<ShardWriter> Write(Stream& stream);
  // For an optimizer, which leaves frozen weights alone. Those are then not cast again.
  absl::StatusOr<ShardWriter> WriteTrainable(Stream& stream);

  // Collective over the whole mesh, outside steps and passes. Gives each quantised weight its
  // recipe for this phase: `ParamSpec::recipe` in phase 0, which is the first, and then its
  // `later_recipes`. Histories carry over as in `fp8::Scaler::LoadState`. It waits for the stream.
  //
  // A checkpoint does not record the phase, so set it again, before or after loading one.
  absl::Status SetRecipePhase(int phase, Stream& stream);

  // Collective over the whole mesh, outside steps. Freezes these of `params()`, and lets all other
  // trainable ones train again. A frozen parameter keeps its memory and its optimizer state, but no
  // pass expects its gradient, nothing is reduced for it, and it does not count as used. A unit
  // still `needs_backward`. To freeze only a part of a unit, see `ParamSpec::freezable`.
  //
  // A checkpoint does not record it.
  absl::Status SetFrozen(absl::Span<const int> params);

  // Has an `fp8::Product` for each E4M3 parameter, with its name, and is null if there is none. The
  // manager updates it. Load its state only while a writer from `Write` is open. Each recipe
  // phase has its own scaler.
  fp8::Scaler* fp8_scaler() const;

 private:
  friend class Optimizer;

  explicit ShardManager(std::unique_ptr<Runtime> runtime);

  std::unique_ptr<Runtime> runtime_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_MANAGER_H_
