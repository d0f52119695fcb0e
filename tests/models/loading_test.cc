#include <cmath>
#include <cstdint>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "models/hugging_face/config.h"
#include "models/hugging_face/weights.h"
#include "models/llama_spec.h"
#include "tests/support/files.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// A later field replaces an earlier one of the same name.
absl::StatusOr<models::LlamaConfig> ParseWith(std::string_view fields) {
  return models::ParseConfig(absl::StrCat(
      R"({"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384,
          "num_hidden_layers": 4, "num_attention_heads": 4, )",
      fields, "}"));
}

TEST_CASE("A config takes Hugging Face's defaults, and its old and new spellings") {
  CHECK(Must(ParseWith(R"("num_key_value_heads": 2, "max_position_embeddings": 1024.0,
                          "rms_norm_eps": 1e-5, "rope_scaling": null, "unknown": [1])")) ==
        models::NamedConfig("tiny"));
  CHECK(Must(ParseWith(R"("head_dim": null)")).key_size() == 128);
  CHECK(Must(ParseWith(R"("rope_theta": 5)")).rope_theta == 5);
  CHECK(Must(ParseWith(R"("rope_parameters": {"rope_theta": 7})")).rope_theta == 7);
  CHECK(Must(ParseWith(R"("pad_token_id": -1)")).pad_token_id == 255);
}

// The expected values are those of transformers 5.9.0.
TEST_CASE("Absent and null keys mean what they do in each family, and are written back so") {
  using Layers = std::set<int64_t>;
  const auto parse = [](std::string_view type, std::string_view fields = "") {
    const models::LlamaConfig config =
        Must(models::ParseConfig(absl::StrCat("{", fields, R"("model_type": ")", type, "\"}")));
    CHECK(Must(models::ParseConfig(models::ConfigText(config))) == config);
    return config;
  };
  const models::LlamaConfig mistral = parse("mistral");
  CHECK((mistral.parameter_count() == 7'241'732'096 && mistral.sliding_window == 4096));
  CHECK(parse("mistral", R"("use_sliding_window": false,)").windowed_layers.size() == 32);
  CHECK(parse("mistral", R"("sliding_window": null,)").windowed_layers.empty());

  const models::LlamaConfig qwen2 = parse("qwen2", R"("num_attention_heads": 64,)");
  CHECK((qwen2.num_key_value_heads == 32 && qwen2.windowed_layers.empty()));
  CHECK((qwen2.qkv_bias && !qwen2.output_bias && !qwen2.qk_norm));
  CHECK(parse("qwen2", R"("num_attention_heads": 64, "num_key_value_heads": null,)")
            .num_key_value_heads == 64);
  CHECK(parse("qwen2", R"("use_sliding_window": true,)").windowed_layers == Layers{28, 29, 30, 31});
  CHECK(parse("qwen2", R"("use_sliding_window": true, "num_hidden_layers": 2,
                          "layer_types": ["sliding_attention", "full_attention"],)")
            .windowed_layers == Layers{0});

  const models::LlamaConfig qwen3 = parse("qwen3", R"("hidden_size": 1024,)");
  CHECK((qwen3.head_dim == 128 && qwen3.qk_norm && !qwen3.qkv_bias));
  CHECK(parse("qwen3", R"("attention_bias": true,)").output_bias);

  const models::LlamaConfig smollm3 = parse("smollm3");
  CHECK((smollm3.parameter_count() == 3'075'098'624 && smollm3.rope_theta == 2e6));
  CHECK((smollm3.pad_token_id == 128004 && smollm3.layers_without_rope.size() == 9));
  CHECK(!parse("smollm3", R"("pad_token_id": null,)").pad_token_id.has_value());
  CHECK(parse("smollm3", R"("num_hidden_layers": 3, "no_rope_layers": [0, 1, 1],
                            "use_sliding_window": true, "sliding_window": 8,)")
            .windowed_layers == Layers{0});
  CHECK(
      parse("mistral", R"("rope_scaling": {"type": "linear", "factor": 2},)").linear_rope_factor ==
      2);
}

TEST_CASE("A config that is wrong, or describes another model, is refused by field") {
  const auto refused = [](std::string_view fields, std::string_view reason) {
    ExpectError(ParseWith(fields).status(), {reason});
  };
  refused(R"("hidden_size": 0)", "hidden_size must be from 1");
  refused(R"("num_attention_heads": -4)", "num_attention_heads must be from 1");
  refused(R"("vocab_size": null)", "vocab_size is missing");
  refused(R"("vocab_size": "256")", "vocab_size must be a whole number");
  refused(R"("vocab_size": 1e300)", "vocab_size must be a whole number");
  refused(R"("num_key_value_heads": 3)", "multiple of num_key_value_heads");
  refused(R"("hidden_size": 130)", "multiple of num_attention_heads");
  refused(R"("head_dim": 7)", "even");
  refused(R"("rms_norm_eps": -1)", "rms_norm_eps");
  refused(R"("model_type": "gpt2")", "model_type is \"gpt2\"");
  refused(R"("model_type": "mistral", "mlp_bias": true)", "mlp_bias");
  refused(R"("model_type": "qwen2", "architectures": ["LlamaForCausalLM"])", "Qwen2ForCausalLM");
  refused(R"("no_rope_layers": [1, 1, 1, 0])", "no_rope_layers is set");
  refused(R"("model_type": "smollm3", "pad_token_id": 0, "no_rope_layers": [1])", "has 1 entries");
  refused(R"("rope_scaling": {"rope_type": "yarn"})", "rope_scaling.rope_type is \"yarn\"");
  refused("", "not valid JSON: parse error at line 2");
  refused(R"("hidden_act": ["silu"])", "hidden_act is an array");
  refused(R"("extra": )" + std::string(100'000, '[') + std::string(100'000, ']'), "nested more");
  refused(R"("sliding_window": 0)", "sliding_window must be at least 1");
  refused(R"("quantization_config": {"bits": 4})", "quantization_config.quant_method is missing");
  refused(R"("quantization_config": "fp8")", "quantization_config must be an object");
  refused(R"("quantization_config": {"quant_method": "awq"})", "quant_method is \"awq\"");
  const std::string fp8 = R"("quantization_config": {"quant_method": "fp8", )";
  refused(fp8 + R"("weight_block_size": null})", "weight_block_size is missing");
  for (const char* size : {"128", "[128]", "[128, 0]", "[128, 0.5]", "[1, 1, 1]"}) {
    refused(fp8 + R"("weight_block_size": )" + size + "}", "weight_block_size must be");
  }
  refused(fp8 + R"("fmt": "e5m2"})", "fmt is \"e5m2\"");
  refused(fp8 + R"("activation_scheme": "static"})", "activation_scheme is \"static\"");
  refused(R"("auto_map": {"AutoModel": "own.Model"})", "auto_map is set");
  refused(R"("rope_interleaved": true)", "rope_interleaved is true");
  refused(R"("layer_types": ["chunked_attention"])", "\"chunked_attention\"");
  refused(R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "no sliding_window");
  refused(R"("architectures": ["LlamaForSequenceClassification"])", "ForSequenceClassification");
  refused(R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing");
  refused(R"("rope_scaling": {"factor": 2})", "rope_scaling.factor is 2");
  refused(R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5");
  const std::string llama3 = R"("rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1, )";
  refused(llama3 + R"("factor": 8})", "rope_scaling.high_freq_factor is missing");
  refused(llama3 + R"("factor": 8, "high_freq_factor": 1})", "must be above low_freq_factor");
  refused(llama3 + R"("factor": 0.5, "high_freq_factor": 4})", "factor must be at least 1");
  refused(llama3 + R"("factor": 8, "high_freq_factor": 4, "beta_fast": 1})", "beta_fast is 1");
  refused(llama3 + R"("factor": 8, "high_freq_factor": 4}, "rope_parameters": {"type": "default"})",
          "rope_scaling (with rope_theta) and rope_parameters disagree");
}

TEST_CASE("Llama 3's settings read alike in both spellings, and survive being written") {
  const std::string scaling = R"("rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
      "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
      "bos_token_id": 128000, "eos_token_id": [128001, 128009], "tie_word_embeddings": true)";
  const auto config = Must(ParseWith(R"("rope_theta": 5e5, "rope_scaling": {)" + scaling));
  CHECK(config.rope_theta == 5e5);
  CHECK(config.rope_scaling == models::Llama3RopeScaling{32, 1, 4, 8192});
  CHECK(config.bos_token_id == 128000);
  CHECK(config.eos_token_ids == std::vector<int64_t>{128001, 128009});
  CHECK(Must(ParseWith(R"("rope_parameters": {"rope_theta": 5e5, )" + scaling)) == config);
  CHECK(Must(models::ParseConfig(models::ConfigText(config))) == config);
}

TEST_CASE("A config file is read as people save it, or refused by name and cause") {
  const TempFolder folder;
  const auto read = [&](std::string_view text) {
    return models::ReadConfig(folder.Write("mon modèle.json", text));
  };
  CHECK(Must(read("\xEF\xBB\xBF{\r\n\"note\": \"\\\"" + std::string(99, '[') + "\",\r\n" + R"(
      "vocab_size": 256, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4,
      "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024,
      "rms_norm_eps": 1e-5, "architectures": null, "rope_scaling": {}, "pretraining_tp": 2,
      "sliding_window": 9, "use_sliding_window": false, "attention_dropout": 0.0})")) ==
        models::NamedConfig("tiny"));
  ExpectError(read("version https://git-lfs.github.com/spec/v1\n").status(),
              {"mon modèle.json", "Git LFS pointer"});
  ExpectError(read("\xFF\xFE{").status(), {"mon modèle.json", "is not UTF-8 text"});
  ExpectError(read(std::string(2 << 20, ' ')).status(), {"mon modèle.json", "the limit is"});
}

TEST_CASE("The named models have the sizes of their units") {
  for (const auto& [name, expected] :
       {std::pair("tiny", 853'120), {"small", 3'279'104}, {"wide", 50'737'920}}) {
    const models::LlamaConfig config = models::NamedConfig(name).value_or(models::LlamaConfig{});
    int64_t count = 0;
    for (const fsdp::UnitSpec& unit : models::LlamaUnits(config, models::Precision::kFp8, 0)) {
      for (const fsdp::ParamSpec& param : unit.params) {
        count += param.shape[0] * (param.shape.size() == 2 ? param.shape[1] : 1);
      }
    }
    CHECK(count == expected);
    CHECK(config.parameter_count() == expected);
  }
}

std::string Safetensors(std::string_view header, std::string_view data) {
  const uint64_t size = header.size();
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&size), 8), header, data);
}

// Elements 1 on of a parameter "w".
absl::StatusOr<Floats> LoadTail(std::string_view file, int64_t count) {
  const TempFolder folder;
  folder.Write("model.safetensors", file);
  std::vector<fsdp::UnitSpec> units = {{"unit", {{.name = "w", .shape = {count}}}}};
  Floats values(count - 1);
  absl::Status status = models::InitializeFromSafetensors(folder.path(), units);
  if (status.ok()) status = units[0].params[0].init(1, absl::MakeSpan(values));
  return status.ok() ? absl::StatusOr<Floats>(values) : status;
}

TEST_CASE("Every finite 16-bit code loads as its value") {
  for (const auto& [dtype, name] : {std::pair(DType::kBF16, "BF16"), {DType::kF16, "F16"}}) {
    std::string data;
    Floats expected;
    for (uint32_t code = 0; code < 0x10000; ++code) {
      const uint32_t stored = std::isfinite(Decode(dtype, code)) ? code : 0;
      data += {static_cast<char>(stored), static_cast<char>(stored >> 8)};
      if (code > 0) expected.push_back(Decode(dtype, stored));
    }
    const std::string header =
        absl::StrCat(R"({"__metadata__": {}, "w": {"dtype": ")", name,
                     R"(", "shape": [65536], "data_offsets": [0, 131072]}})");
    ExpectEqual(Must(LoadTail(Safetensors(header, data), 0x10000)), expected);
  }
}

TEST_CASE("A NaN or an infinity in any type is refused, with its file and its tensor") {
  using namespace std::string_view_literals;
  for (const auto& [dtype, element] : {std::pair("F32", "\0\0\x80\x7F"sv),
                                       {"F32", "\1\0\x80\xFF"sv},
                                       {"BF16", "\x80\xFF"sv},
                                       {"BF16", "\xC0\x7F"sv},
                                       {"F16", "\0\x7C"sv},
                                       {"F16", "\1\x7C"sv}}) {
    const std::string data = absl::StrCat(std::string(2 * element.size(), '\0'), element);
    const std::string header =
        absl::StrCat(R"({"w": {"dtype": ")", dtype, R"(", "shape": [3], "data_offsets": [0, )",
                     data.size(), "]}}");
    ExpectError(LoadTail(Safetensors(header, data), 3).status(),
                {"model.safetensors", "\"w\" is not finite", "element 2"});
  }
}

TEST_CASE("Damaged or mismatched weights are refused by name") {
  const auto refused = [](std::string_view entries, std::string_view reason) {
    ExpectError(LoadTail(Safetensors(absl::StrCat("{", entries, "}"), "12345678"), 2).status(),
                {reason});
  };
  const std::string good = R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})";
  refused(R"("v": )" + good, "no tensor \"w\"");
  refused(R"("v": {"dtype": "F32", "shape": [0], "data_offsets": [8, 8]}, "w": )" + good,
          "\"v\" is no parameter");
  refused(R"("w": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]})", "shape [1, 2]");
  refused(R"("w": {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]})", "is I32");
  refused(R"("w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]})", "4 bytes instead of 8");
  refused(R"("w": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]})", "outside the file");
  refused(R"("w": 3)", "lacks a valid");
  ExpectError(LoadTail(Safetensors("{}", ""), 2).status(), {"no weights"});
  ExpectError(LoadTail("short", 2).status(), {"model.safetensors is cut short"});
  ExpectError(LoadTail("version https://git-lfs", 2).status(), {"Git LFS pointer"});
}

}  // namespace
}  // namespace shard8::testing
