#include "models/llama.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "models/llama_checks.h"
#include "models/llama_layers.h"
#include "models/workspace.h"

namespace shard8::models {
namespace {

using Units = absl::Span<const fsdp::UnitSpec>;

using OpenPass = absl::FunctionRef<absl::StatusOr<fsdp::Pass>(fsdp::UnitId)>;

}  // namespace

class Llama::State {
 public:
  // With no kernels and no device, it only counts its memory.
  State(const Kernels* kernels, Device* device, const LlamaConfig& config, Units units,
        const LlamaOptions& options)
      : kernels_(kernels),
        options_(options),
        tied_(config.tie_word_embeddings),
        arena_(device),
        layers_(kernels, config, units, options.max_sequences, options.max_length, arena_),
        gradient_(layers_.NewResidual()),
        head_(layers_.NewHeadActivations()) {
    saved_ = layers_.NewActivations(units.subspan(1, config.num_hidden_layers), options.recompute);
    for (size_t i = 0; i <= saved_.size(); ++i) residuals_.push_back(layers_.NewResidual());
  }

  int64_t bytes() const { return arena_.bytes(); }

  absl::Status Initialize(Stream& stream) {
    ABSL_RETURN_IF_ERROR(arena_.status());
    return layers_.UploadRopeTable(stream);
  }

  // `step` is null outside training.
  absl::StatusOr<View> Forward(OpenPass open, const fsdp::Step* step, Stream& stream,
                               const Batch& batch) {
    ABSL_RETURN_IF_ERROR(CheckBatch(batch, options_));
    View logits;
    std::optional<fsdp::Pass> tied;
    for (int unit = 0; unit <= head(); ++unit) {
      ABSL_ASSIGN_OR_RETURN(fsdp::Pass pass, open(fsdp::UnitId(unit)));
      const LlamaLayers::Call call = {stream, pass, batch.tokens.count / batch.length, batch.length,
                                      step != nullptr && !step->NeedsBackward(fsdp::UnitId(unit))};
      if (unit == 0) {
        ABSL_RETURN_IF_ERROR(layers_.Embed(call, batch.tokens, residuals_[0]));
      } else if (unit < head()) {
        ABSL_RETURN_IF_ERROR(
            layers_.Block(call, residuals_[unit - 1], saved_[unit - 1], residuals_[unit]));
      } else {
        ABSL_ASSIGN_OR_RETURN(
            logits, layers_.Head(call, tied ? &*tied : nullptr, residuals_.back(), head_));
      }
      if (unit == 0 && tied_) {
        tied = std::move(pass);
      } else {
        ABSL_RETURN_IF_ERROR(pass.Close());
      }
    }
    ABSL_RETURN_IF_ERROR(tied ? tied->Close() : absl::OkStatus());
    return logits;
  }

  absl::Status ForwardWithLoss(OpenPass open, const fsdp::Step* step, Stream& stream,
                               const Batch& batch, View loss) {
    ABSL_RETURN_IF_ERROR(CheckLoss(batch, loss));
    ABSL_ASSIGN_OR_RETURN(const View logits, Forward(open, step, stream, batch));
    return kernels_->CrossEntropy(stream, {logits, batch.targets, loss.as<float>()});
  }

  absl::Status Backward(fsdp::Step& step, fsdp::MicrobatchId microbatch, Stream& stream,
                        const Batch& batch) {
    const auto open = [&](int unit) {
      return step.Backward(fsdp::UnitId(unit), microbatch, stream);
    };
    std::optional<fsdp::Pass> tied;
    if (tied_) {
      ABSL_ASSIGN_OR_RETURN(tied, open(0));
    }
    for (int unit = head(); unit >= 0 && step.NeedsBackward(fsdp::UnitId(unit)); --unit) {
      ABSL_ASSIGN_OR_RETURN(fsdp::Pass pass,
                            unit == 0 && tied
                                ? absl::StatusOr<fsdp::Pass>(*std::exchange(tied, std::nullopt))
                                : open(unit));
      const LlamaLayers::Call call = {stream, pass, batch.tokens.count / batch.length,
                                      batch.length};
      if (unit == 0) {
        ABSL_RETURN_IF_ERROR(layers_.EmbedBackward(call, batch.tokens, gradient_));
      } else if (unit < head()) {
        // The last block's activations are still there, and every block's output has been used.
        if (options_.recompute && unit < head() - 1) {
          ABSL_RETURN_IF_ERROR(
              layers_.Block(call, residuals_[unit - 1], saved_[unit - 1], residuals_[unit]));
        }
        ABSL_RETURN_IF_ERROR(
            layers_.BlockBackward(call, residuals_[unit - 1], saved_[unit - 1], gradient_));
      } else {
        ABSL_RETURN_IF_ERROR(layers_.HeadBackward(call, tied ? &*tied : nullptr, residuals_.back(),
                                                  head_, gradient_));
      }
      ABSL_RETURN_IF_ERROR(pass.Close());
    }
    return tied ? tied->Close() : absl::OkStatus();
  }

 private:
  int head() const { return static_cast<int>(saved_.size()) + 1; }

  const Kernels* kernels_;
  const LlamaOptions options_;
  const bool tied_;
  Arena arena_;
  LlamaLayers layers_;
  View gradient_;
  HeadActivations head_;
  std::vector<View> residuals_;  // The input of each block, then that of the head.
  std::vector<BlockActivations> saved_;
};

Llama::Llama(std::unique_ptr<State> state) : state_(std::move(state)) {}

Llama::~Llama() = default;

absl::StatusOr<std::unique_ptr<Llama>> Llama::Create(Stream& stream, const LlamaConfig& config,
                                                     Units units, const LlamaOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckModel(config, units, options));
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  auto state = std::make_unique<State>(kernels, &stream.device(), config, units, options);
  ABSL_RETURN_IF_ERROR(state->Initialize(stream));
  return std::unique_ptr<Llama>(new Llama(std::move(state)));
}

absl::StatusOr<LlamaMemory> Llama::Plan(const LlamaConfig& config, Units units,
                                        const LlamaOptions& options, DeviceKind kind, int threads) {
  ABSL_RETURN_IF_ERROR(CheckModel(config, units, options));
  return LlamaMemory{State(nullptr, nullptr, config, units, options).bytes(),
                     kind == DeviceKind::kCpu ? CpuWorkspaceBytes(config, units, options, threads)
                                              : GpuWorkspaceBytes(config, units, options)};
}

absl::Status Llama::Train(fsdp::Step& step, fsdp::MicrobatchId microbatch, Stream& stream,
                          const Batch& batch, View loss) {
  ABSL_RETURN_IF_ERROR(state_->ForwardWithLoss(
      [&](fsdp::UnitId unit) { return step.Forward(unit, microbatch, stream); }, &step, stream,
      batch, loss));
  return state_->Backward(step, microbatch, stream, batch);
}

absl::Status Llama::Evaluate(fsdp::ShardManager& shards, Stream& stream, const Batch& batch,
                             View loss) {
  return state_->ForwardWithLoss([&](fsdp::UnitId unit) { return shards.Evaluate(unit, stream); },
                                 nullptr, stream, batch, loss);
}

absl::StatusOr<View> Llama::Logits(fsdp::ShardManager& shards, Stream& stream, const Batch& batch) {
  return state_->Forward([&](fsdp::UnitId unit) { return shards.Evaluate(unit, stream); }, nullptr,
                         stream, batch);
}

}  // namespace shard8::models
