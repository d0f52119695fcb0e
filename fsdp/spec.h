// How a model describes its parameters, as plain values.

#ifndef SHARD8_FSDP_SPEC_H_
#define SHARD8_FSDP_SPEC_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/dtype.h"
#include "device/id.h"
#include "fp8/recipe.h"

namespace shard8::fsdp {

inline constexpr int kMaxRecipePhases = 64;

// An index into the units given to `ShardManager::Create`.
using UnitId = Id<struct UnitTag>;
// A microbatch of one step, counted over all ranks from 0.
using MicrobatchId = Id<struct MicrobatchTag>;

// Fills host memory with the elements of a parameter from `offset` on, in row-major order. A rank
// asks only for its own slice, on its own thread, so ranks that share units call it at once.
using Initializer = std::function<absl::Status(int64_t offset, absl::Span<float> values)>;

Initializer Constant(float value);

// Normal values around 0 that depend only on the seed, the name and the element's index, and so not
// on how the parameter is sharded.
Initializer Normal(uint64_t seed, std::string_view name, float stddev);

struct ParamSpec {
  std::string name;  // Unique in the model.
  std::vector<int64_t> shape;
  // What the parameter is gathered and used as; `Options::master_dtype` is that of its master copy.
  // E4M3 makes it the weight of a quantised linear layer, in its recipe's format, which may be FP4.
  // That needs a shape that `fp8::SupportsWeight`.
  DType dtype = DType::kF32;
  bool trainable = true;
  int group = 0;  // For the optimizer.
  int uses = 1;   // How often a backward pass produces its gradient.
  Initializer init;
  fp8::Recipe recipe;  // For an E4M3 weight. Some recipes gather it as BF16, and cast it then.
  // Its recipes in the phases from 1 on: see `ShardManager::SetRecipePhase`. The last recipe also
  // holds in all later phases.
  std::vector<fp8::Recipe> later_recipes = {};
  // Cuts it along this dimension into equal parts, one for each rank of `Mesh::tensor`. `shape` and
  // `init` describe the whole, and a pass has this rank's part, in row-major order. Without it, the
  // parameter is the same on those ranks.
  std::optional<int> tensor_dim = {};
  // For one that is the same on them: whether each computes only a term of its gradient, as a norm
  // does under sequence parallelism. `Step::Finish` adds those. Otherwise all compute the same.
  bool partial_gradient = false;
  // Lets `ShardManager::SetFrozen` freeze it while the rest of its unit trains. That gives it a
  // flat buffer of its own, and so its own gathers and reductions.
  bool freezable = false;

  // Whether it is the weight of a quantised linear layer, which its recipe casts.
  bool quantized() const { return dtype == DType::kE4M3; }
  DType gathered_dtype() const { return gathered_dtype_in(0); }

  const fp8::Recipe& recipe_in(int phase) const;
  DType gathered_dtype_in(int phase) const {
    return quantized() && !recipe_in(phase).gathers_fp8() ? DType::kBF16 : dtype;
  }
  // Those of all phases, or none unless it is quantised.
  std::vector<fp8::Recipe> recipes() const;
};

// Parameters that are gathered together. Declare units in the order of the forward pass, which is
// the order of prefetching.
struct UnitSpec {
  std::string name;
  std::vector<ParamSpec> params;
  // How many inputs need a gradient. The weights are read until those exist.
  int inputs = 1;
  // A unit that stays gathered after either pass has a buffer of its own, outside the shared pool.
  bool reshard_after_forward = true;
  bool reshard_after_backward = true;
  // For weights that several places in the model use: count those in `ParamSpec::uses`. Open tied
  // units in their order before the others of a forward or backward, and close them in reverse
  // after them, as `Step::Idle` does. Each has its own buffers, and its own `max_open_passes`.
  bool tied = false;
  // Makes it a unit of experts. It then exists only on the ranks with this place in `Mesh::expert`,
  // and is sharded over `Mesh::expert_shard`. All ranks declare it. Those that hold it open the
  // same passes on it, in an idle round too, and even if no token reaches it.
  std::optional<int> expert_rank = {};

  // False for a frozen unit with nothing to train before it. `Step::Idle` skips its backward pass,
  // so the model must too.
  bool needs_backward() const;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SPEC_H_
