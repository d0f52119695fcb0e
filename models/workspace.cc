#include "models/workspace.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "device/scratch.h"
#include "models/linear.h"
#include "models/rope.h"
#include "models/scratch.h"

namespace shard8::models {
namespace {

constexpr int64_t kFloatBytes = SizeOf(DType::kF32);

int64_t CpuScratchBytes(const Workspace& space, const AttentionShape& largest) {
  const int64_t threads = space.options.threads;
  const LlamaConfig& config = space.config;
  const int64_t row =
      CpuRowFloats(std::max({config.vocab_size, config.hidden_size, config.head_dim}));
  return kFloatBytes * std::max(CpuAttentionPlan(largest).FloatsFor(threads),
                                threads * std::max(GemmScratch::FloatsFor(space.dtype), row));
}

// For the casts and the three products of an FP8 layer.
int64_t GpuScratchBytes(const Workspace& space, const fsdp::ParamSpec& weight,
                        const fp8::Recipe& recipe, bool is_head) {
  const int64_t out = weight.shape[0], in = weight.shape[1];
  const int64_t tokens = is_head ? space.head_tokens : space.max_tokens;
  int64_t bytes = 0;
  if (recipe.scaling == fp8::Scaling::kRowwise) {
    bytes = RowAmaxBytes(std::max(tokens, std::min(out, in)), std::max(out, in));
  }
  const auto depths = {in, out, RoundUp(tokens, kFp8Multiple),
                       RoundUp(space.max_tokens % tokens, kFp8Multiple)};
  if (recipe.emulate ||
      (recipe.scaling == fp8::Scaling::kMxfp8 && !std::ranges::all_of(depths, HasWholeMxBlocks))) {
    return std::max({bytes, DecodedBytes(tokens, out, in), DecodedBytes(tokens, in, out),
                     DecodedBytes(out, in, RoundUp(tokens, kFp8Multiple))});
  }
  if (recipe.scaling != fp8::Scaling::kBlockwise) return bytes;
  // If whole sequences need no padding, only the one short sequence of a sample does.
  const int64_t length = space.options.max_length;
  const int64_t rows =
      length % kFp8Multiple == 0 && !is_head ? length : RoundUp(tokens, kFp8Multiple);
  return PaddedBytes(rows, std::max(out, in), std::min(out, in), space.dtype);
}

int64_t GpuScratchBytes(const Workspace& space, const AttentionShape& largest,
                        absl::Span<const fsdp::UnitSpec> units) {
  const int64_t normalised_heads = space.config.qk_norm ? space.max_tokens * largest.heads : 0;
  int64_t bytes =
      std::max({GpuAttentionPlan(largest, space.dtype, /*backward=*/true).bytes,
                kFloatBytes * GpuNormFloats(space.max_tokens, space.config.hidden_size),
                kFloatBytes * GpuNormFloats(normalised_heads, largest.head_dim),
                kFloatBytes * space.head_tokens,
                space.wants_cudnn ? CudnnWorkspaceBytes(largest, space.options.deterministic) : 0,
                kMaxGridBlocks * int64_t{sizeof(double)}});  // The gradient norm's sums.
  for (const fsdp::UnitSpec& unit : units) {
    const bool is_head = &unit == &units.front() || &unit == &units.back();
    for (const fsdp::ParamSpec& param : unit.params) {
      for (const fp8::Recipe& recipe : param.recipes()) {
        bytes = std::max(bytes, GpuScratchBytes(space, param, recipe, is_head));
      }
    }
  }
  return bytes;
}

bool TrainsFp8(const fsdp::UnitSpec& unit) {
  return std::ranges::any_of(unit.params, [](const fsdp::ParamSpec& param) {
    return param.quantized() && param.trainable;
  });
}

// 0 if there is no adapter.
int64_t LargestLoraRank(absl::Span<const fsdp::UnitSpec> units) {
  int64_t rank = 0;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (param.name.ends_with(kLoraA)) rank = std::max(rank, param.shape[0]);
    }
  }
  return rank;
}

}  // namespace

bool WantsCudnn(const LlamaOptions& options, DType activations, DeviceKind kind) {
  return options.attention != AttentionChoice::kTiled && activations == DType::kBF16 &&
         kind == DeviceKind::kCuda;
}

AttentionShape AttentionShapeOf(const LlamaConfig& config, int64_t sequences, int64_t length) {
  return {sequences, length, config.num_attention_heads, config.num_key_value_heads,
          config.head_dim};
}

Workspace::Workspace(const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
                     const LlamaOptions& options, Device* device, DeviceKind kind)
    : config(config),
      options(options),
      dtype(ActivationTypeOf(units)),
      max_tokens(options.max_sequences * options.max_length),
      head_tokens(std::min(max_tokens, options.head_chunk)),
      fuses_casts(options.fuse_casts && kind == DeviceKind::kCuda),
      wants_cudnn(WantsCudnn(options, dtype, kind)),
      trains_fp8(std::ranges::any_of(units, TrainsFp8)),
      arena(device) {
  rope_table = New(DType::kF32, options.max_length * config.head_dim);
  residual_gradient = NewRows(config.hidden_size);
  temporary =
      NewRows(std::max({config.hidden_size, config.query_size(), config.intermediate_size}));
  temporary_casts = NewTemporaryCasts(*this, units);
  const AttentionShape largest =
      AttentionShapeOf(config, options.max_sequences, options.max_length);
  qkv_gradients = New(dtype, QkvRows(largest, /*joined=*/false).count());
  ones = NewRows(config.qkv_bias || config.mlp_bias ? 1 : 0);
  adapter_gradient = NewRows(LargestLoraRank(units));
  const bool on_cpu = kind == DeviceKind::kCpu;
  scratch_bytes = on_cpu ? CpuScratchBytes(*this, largest) : GpuScratchBytes(*this, largest, units);
  arena.Count(scratch_bytes);
  arena.Count(on_cpu ? 0 : kCublasWorkspaceBytes);
}

absl::Status Workspace::Start(Stream& stream) {
  ABSL_RETURN_IF_ERROR(arena.status());
  ABSL_ASSIGN_OR_RETURN(kernels, KernelsFor(stream.device()));
  ABSL_RETURN_IF_ERROR(stream.Scratch(DType::kU8, scratch_bytes).status());
  constexpr uint16_t kBf16One = 0x3F80;
  ABSL_RETURN_IF_ERROR(dtype == DType::kF32
                           ? stream.Upload(std::vector(ones.count, 1.0F).data(), ones)
                           : stream.Upload(std::vector(ones.count, kBf16One).data(), ones));
  return stream.Upload(RopeTable(config, options.max_length).data(), rope_table);
}

}  // namespace shard8::models
