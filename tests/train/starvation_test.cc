// FP8 scales that do not suit their tensors, in whole runs.

#include <random>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

constexpr int kStepTokens = 4 * 32;

// The padding token's embedding is zero, so the norms multiply its gradient by about 1000 in each
// layer. It begins the first sequence of a few early steps.
train::Options WithPaddingTokens(const TempFolder& folder, uint64_t seed) {
  std::mt19937 random(seed);
  std::vector<std::string> words(30);
  for (std::string& word : words) {
    for (auto n = 3 + random() % 6; n > 0; --n) word += static_cast<char>('a' + random() % 26);
  }
  std::string text;
  for (int i = 0; i < 2000; ++i) absl::StrAppend(&text, words[random() % words.size()], " ");
  for (const int step : {3, 6, 9, 12, 15}) text[size_t{kStepTokens} * (step - 1)] = 1;
  const std::string config = folder.Write("config.json", R"({"vocab_size": 256, "hidden_size": 64,
      "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 2,
      "initializer_range": 0.08, "pad_token_id": 1})");
  train::Options options = {
      train::InputOptions{
          .model = config, .data = folder.Write("text.txt", text), .shuffle = false, .seed = seed},
      train::BatchOptions{.steps = 1, .seq_len = 32, .microbatch_size = 2, .global_batch = 4},
      train::OptimizerOptions{.lr = 0}};
  options.threads = 1;
  options.export_model = true;
  options.out = folder.path();
  Must(Run(options).status());

  std::string file = ReadFile(folder.path() / "model/model.safetensors");
  uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), sizeof(length));
  const auto header = nlohmann::json::parse(file.substr(sizeof(length), length));
  const size_t embedding = header["model.embed_tokens.weight"]["data_offsets"][0];
  constexpr size_t kRowBytes = 64 * sizeof(float);
  file.replace(sizeof(length) + length + embedding + kRowBytes, kRowBytes, kRowBytes, '\0');
  folder.Write("model/model.safetensors", file);

  options.model = folder.path() / "model";
  options.out = "";
  options.steps = 100;
  options.lr = 2e-3;
  options.export_model = false;
  return options;
}

double FinalLoss(const Run& run) {
  Must(run.status());
  const std::vector<nlohmann::json> lines = run.Lines();
  double sum = 0;
  for (size_t i = lines.size() - 10; i < lines.size(); ++i) sum += lines[i]["loss"].get<double>();
  return sum / 10;
}

// One seed's gap is mostly noise, with a standard deviation of about 2%.
TEST_CASE("After gradient spikes, the default recipe ends within 3% of BF16") {
  double fp8 = 0;
  double bf16 = 0;
  for (const uint64_t seed : {0, 1, 2, 3}) {
    const TempFolder folder;
    train::Options options = WithPaddingTokens(folder, seed);
    const Run capped(options);
    CHECK(!absl::StrContains(capped.console(), "Warning"));
    fp8 += FinalLoss(capped);
    options.precision = "bf16";
    bf16 += FinalLoss(Run(options));
  }
  CHECK(fp8 < 1.03 * bf16);
  CHECK(bf16 / 4 < 1.7);
}

TEST_CASE("Without the cap those spikes starve FP8, and the run names the tensors") {
  const TempFolder folder;
  train::Options options = WithPaddingTokens(folder, 0);
  options.fp8_config = folder.Write("fp8.json", R"({"max_headroom": null})");
  const Run starved(options);
  CHECK(FinalLoss(starved) > 2);
  ExpectSaid(starved, {"Warning", "flush to zero", ".grad_output\n"});
}

}  // namespace
}  // namespace shard8::testing
