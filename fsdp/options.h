// Options are plain values, and `CheckOptions` is thread-safe.

#ifndef SHARD8_FSDP_OPTIONS_H_
#define SHARD8_FSDP_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "device/stream.h"
#include "device/trace.h"
#include "fp8/scaler.h"
#include "fsdp/reduce_hook.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

enum class Reduce : uint8_t {
  kEveryMicrobatch,  // The least memory.
  kOncePerStep,      // The least traffic. Every rank keeps a whole gradient of the model.
  // The same, but only `Step::ReduceGradients` or `Finish` reduces a unit. A pass on a unit that
  // `Unshard` holds then issues nothing, so ranks may differ in which of those they run. Such a
  // pass prefetches nothing, and closing a `ShardWriter` gathers the held units again.
  kOnRequest,
};

// How `AdamW` and `Muon` keep their moments. Narrow ones are rounded at random, so they still
// decay.
enum class OptimizerState : uint8_t {
  kF32,
  kBF16,
  k8Bit,  // With four more bytes for each block of 256 of a parameter's elements.
};

enum class Offload : uint8_t {
  kNone,
  // Master weights and moments live in pinned host memory, and pass through the device in pieces
  // while `AdamW` or `Muon` updates them. No result changes.
  kOptimizer,
};

// No limit any more: a rank may share any number of units.
inline constexpr int kMaxSharedUnits = 15;

// A unit that other pipeline ranks hold too, such as tied embeddings.
struct SharedUnit {
  UnitId unit;
  // Borrowed: the ranks that hold the same shard of it. Their gradients are summed in `Finish`,
  // count once in the norm, and always count as used.
  comm::Communicator* holders = nullptr;
};

// For a `ShardManager`. They must be the same on all ranks, but for the pointers.
struct Options {
  // How many units ahead a pass starts gathering. 0 leaves that to `Unshard`.
  int prefetch_depth = 1;
  // How many passes may be open at once. The shared pool holds this many gathered units, plus the
  // prefetch depth, and one more full gradient than this. On a mesh with an expert group, the
  // experts have the same limit again, and pools of their own.
  int max_open_passes = 1;
  // How many more units the shared pool holds, for `Unshard` and for paused passes.
  int max_held_units = 0;
  // Whether gradients that are missing when a backward pass closes count as zeros, or are an error.
  bool allow_unused = false;
  Reduce reduce = Reduce::kEveryMicrobatch;
  // What gradients are kept as between microbatches where they are reduced once: FP32 or BF16.
  DType accumulate_dtype = DType::kF32;
  // What gradients travel as within a shard group: FP32, or compressed to BF16 or FP16.
  DType reduce_dtype = DType::kF32;
  // In place of `DivideAndSum`. The sum across replicas follows it, in FP32.
  ReduceHook reduce_hook;
  // Gives gradients and their norm the same bits at any rank count, if each microbatch's own
  // gradient has them. A unit's backward passes must close in the order of their microbatches.
  // Replicas, reducing once, compression and hooks regroup the sum, and are refused, as is a mesh
  // with a pipeline, a tensor group or an expert group.
  bool reproducible = false;
  // For the parameters of type E4M3, each of which has its own recipe.
  fp8::ScalerOptions fp8;
  // For a mesh with a pipeline. All holders list the units that they share in one order.
  std::vector<SharedUnit> shared_units;
  // Optional borrowed streams for gathers and reductions.
  Stream* gather_stream = nullptr;
  Stream* reduce_stream = nullptr;
  // Optional, borrowed: gets gathers, passes, trigger firings, reductions and the bytes gathered.
  Trace* trace = nullptr;
  // Lets a backward pass add to the gradients of the step's earlier passes, where it would else get
  // a buffer of its own. The model must then obey `Gradient::accumulate` even for a parameter that
  // it uses once, and resume or open one backward pass of a unit at a time. It acts in a shard
  // group of one rank that keeps plain FP32 sums, and wherever gradients are reduced once and kept
  // in FP32.
  bool accumulate_in_place = false;
  // FP32 or BF16. `AdamW` and `Muon` round BF16 masters at random, so that small updates add up.
  // On the device, they are also the copy that a parameter of type BF16 is gathered from.
  DType master_dtype = DType::kF32;
  OptimizerState optimizer_state = OptimizerState::kF32;
  Offload offload = Offload::kNone;
  // For rounding narrow masters and moments. Beside it, a random number depends only on a
  // parameter's name, its number of steps and the element's index.
  uint64_t rounding_seed = 0;
};

// Says what `ShardManager::Create` would refuse on a mesh with this many replicas, if anything.
absl::Status CheckOptions(const Options& options, int replicas = 1);

// For one step. They must be the same on all ranks.
struct StepOptions {
  // Microbatch k goes to rank k modulo the number of ranks, which need not divide this.
  int global_microbatches = 1;
  // What the sum of the gradients is divided by. By default it is the number of microbatches that
  // really ran a backward pass, on all ranks. Pass `global_microbatches` for the nominal number,
  // which is the default in a pipeline. `Step::AddToDivisor` overrides it.
  std::optional<float> divisor;
};

// For a backward pass that differs from its unit's spec.
struct BackwardOptions {
  // How many inputs need a gradient.
  std::optional<int> inputs;
  // How often the forward pass used each of the unit's parameters, from 0.
  absl::Span<const int> uses;
  // For input gradients now and weight gradients later. Until `Pass::Resume`, the pass holds the
  // weights but has no gradient buffer, and does not count towards `max_open_passes`.
  bool paused = false;
  // Whether the pass may run forward products. If not, its quantised weights lack their `bytes`.
  // After a new gather, that spares `kRowwise`, `kMxfp8` and the FP4 recipes a cast of each weight.
  bool recomputes = true;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIONS_H_
