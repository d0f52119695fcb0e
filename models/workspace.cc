#include "models/workspace.h"

#include <algorithm>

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
  const int64_t row = CpuRowFloats(std::max(space.config.vocab_size, space.config.hidden_size));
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
  int64_t bytes =
      std::max({GpuAttentionPlan(largest, space.dtype, /*backward=*/true).bytes,
                kFloatBytes * GpuNormFloats(space.max_tokens, space.config.hidden_size),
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
      arena(device) {
  rope_table = New(DType::kF32, options.max_length * config.head_dim);
  residual_gradient = NewRows(config.hidden_size);
  temporary =
      NewRows(std::max({config.hidden_size, config.query_size(), config.intermediate_size}));
  temporary_casts = NewTemporaryCasts(*this, units);
  const AttentionShape largest =
      AttentionShapeOf(config, options.max_sequences, options.max_length);
  qkv_gradients = New(dtype, QkvRows(largest, /*joined=*/false).count());
  const bool on_cpu = kind == DeviceKind::kCpu;
  scratch_bytes = on_cpu ? CpuScratchBytes(*this, largest) : GpuScratchBytes(*this, largest, units);
  arena.Count(scratch_bytes);
  arena.Count(on_cpu ? 0 : kCublasWorkspaceBytes);
}

absl::Status Workspace::Start(Stream& stream) {
  ABSL_RETURN_IF_ERROR(arena.status());
  ABSL_ASSIGN_OR_RETURN(kernels, KernelsFor(stream.device()));
  ABSL_RETURN_IF_ERROR(stream.Scratch(DType::kU8, scratch_bytes).status());
  return stream.Upload(RopeTable(config, options.max_length).data(), rope_table);
}

}  // namespace shard8::models
