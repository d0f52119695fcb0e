// Exports in BF16 and FP8, against scalar arithmetic.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "io/safetensors.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/export.h"
#include "models/hugging_face/weights.h"
#include "models/llama_spec.h"
#include "nlohmann/json.hpp"
#include "tests/support/bench.h"
#include "tests/support/files.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

using nlohmann::json;
using UnitSpecs = std::vector<fsdp::UnitSpec>;

// One block, with a query of 128 rows. The embedding and the head divide by 128 too.
models::LlamaConfig OneBlock(int hidden, int intermediate, int key_rows) {
  return {.vocab_size = 128,
          .hidden_size = hidden,
          .intermediate_size = intermediate,
          .num_hidden_layers = 1,
          .num_attention_heads = 2,
          .num_key_value_heads = key_rows / 64,
          .head_dim = 64};
}

UnitSpecs UnitsOfBlock(const models::LlamaConfig& config) {
  return models::LlamaUnits(config, models::Precision::kBf16, 1);
}

UnitSpecs OneLayer(int64_t rows, int64_t cols, const Floats& values) {
  const auto copy = [values](int64_t offset, absl::Span<float> slice) {
    std::copy_n(values.begin() + offset, slice.size(), slice.begin());
    return absl::OkStatus();
  };
  return {
      {"u", {{.name = "o_proj.weight", .shape = {rows, cols}, .trainable = false, .init = copy}}}};
}

// Writes "model" in `root`, and checks each rank's memory against the plan. In a pipeline, the
// first rank holds only the first unit.
absl::Status ExportAs(DType dtype, const UnitSpecs& units, const TempFolder& root,
                      const models::ModelFiles& files = {}, int ranks = 2,
                      const comm::MeshShape& shape = {}) {
  BufferArena plan;
  models::PlanExport(units, plan);
  std::vector<absl::Status> results(ranks);
  OnRanks(ranks, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), shape));
    const comm::Communicator* pipeline = groups.mesh().pipeline;
    UnitSpecs own = units;
    if (pipeline != nullptr) {
      const bool first = pipeline->rank() == comm::Rank(0);
      own.assign(units.begin() + (first ? 0 : 1), first ? units.begin() + 1 : units.end());
    }
    const auto shards = Must(fsdp::ShardManager::Create(groups.mesh(), own));
    // From here on the peak counts what the export takes.
    const MemoryStats before = rank.device().memory_stats();
    const Buffer up_to_peak = Must(
        rank.device().Allocate(DType::kU8, before.peak_bytes - before.bytes, Purpose::kWorkspace));
    results[rank.index()] =
        models::ExportModel(rank.stream(), *shards, files, root.path() / "model", dtype).status();
    Expect(pipeline != nullptr || rank.device().memory_stats().peak_bytes - before.peak_bytes ==
                                      plan.bytes()[static_cast<int>(Purpose::kWorkspace)]);
  });
  for (const absl::Status& result : results) Expect(result == results[0]);
  return results[0];
}

std::string CodesOf(DType dtype, const Floats& values) {
  std::string bytes;
  for (const float value : values) {
    const uint32_t code = Encode(dtype, value);
    bytes.append(reinterpret_cast<const char*>(&code), SizeOf(dtype));
  }
  return bytes;
}

Floats ValuesOf(const fsdp::ParamSpec& param) {
  Floats values(io::BytesOf("U8", param.shape).value_or(0));
  Must(param.init(0, absl::MakeSpan(values)));
  return values;
}

// The file holds just these weights, in FP8 if their layer is named and else in BF16. They load as
// what they stand for.
void ExpectStored(const TempFolder& root, const UnitSpecs& units,
                  const std::set<std::string>& in_fp8) {
  const std::filesystem::path path = root.path() / "model/model.safetensors";
  const std::string file = ReadFile(path);
  auto tensors = Must(io::ReadSafetensorsHeader(*Must(io::InputFile::Open(path)))).tensors;
  const auto take = [&](const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                        const Floats& values) {
    const io::StoredTensor tensor = tensors.at(name);
    Expect(tensor.dtype == io::StoredName(dtype) && tensor.shape == shape);
    if (file.substr(tensor.begin, tensor.bytes) != CodesOf(dtype, values)) Fail(name + " differs");
    tensors.erase(name);
  };
  UnitSpecs loaded = units;
  Must(models::InitializeFromSafetensors(path.parent_path(), loaded));
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (size_t index = 0; index < units[unit].params.size(); ++index) {
      const fsdp::ParamSpec& param = units[unit].params[index];
      Floats values = ValuesOf(param);
      if (std::ranges::none_of(
              in_fp8, [&](const auto& layer) { return absl::StrContains(param.name, layer); })) {
        take(param.name, DType::kBF16, param.shape, values);
        Expect(ValuesOf(loaded[unit].params[index]) == Round(DType::kBF16, values));
        continue;
      }
      const int64_t cols = param.shape[1];
      const auto block = [&](size_t i) { return i / cols / 128 * (cols / 128) + i % cols / 128; };
      Floats scales(values.size() / 128 / 128);
      for (size_t i = 0; i < values.size(); ++i) {
        scales[block(i)] = std::max(scales[block(i)], std::abs(values[i]));
      }
      for (float& scale : scales) scale = scale == 0 ? 1 : std::min(448 / scale, FLT_MAX);
      for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[block(i)];
      for (float& scale : scales) scale = 1 / scale;
      take(param.name, DType::kE4M3, param.shape, values);
      take(param.name + "_scale_inv", DType::kF32, {param.shape[0] / 128, cols / 128}, scales);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = Round(DType::kE4M3, values[i]) * scales[block(i)];
      }
      Expect(ValuesOf(loaded[unit].params[index]) == values);
    }
  }
  Expect(tensors.empty());
}

json ExportedConfig(const TempFolder& root) {
  return json::parse(ReadFile(root.path() / "model/config.json"));
}

TEST_CASE("FP8 takes the layers that divide by 128 with all that are fused, and lists the rest") {
  struct Case {
    models::LlamaConfig config;
    std::set<std::string> in_fp8;
    std::vector<std::string> left_out;
    std::string note;
  };
  auto [config, in_fp8, left_out, note] =
      GENERATE(Case{OneBlock(256, 384, 128), {"_proj"}, {}, ""},
               Case{OneBlock(128, 256, 64),
                    {"o_proj", "mlp"},
                    {"self_attn.k_proj", "self_attn.q_proj", "self_attn.v_proj"},
                    "keep 3 of 7 layers in BF16 (k_proj 64 x 128, q_proj 128 x 128, v_proj 64 x"},
               Case{OneBlock(128, 192, 128),
                    {"self_attn"},
                    {"mlp.down_proj", "mlp.gate_proj", "mlp.up_proj"},
                    "keep 3 of 7 layers in BF16 (down_proj 128 x 192"});
  config.tie_word_embeddings = config.key_size() == 64;
  const UnitSpecs units = UnitsOfBlock(config);
  const TempFolder root;
  Must(ExportAs(DType::kE4M3, units, root, Must(models::ReadModelFiles(config, ""))));
  ExpectStored(root, units, in_fp8);
  for (std::string& layer : left_out) layer.insert(0, "model.layers.0.");
  left_out.emplace_back("lm_head");
  CHECK(ExportedConfig(root)["quantization_config"] == json{{"quant_method", "fp8"},
                                                            {"fmt", "e4m3"},
                                                            {"activation_scheme", "dynamic"},
                                                            {"weight_block_size", {128, 128}},
                                                            {"modules_to_not_convert", left_out},
                                                            {"ignored_layers", left_out}});
  CHECK(ExportedConfig(root)["dtype"] == "bfloat16");
  CHECK(Must(models::ReadConfig(root.path() / "model/config.json")) == config);
  const std::string said = models::DescribeExport(units, DType::kE4M3);
  CHECK((note.empty() ? said.empty() : absl::StrContains(said, note)));
}

TEST_CASE("An export with no FP8 layer is plain, whatever its source was") {
  const DType dtype = GENERATE(DType::kF32, DType::kBF16, DType::kE4M3);
  const models::LlamaConfig config = OneBlock(dtype == DType::kE4M3 ? 192 : 128, 128, 64);
  const UnitSpecs units = UnitsOfBlock(config);
  const TempFolder root;
  root.Write("config.json", R"({"quantization_config": {"quant_method": "fp8"}, "own": 7})");
  Must(ExportAs(dtype, units, root, Must(models::ReadModelFiles(config, root.path()))));
  const json written = ExportedConfig(root);
  CHECK(!written.contains("quantization_config"));
  CHECK(written["own"] == 7);
  CHECK(written["dtype"] == (dtype == DType::kF32 ? "float32" : "bfloat16"));
  CHECK(written["torch_dtype"] == written["dtype"]);
  if (dtype != DType::kF32) ExpectStored(root, units, {});
  const std::string said = models::DescribeExport(units, dtype);
  CHECK((dtype == DType::kE4M3 ? absl::StrContains(said, "plain BF16") : said.empty()));
}

TEST_CASE("Every mesh exports the same bytes") {
  const DType dtype = GENERATE(DType::kBF16, DType::kE4M3);
  const models::LlamaConfig config = OneBlock(128, 256, 64);
  std::set<std::string> folders;
  for (const auto& [ranks, shape] : std::vector<std::pair<int, comm::MeshShape>>{
           {1, {}}, {3, {}}, {4, {.replicas = 2}}, {4, {.pipeline_ranks = 2}}}) {
    const TempFolder root;
    Must(ExportAs(dtype, UnitsOfBlock(config), root, Must(models::ReadModelFiles(config, "")),
                  ranks, shape));
    folders.insert(ReadFile(root.path() / "model/config.json") +
                   ReadFile(root.path() / "model/model.safetensors"));
  }
  CHECK(folders.size() == 1);
}

const models::ModelFiles& EmptyConfig() {
  static const models::ModelFiles files = {{"config.json", "{}"}};
  return files;
}

TEST_CASE("Zeros, ties and extreme values are stored as the reference stores them") {
  const DType dtype = GENERATE(DType::kBF16, DType::kE4M3);
  const float largest = std::nextafter(0x1.ffp127F, 0.0F);  // The last that BF16 can round to.
  const Floats factors = {0, 1e-41F, 1e-20F, 1, 1e30F};
  Floats values = Random(int64_t{128} * 640, 3);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= factors[i % 640 / 128];
  std::ranges::copy(Floats{448, 17, 19, -0x1p-10F, 0x1.01p0F, 0x1.03p0F}, &values[384]);
  values.back() = -largest;
  const TempFolder root;
  Must(ExportAs(dtype, OneLayer(128, 640, values), root, EmptyConfig()));
  ExpectStored(root, OneLayer(128, 640, values),
               dtype == DType::kE4M3 ? std::set<std::string>{"o_proj"} : std::set<std::string>{});
}

TEST_CASE("A value that BF16 cannot hold, or another type, is refused and leaves no folder") {
  const TempFolder root;
  const auto with_last = [&](float last, DType dtype) {
    Floats values(size_t{128} * 128, 1);
    values.back() = last;
    return ExportAs(dtype, OneLayer(128, 128, values), root);
  };
  for (const DType dtype : {DType::kBF16, DType::kE4M3}) {
    ExpectError(with_last(-0x1.ffp127F, dtype), {"\"o_proj.weight\"", "overflows BF16", "fp32"});
    ExpectError(with_last(NAN, dtype), {"\"o_proj.weight\"", "not finite"});
  }
  OnRanks(1, [&](Rank& rank) {
    const auto shards = Must(fsdp::ShardManager::Create({&rank.ranks()}, OneLayer(1, 1, {1})));
    ExpectError(
        models::ExportModel(rank.stream(), *shards, {}, root.path() / "m", DType::kF16).status(),
        {"not fp16"});
  });
  CHECK(std::filesystem::is_empty(root.path()));
  Must(with_last(FLT_MAX, DType::kF32));
}

TEST_CASE("A layer larger than a piece keeps its blocks, even if one row of them is larger") {
  const auto [rows, cols] = GENERATE(std::pair(128 * 86, 384), std::pair(128, 128 * 257));
  Floats values(int64_t{rows} * cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251 * i);
  const UnitSpecs units = OneLayer(rows, cols, values);
  const TempFolder root;
  Must(ExportAs(DType::kE4M3, units, root, EmptyConfig()));
  ExpectStored(root, units, {"o_proj"});
}

}  // namespace
}  // namespace shard8::testing
