#ifndef SHARD8_MODELS_LLAMA_H_
#define SHARD8_MODELS_LLAMA_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "fsdp/shard_manager.h"
#include "models/llama_config.h"
#include "models/llama_spec.h"

namespace shard8::models {

struct LlamaOptions {
  // The largest batch.
  int64_t max_sequences = 1;
  int64_t max_length = 1;
  // Keeps only each block's input, and runs its forward again in its backward. The bits are the
  // same.
  bool recompute = false;
};

struct LlamaMemory {
  int64_t activation_bytes = 0;
  int64_t workspace_bytes = 0;  // What its stream comes to hold for kernels.
};

// Sequences of one length, as U32 in device memory. The host cannot check them there, so the caller
// must: every token is below the vocabulary's size.
struct Batch {
  View tokens;
  View targets;  // The token after each.
  int64_t length = 0;
};

// Not thread-safe. Use it on one stream.
//
// Hugging Face's LlamaForCausalLM. It owns the activations of one microbatch; the weights are in a
// shard manager made from the same `units`, which come from `LlamaUnits`. Calls are collective.
class Llama {
 public:
  static absl::StatusOr<std::unique_ptr<Llama>> Create(Stream& stream, const LlamaConfig& config,
                                                       absl::Span<const fsdp::UnitSpec> units,
                                                       const LlamaOptions& options);
  ~Llama();

  // What a model would take on a device of this kind. It allocates nothing.
  static absl::StatusOr<LlamaMemory> Plan(const LlamaConfig& config,
                                          absl::Span<const fsdp::UnitSpec> units,
                                          const LlamaOptions& options, DeviceKind kind,
                                          int threads);

  // Runs a microbatch forward and backward, and adds its mean loss to the float in `loss`.
  absl::Status Train(fsdp::Step& step, fsdp::MicrobatchId microbatch, Stream& stream,
                     const Batch& batch, View loss);

  // Adds the batch's mean loss to the float in `loss`, and affects no training.
  absl::Status Evaluate(fsdp::ShardManager& shards, Stream& stream, const Batch& batch, View loss);

  // The logits after each token, in the type of the activations, until the next call. Needs no
  // targets.
  absl::StatusOr<View> Logits(fsdp::ShardManager& shards, Stream& stream, const Batch& batch);

 private:
  class State;

  explicit Llama(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_H_
