#include "models/llama_spec.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fp8/linear.h"

namespace shard8::models {

int64_t LlamaConfig::parameter_count() const {
  const int64_t block =
      hidden_size * (2 * (query_size() + key_size()) + 3 * intermediate_size + 2) +
      (qkv_bias ? query_size() + 2 * key_size() : 0) + (output_bias ? hidden_size : 0) +
      (mlp_bias ? 2 * intermediate_size + hidden_size : 0) + (qk_norm ? 2 * head_dim : 0);
  return num_hidden_layers * block + hidden_size * ((tie_word_embeddings ? 1 : 2) * vocab_size + 1);
}

std::optional<LlamaConfig> NamedConfig(std::string_view name) {
  const auto sized = [](int hidden, int intermediate, int layers, int heads, int key_heads) {
    return LlamaConfig{.vocab_size = 256,
                       .hidden_size = hidden,
                       .intermediate_size = intermediate,
                       .num_hidden_layers = layers,
                       .num_attention_heads = heads,
                       .num_key_value_heads = key_heads,
                       .head_dim = hidden / heads,
                       .max_position_embeddings = 1024,
                       .rms_norm_eps = 1e-5};
  };
  if (name == "tiny") return sized(128, 384, 4, 4, 2);
  if (name == "small") return sized(256, 768, 4, 4, 2);
  if (name == "wide") return sized(768, 2048, 8, 12, 4);
  return std::nullopt;
}

std::vector<fsdp::UnitSpec> LlamaUnits(const LlamaConfig& config, Precision precision,
                                       uint64_t seed) {
  const DType wide = precision == Precision::kFp32 ? DType::kF32 : DType::kBF16;
  const int64_t hidden = config.hidden_size;
  const auto matrix = [&](const std::string& name, int64_t rows, int64_t cols, DType dtype) {
    return fsdp::ParamSpec{
        .name = name,
        .shape = {rows, cols},
        .dtype = dtype,
        .group = kMatrixGroup,
        .init = fsdp::Normal(seed, name, static_cast<float>(config.initializer_range))};
  };
  const auto table = [&](const std::string& name) {
    fsdp::ParamSpec spec = matrix(name, config.vocab_size, hidden, wide);
    spec.group = kTableGroup;
    return spec;
  };
  const auto vector = [&](std::string name, int64_t size, float value) {
    return fsdp::ParamSpec{.name = std::move(name),
                           .shape = {size},
                           .dtype = wide,
                           .group = kVectorGroup,
                           .init = fsdp::Constant(value)};
  };

  std::vector<fsdp::UnitSpec> units;
  units.push_back(
      {.name = "embed_tokens", .params = {table("model.embed_tokens.weight")}, .inputs = 0});
  for (int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    units.push_back({.name = absl::StrCat("layers.", layer)});
    std::vector<fsdp::ParamSpec>& params = units.back().params;
    const auto name = [&](std::string_view part, std::string_view kind = "weight") {
      return absl::StrCat("model.layers.", layer, ".", part, ".", kind);
    };
    const auto norm = [&](std::string_view part, int64_t size) {
      params.push_back(vector(name(part), size, 1));
    };
    const auto linear = [&](std::string_view part, int64_t out, int64_t in, bool has_bias) {
      const bool in_fp8 = precision == Precision::kFp8 && fp8::SupportsWeight(out, in);
      params.push_back(matrix(name(part), out, in, in_fp8 ? DType::kE4M3 : wide));
      if (has_bias) params.push_back(vector(name(part, kBias), out, 0));
    };
    norm("input_layernorm", hidden);
    linear("self_attn.q_proj", config.query_size(), hidden, config.qkv_bias);
    linear("self_attn.k_proj", config.key_size(), hidden, config.qkv_bias);
    linear("self_attn.v_proj", config.key_size(), hidden, config.qkv_bias);
    if (config.qk_norm) {
      norm("self_attn.q_norm", config.head_dim);
      norm("self_attn.k_norm", config.head_dim);
    }
    linear("self_attn.o_proj", hidden, config.query_size(), config.output_bias);
    norm("post_attention_layernorm", hidden);
    linear("mlp.gate_proj", config.intermediate_size, hidden, config.mlp_bias);
    linear("mlp.up_proj", config.intermediate_size, hidden, config.mlp_bias);
    linear("mlp.down_proj", hidden, config.intermediate_size, config.mlp_bias);
  }
  // The head's backward follows its forward at once, so resharding between them would gain nothing.
  units.push_back({.name = "head",
                   .params = {vector("model.norm.weight", hidden, 1), table("lm_head.weight")},
                   .reshard_after_forward = false});
  if (config.tie_word_embeddings) {
    units.back().params.pop_back();
    fsdp::UnitSpec& shared = units.front();
    shared.params.front().uses = 2;
    shared.inputs = 1;  // The head's.
    shared.reshard_after_forward = false;
    shared.tied = true;
  }
  return units;
}

int Freeze(absl::FunctionRef<bool(const std::string&)> is_frozen,
           std::vector<fsdp::UnitSpec>& units) {
  int frozen = 0;
  bool trains = false;
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      param.trainable = param.trainable && !is_frozen(param.name);
      frozen += param.trainable ? 0 : 1;
      trains = trains || param.trainable;
    }
    if (!trains && !unit.tied) unit.inputs = 0;
  }
  return frozen;
}

int FindParam(const fsdp::UnitSpec& unit, std::string_view layer, std::string_view kind) {
  const std::string ending = absl::StrCat(".", layer, ".", kind);
  const auto has_name = [&](const fsdp::ParamSpec& param) {
    return param.name.ends_with(ending) || param.name == std::string_view(ending).substr(1);
  };
  const auto found = std::ranges::find_if(unit.params, has_name);
  return found == unit.params.end() ? kNoParam : static_cast<int>(found - unit.params.begin());
}

UnitRange UnitsOfStage(int stage, int stages, int units) {
  const int blocks = units - 2;
  const auto first_of = [&](int index) {
    if (index == 0 || index == stages) return index == 0 ? 0 : units;
    if (stages > blocks) return stages == blocks + 1 ? index + 1 : index;
    return 1 + index * (blocks / stages) + std::min(index, blocks % stages);
  };
  return {first_of(stage), first_of(stage + 1)};
}

absl::StatusOr<std::vector<pipeline::StageSpec>> LlamaStages(const LlamaConfig& config,
                                                             absl::Span<const fsdp::UnitSpec> units,
                                                             const LlamaOptions& options,
                                                             int stages) {
  if (stages < 1 || stages > std::ssize(units)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a model of %d layers, an embedding and a head makes from 1 to %d stages, not %d",
        config.num_hidden_layers, units.size(), stages));
  }
  std::vector<pipeline::StageSpec> specs;
  specs.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) {
    const auto [first, end] = UnitsOfStage(stage, stages, static_cast<int>(units.size()));
    specs.push_back(
        {.units = {units.begin() + first, units.begin() + end},
         .output_dtype = ActivationTypeOf(units),
         .output_count = options.max_sequences * options.max_length * config.hidden_size,
         .joins_idle_rounds = true});
  }
  specs.back().output_count = 0;
  if (!config.tie_word_embeddings) return specs;
  // The embedding and the head each have a pass of their own on the table.
  fsdp::UnitSpec table = units.front();
  table.params.front().uses = 1;
  table.inputs = 0;
  specs.front().units.front() = table;
  if (stages == 1) return specs;
  fsdp::ParamSpec& embedding = specs.front().units.front().params.front();
  embedding.dtype = ActivationTypeOf(units);  // Not an FP8 head's.
  embedding.later_recipes.clear();
  specs.back().units.push_back(std::move(table));
  return specs;
}

}  // namespace shard8::models
