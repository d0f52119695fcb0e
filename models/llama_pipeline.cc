#include "models/llama_pipeline.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "models/llama_checks.h"
#include "models/llama_stage.h"

namespace shard8::models {
namespace {

using Units = absl::Span<const fsdp::UnitSpec>;

// The first unit of a stage, or the end of the last one.
int CutBefore(int stage, int stages, Units units) {
  const int64_t blocks = std::ssize(units) - 2;
  if (stage == 0 || stage == stages) return stage == 0 ? 0 : static_cast<int>(units.size());
  if (stages > blocks) return stages == blocks + 1 ? stage + 1 : stage;
  return static_cast<int>(1 + stage * (blocks / stages) +
                          std::min<int64_t>(stage, blocks % stages));
}

absl::Status CheckPlacement(const LlamaConfig& config, Units units, const LlamaOptions& options,
                            const pipeline::Placement& placement) {
  const auto count = static_cast<int>(placement.shape().rank_of_stage.size());
  ABSL_ASSIGN_OR_RETURN(const auto stages, LlamaStages(config, units, options, count));
  for (const pipeline::LocalStage& local : placement.stages()) {
    const auto name_of = [&](fsdp::UnitId unit) { return placement.units()[unit.value()].name; };
    if (std::ranges::equal(local.units, stages[local.stage].units, {}, name_of,
                           &fsdp::UnitSpec::name)) {
      continue;
    }
    return absl::InvalidArgumentError("the placement is not of this model's LlamaStages");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<pipeline::StageSpec>> LlamaStages(const LlamaConfig& config, Units units,
                                                             const LlamaOptions& options,
                                                             int stages) {
  ABSL_RETURN_IF_ERROR(CheckModel(config, units, options));
  if (stages < 1 || stages > std::ssize(units)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a model of %d layers, an embedding and a head makes from 1 to %d stages, not %d",
        config.num_hidden_layers, units.size(), stages));
  }
  std::vector<pipeline::StageSpec> specs;
  specs.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) {
    specs.push_back({{units.begin() + CutBefore(stage, stages, units),
                      units.begin() + CutBefore(stage + 1, stages, units)},
                     ActivationTypeOf(units),
                     options.max_sequences * options.max_length * config.hidden_size});
  }
  specs.back().output_count = 0;
  if (!config.tie_word_embeddings) return specs;
  // The embedding and the head each have a pass of their own on the table.
  fsdp::UnitSpec table = units.front();
  table.params.front().uses = 1;
  table.inputs = 0;
  specs.front().units.front() = table;
  if (stages > 1) specs.back().units.push_back(std::move(table));
  return specs;
}

struct LlamaPipeline::State {
  // With no kernels and no device, it only counts its memory.
  State(const Kernels* kernels, Device* device, const LlamaConfig& config, Units units,
        const LlamaOptions& options, const pipeline::Placement& placement)
      : options(options),
        arena(device),
        layers(kernels, config, units, options.max_sequences, options.max_length, arena),
        context{kernels, layers, options.recompute, layers.NewResidual(),
                options.recompute ? layers.NewResidual() : View{}} {
    const auto count = static_cast<int>(placement.shape().rank_of_stage.size());
    for (const pipeline::LocalStage& local : placement.stages()) {
      stages.push_back(
          std::make_unique<LlamaStage>(context, units, CutBefore(local.stage, count, units),
                                       CutBefore(local.stage + 1, count, units), local));
    }
  }

  const LlamaOptions options;
  Arena arena;
  LlamaLayers layers;
  StageContext context;
  std::vector<std::unique_ptr<LlamaStage>> stages;
};

LlamaPipeline::LlamaPipeline(std::unique_ptr<State> state) : state_(std::move(state)) {}

LlamaPipeline::~LlamaPipeline() = default;

absl::StatusOr<std::unique_ptr<LlamaPipeline>> LlamaPipeline::Create(
    Stream& stream, const LlamaConfig& config, Units units, const LlamaOptions& options,
    const pipeline::Placement& placement) {
  ABSL_RETURN_IF_ERROR(CheckPlacement(config, units, options, placement));
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  auto state =
      std::make_unique<State>(kernels, &stream.device(), config, units, options, placement);
  ABSL_RETURN_IF_ERROR(state->arena.status());
  ABSL_RETURN_IF_ERROR(state->layers.UploadRopeTable(stream));
  return std::unique_ptr<LlamaPipeline>(new LlamaPipeline(std::move(state)));
}

absl::StatusOr<int64_t> LlamaPipeline::PlanActivations(const LlamaConfig& config, Units units,
                                                       const LlamaOptions& options,
                                                       const pipeline::Placement& placement) {
  ABSL_RETURN_IF_ERROR(CheckPlacement(config, units, options, placement));
  return State(nullptr, nullptr, config, units, options, placement).arena.bytes();
}

absl::Status LlamaPipeline::Train(pipeline::Runner& runner, fsdp::Step& step, Stream& stream,
                                  absl::Span<const Batch> batches, View losses) {
  const std::vector<fsdp::MicrobatchId>& microbatches = step.local_microbatches();
  if (batches.size() != microbatches.size() ||
      (!batches.empty() && losses.count <= microbatches.back().value())) {
    return absl::InvalidArgumentError("each of the step's microbatches needs a batch and a loss");
  }
  for (const Batch& batch : batches) {
    ABSL_RETURN_IF_ERROR(CheckBatch(batch, state_->options));
    ABSL_RETURN_IF_ERROR(CheckLoss(batch, losses.First(1)));
  }
  state_->context.batches = batches;
  state_->context.losses = losses;
  std::vector<pipeline::Stage*> stages;
  stages.reserve(state_->stages.size());
  for (const auto& stage : state_->stages) stages.push_back(stage.get());
  return runner.Run(step, stream, stages);
}

absl::StatusOr<View> LlamaPipeline::Logits(pipeline::Runner& runner, Stream& stream,
                                           const Batch& batch) {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch, state_->options));
  const auto open = [&](fsdp::UnitId unit) { return runner.shards().Evaluate(unit, stream); };
  View logits;
  ABSL_RETURN_IF_ERROR(runner.Evaluate(stream, [&](int index, View input, View output) {
    const absl::StatusOr<View> result = state_->stages[index]->Run(
        open, /*training=*/false, stream, batch, {.input = input, .output = output});
    logits = result.value_or(View{});
    return result.status();
  }));
  return logits;
}

absl::Status LlamaPipeline::Evaluate(pipeline::Runner& runner, Stream& stream, const Batch& batch,
                                     View loss) {
  ABSL_RETURN_IF_ERROR(CheckLoss(batch, loss));
  ABSL_ASSIGN_OR_RETURN(const View logits, Logits(runner, stream, batch));
  if (logits.empty()) return absl::OkStatus();
  return state_->context.kernels->CrossEntropy(stream, {logits, batch.targets, loss.as<float>()});
}

}  // namespace shard8::models
