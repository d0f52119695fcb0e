// Hugging Face folders, in and out.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "io/safetensors.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/export.h"
#include "models/hugging_face/weights.h"
#include "models/llama_spec.h"
#include "tests/support/bench.h"
#include "tests/support/file_size_limit.h"
#include "tests/support/files.h"
#include "tests/support/mutate.h"

namespace shard8::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

// Vectors of one element each.
std::string Safetensors(const std::map<std::string, float>& values) {
  io::SafetensorsHeader header;
  for (const auto& [name, value] : values) header.tensors[name] = {"F32", {1}};
  std::string file = Must(io::LayOutSafetensors(header));
  for (const auto& [name, value] : values) file.append(reinterpret_cast<const char*>(&value), 4);
  return file;
}

absl::StatusOr<Floats> Load(const fs::path& folder, const std::vector<std::string>& names) {
  std::vector<fsdp::UnitSpec> units = {{"unit"}};
  for (const std::string& name : names) units[0].params.push_back({name, {1}});
  absl::Status status = models::InitializeFromSafetensors(folder, units);
  Floats values(names.size());
  for (size_t i = 0; i < names.size() && status.ok(); ++i) {
    status = units[0].params[i].init(0, {&values[i], 1});
  }
  return status.ok() ? absl::StatusOr<Floats>(values) : status;
}

TEST_CASE("An index names the shards, which may be links as in Hugging Face's cache") {
  const TempFolder cache;
  const std::string snapshot = "snapshots/mon modèle/";
  fs::create_directories(cache.path() / snapshot);
  fs::create_directory(cache.path() / "blobs");
  const auto link = [&](const std::string& name, const std::string& contents) {
    cache.Write("blobs/" + name + ".blob", contents);
    fs::create_symlink("../../blobs/" + name + ".blob", cache.path() / snapshot / name);
  };
  link("é 1.safetensors", Safetensors({{"a", 1}, {"c", 3}}));
  link("2.safetensors", Safetensors({{"b", 2}}));
  link("consolidated.safetensors", Safetensors({{"other", 9}}));
  link(kIndex, "\xEF\xBB\xBF{\"metadata\": null,\r\n" + std::string(R"("weight_map":
      {"a": "\u00e9 1.safetensors", "b": "2.safetensors", "c": "./é 1.safetensors"}})"));
  CHECK(Must(Load(cache.path() / snapshot, {"a", "b", "c"})) == Floats{1, 2, 3});

  link("model.safetensors", Safetensors({{"a", 4}}));
  CHECK(Must(Load(cache.path() / snapshot, {"a"})) == Floats{4});
}

TEST_CASE("An index that is damaged, inconsistent or leaves the folder is refused by name") {
  const TempFolder root;
  fs::create_directory(root.path() / "m");
  const std::string outside = root.Write("outside", Safetensors({{"a", 1}}));
  root.Write("m/1", Safetensors({{"a", 1}}));
  root.Write("m/2", Safetensors({{"a", 1}, {"b", 2}}));
  root.Write("m/pointer", "version https://git-lfs.github.com/spec/v1\n");
  const auto refused = [&](std::string_view index, std::initializer_list<std::string_view> reason) {
    root.Write(absl::StrCat("m/", kIndex), index);
    ExpectError(Load(root.path() / "m", {"a"}).status(), reason);
  };
  const auto map = [](std::string_view entries) {
    return absl::StrCat(R"({"weight_map": {)", entries, "}}");
  };
  for (const std::string& name :
       {outside, {"../outside"}, {"x/../../outside"}, {"1\\u0000"}, {""}}) {
    refused(map("\"a\": \"" + name + "\""), {kIndex, "outside the folder"});
  }
  refused(map(R"("a": 1)"), {kIndex, "\"a\" has no file name"});
  refused(map(R"("a": "1", "b": "1")"), {kIndex, "\"b\" is not in \"1\""});
  refused(map(R"("a": "1", "b": "2")"), {"m/2", "\"a\" is also in", "m/1"});
  refused(map(R"("a": "3")"), {"cannot open", "m/3"});
  refused(map(R"("a": "pointer")"), {"m/pointer", "Git LFS pointer"});
  refused(map(""), {kIndex, "no weight_map"});
  refused(R"({"weight_map": {"a": "1")", {kIndex, "not valid JSON"});
  refused(map("\"a\": " + std::string(1'000'000, '[')), {kIndex, "nested"});
  refused("version https://git-lfs.github.com/spec/v1\n", {kIndex, "Git LFS pointer"});
  fs::resize_file(root.Write(absl::StrCat("m/", kIndex), "{"), 100'000'001);
  ExpectError(Load(root.path() / "m", {"a"}).status(), {kIndex, "the limit is"});
}

TEST_CASE("A mutated index is refused with the folder's name, or loads the right values") {
  const TempFolder folder;
  folder.Write("1", Safetensors({{"a1", 1}, {"a3", 3}}));
  folder.Write("2", Safetensors({{"a2", 2}}));
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    folder.Write(kIndex, Mutate(R"({"metadata": {"total_size": 12},
        "weight_map": {"a1": "1", "a2": "2", "a3": "1"}})",
                                round));
    const absl::StatusOr<Floats> values = Load(folder.path(), {"a1", "a2", "a3"});
    if (values.ok()) {
      ExpectEqual(*values, {1, 2, 3});
      ++accepted;
    } else {
      ExpectError(values.status(), {folder.path().string()});
    }
  }
  CHECK((accepted > 0 && accepted < 500));
}

TEST_CASE("Tied embeddings load from either name, and from both only if they are equal") {
  const auto load = [](const std::map<std::string, float>& stored,
                       const std::vector<std::string>& names) {
    const TempFolder folder;
    folder.Write("model.safetensors", Safetensors(stored));
    return Load(folder.path(), names);
  };
  CHECK(Must(load({{kEmbedding, 1}}, {kEmbedding})) == Floats{1});
  CHECK(Must(load({{kHead, 2}}, {kEmbedding})) == Floats{2});
  CHECK(Must(load({{kEmbedding, 3}, {kHead, 3}}, {kEmbedding})) == Floats{3});
  CHECK(Must(load({{kEmbedding, 3}, {kHead, 4}}, {kEmbedding, kHead})) == Floats{3, 4});
  ExpectError(load({{kEmbedding, 3}, {kHead, 4}}, {kEmbedding}).status(), {"tie_word_embeddings"});
  ExpectError(load({{kEmbedding, 3}}, {kEmbedding, kHead}).status(), {"no tensor", kHead});
}

models::LlamaConfig SmallConfig() {
  return {.vocab_size = 37,
          .hidden_size = 16,
          .intermediate_size = 48,
          .num_hidden_layers = 1,
          .num_attention_heads = 2,
          .num_key_value_heads = 2,
          .head_dim = 8};
}

// Of the first rank, or the error that all ranks had.
absl::StatusOr<fs::path> Export(const std::vector<fsdp::UnitSpec>& units, int ranks, int replicas,
                                const fs::path& folder) {
  const models::ModelFiles files = Must(models::ReadModelFiles(SmallConfig(), ""));
  std::vector<absl::StatusOr<fs::path>> results(ranks);
  OnRanks(ranks, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {replicas}));
    const auto shards = Must(fsdp::ShardManager::Create(groups.mesh(), units));
    results[rank.index()] = models::ExportModel(rank.stream(), *shards, files, folder);
  });
  for (const auto& result : results) Expect(result.status() == results[0].status());
  return results[0];
}

void ExpectHolds(const fs::path& folder, const std::vector<fsdp::UnitSpec>& units) {
  Expect(Must(models::ReadConfig(folder / "config.json")) == SmallConfig());
  std::vector<fsdp::UnitSpec> loaded = units;
  Must(models::InitializeFromSafetensors(folder, loaded));
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (size_t i = 0; i < units[unit].params.size(); ++i) {
      Floats expected(io::BytesOf("U8", units[unit].params[i].shape).value_or(0));
      Floats actual = expected;
      Must(units[unit].params[i].init(0, absl::MakeSpan(expected)));
      Must(loaded[unit].params[i].init(0, absl::MakeSpan(actual)));
      Expect(actual == expected);
    }
  }
}

TEST_CASE("An export holds the master weights from any mesh, and loses no earlier one") {
  const TempFolder root;
  const fs::path folder = root.path() / "mon modèle";
  const auto first = models::LlamaUnits(SmallConfig(), models::Precision::kFp8, 1);
  const auto second = models::LlamaUnits(SmallConfig(), models::Precision::kBf16, 2);
  CHECK(Must(Export(first, 3, 1, folder)).empty());
  {
    const FileSizeLimit limit(fs::file_size(folder / "model.safetensors") / 2);
    ExpectError(Export(second, 2, 1, folder).status(), {"cannot write", "model.safetensors"});
  }
  CHECK(std::distance(fs::directory_iterator(root.path()), {}) == 1);
  ExpectHolds(folder, first);
  ExpectHolds(Must(Export(second, 4, 2, folder)), first);
  ExpectHolds(folder, second);
}

TEST_CASE("A parameter larger than a piece of an export keeps its order") {
  const TempFolder root;
  const auto counting = [](int64_t offset, absl::Span<float> values) {
    for (float& value : values) value = static_cast<float>(offset++);
    return absl::OkStatus();
  };
  const std::vector<fsdp::UnitSpec> units = {
      {"u", {{.name = "w", .shape = {(1 << 22) + 9}, .trainable = false, .init = counting}}}};
  Must(Export(units, 2, 1, root.path() / "model"));
  ExpectHolds(root.path() / "model", units);
}

TEST_CASE("An export keeps the source's tokenizer and other config keys, and says it is FP32") {
  const TempFolder source;
  source.Write("config.json", R"({"hidden_size": 1, "torch_dtype": "bfloat16", "own": [7],
                                  "rope_parameters": {"rope_theta": 3}})");
  source.Write("tokenizer.json", "words");
  source.Write("pytorch_model.bin", "old weights");
  fs::create_directory(source.path() / "additional_chat_templates");
  source.Write("additional_chat_templates/tools.jinja", "tools");
  models::ModelFiles files = Must(models::ReadModelFiles(SmallConfig(), source.path()));
  const std::string config = files.extract("config.json").mapped();
  CHECK(files == models::ModelFiles{{"tokenizer.json", "words"},
                                    {"additional_chat_templates/tools.jinja", "tools"}});
  CHECK(Must(models::ParseConfig(config)) == SmallConfig());
  CHECK(absl::StrContains(config, "\"own\""));
  CHECK(absl::StrContains(config, "\"torch_dtype\": \"float32\""));

  CHECK(Must(models::ReadModelFiles(SmallConfig(), source.path() / "config.json")).size() == 1);
  source.Write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  ExpectError(models::ReadModelFiles(SmallConfig(), source.path()).status(),
              {"tokenizer.json", "Git LFS pointer"});
}

}  // namespace
}  // namespace shard8::testing
