#include <cmath>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/train/run.h"
#include "tools/train/data/dataset.h"
#include "tools/train/output/console.h"
#include "tools/train/output/records.h"
#include "tools/train/output/run_folder.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

train::Options Quick(std::string_view precision = "fp8") {
  train::Options options = FixtureOptions("even");
  options.precision = precision;
  options.steps = 3;
  options.global_batch = 4;
  return options;
}

TEST_CASE("From random weights, FP8 learns a text and then writes its words", "[unsanitized]") {
  train::Options options = Quick();
  options.model += "/config.json";
  options.steps = 150;
  options.microbatch_size = 4;
  options.global_batch = 8;
  options.lr = 1e-2;
  options.weight_decay = 0;
  options.shuffle = true;
  const Run run(options);
  CHECK(run.Lines().front()["loss"] > 4.5);
  CHECK(run.Lines().back()["loss"] < 0.7);
  CHECK(absl::StrContains(run.console().substr(run.console().find("Sample:") + 24), " gather "));
}

TEST_CASE("A run records its options, data, products, steps and FP8 slots") {
  train::Options options = Quick();
  options.fp8_stats = true;
  options.fp8_history = 1;
  options.fp8_margin = 1;
  const Run run(options);
  const json record = run.Record();
  CHECK(record["format_version"] == 1);
  CHECK(record["options"]["fp8_margin"] == 1);
  CHECK(record["products"]["model.layers.1.mlp.down_proj"] == "fp8");
  CHECK(record["products"]["lm_head"] == "bf16");
  CHECK(run.Lines()[2]["step"] == 3);
  CHECK(run.Lines()[2]["skipped"] == false);
  CHECK(run.Lines()[2]["tokens_per_s"] > 0);

  constexpr size_t kSlots = size_t{2} * 7 * 3;
  const std::vector<json> slots = run.Lines("fp8.jsonl");
  REQUIRE(slots.size() == 3 * kSlots);
  CHECK(slots[0]["tensor"] == "model.layers.0.self_attn.q_proj.input");
  CHECK(slots[kSlots - 1]["scale"].is_null());
  CHECK(slots[kSlots - 1]["scale_min"] < slots[kSlots - 1]["scale_max"]);
  for (size_t i = kSlots; i < slots.size(); ++i) {
    const float limit = slots[i]["format"] == "e4m3" ? 224 : 28672;
    CHECK(slots[i]["scale"] == limit / slots[i - kSlots]["amax"].get<float>());
  }
}

TEST_CASE("Frozen blocks that need no backward pass still use delayed scaling") {
  train::Options options = Quick();
  options.fp8_stats = true;
  options.freeze = R"(embed|layers\.0)";
  const std::vector<json> slots = Run(options).Lines("fp8.jsonl");
  const json& second = slots[slots.size() / 3];
  CHECK(second["tensor"] == "model.layers.0.self_attn.q_proj.input");
  CHECK(second["scale"] == 448 / slots[0]["amax"].get<float>());
}

TEST_CASE("Layers that FP8 cannot take run in BF16, and the run says so") {
  const TempFolder folder;
  train::Options options = Quick();
  options.model = folder.Write("config.json", R"({"vocab_size": 128, "hidden_size": 32,
      "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4,
      "num_key_value_heads": 1})");
  const Run run(options);
  CHECK(absl::StrContains(run.console(), "run in bf16: k_proj [8, 32], v_proj [8, 32]"));
  CHECK(run.Record()["products"]["model.layers.0.self_attn.k_proj"] == "bf16");
  CHECK(run.Record()["products"]["model.layers.0.self_attn.q_proj"] == "fp8");
  options.precision = "fp32";
  ExpectSameCurve(run.Lines(), Run(options).Lines(), 2e-3, 5e-2);
}

TEST_CASE("Validation gives the loss that training would, and changes nothing", "[unsanitized]") {
  const TempFolder folder;
  train::Options options = FixtureOptions("odd");
  options.val_data = folder.Write("val.txt", ReadFile(options.data).substr(0, 15 * 37 + 1));
  options.steps = 1;
  options.lr = 0;
  options.microbatch_size = options.global_batch = 4;
  options.ranks = 3;
  ExpectClose({Run(options).Lines()[0]["val_loss"]}, {FixtureSteps("odd")[0]["loss"]}, 1e-5);

  train::Options plain = Quick();
  plain.steps = 102;
  train::Options validated = plain;
  validated.val_data = options.val_data;
  const std::vector<json> lines = Run(validated).Lines();
  CHECK((lines[99].contains("val_loss") && !lines[100].contains("val_loss")));
  ExpectSameCurve(lines, Run(plain).Lines(), 0, 0);
}

TEST_CASE("Steps that are not finite are skipped and logged, and ten in a row end the run") {
  train::Options options = Quick("fp32");
  options.lr = 1e30;
  options.steps = 50;
  const Run run(options);
  ExpectError(run.status(), {"not finite", "--lr"});
  CHECK(run.Lines().size() < 15);
  CHECK(run.Lines().back()["skipped"] == true);
  CHECK(run.Lines().back()["grad_norm"].is_null());
}

TEST_CASE("Bad input is refused with its cause") {
  const TempFolder folder;
  const auto refused = [&](auto field, const auto& value, std::string_view reason) {
    train::Options options = Quick();
    options.*field = value;
    ExpectError(Run(options).status(), {reason});
  };
  using train::Options;
  refused(&Options::data, "absent.txt", "--data: cannot open absent.txt: No such file");
  refused(&Options::data, folder.path(), "no file matches " + (folder.path() / "*.bin").string());
  refused(&Options::data, folder.Write("empty", ""), "empty is empty");
  refused(&Options::data, folder.Write("short", "sixteen letters."), "shorter than one sequence");
  refused(&Options::val_data, folder.Write("high", "seventeen letters\xC8"),
          "token 200 at offset 17");
  refused(&Options::model, "huge", "\"huge\" is not tiny, small or wide");
  refused(&Options::model, folder.Write("bad.json", "{}"), "bad.json: vocab_size is missing");
  refused(&Options::model, folder.path(), "config.json");
  refused(&Options::out, folder.Write("file", ""), "cannot create the folder");
  refused(&Options::ranks, 0, "--ranks must be from 1");
  refused(&Options::threads, 0, "--threads must be from 1");
  refused(&Options::steps, -1, "--steps must be from 1");
  refused(&Options::seq_len, 0, "--seq_len must be from 1");
  refused(&Options::microbatch_size, 0, "--microbatch_size must be from 1");
  refused(&Options::microbatch_size, 3, "must be a multiple of --microbatch_size");
  refused(&Options::replicas, 3, "--replicas must be from 1 to 2");
  refused(&Options::freeze, "(", "--freeze is not a valid regular expression");
  refused(&Options::freeze, "(.*)*absent", "--freeze matches no parameter");
  refused(&Options::freeze, "weight", "--freeze leaves nothing to train");
  refused(&Options::lr, NAN, "--lr must be");
  refused(&Options::precision, "fp4", "--precision must be fp32 or bf16 or fp8");
  refused(&Options::model,
          folder.Write("vast.json", R"({"vocab_size": 16000000, "hidden_size": 262144,
      "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 64})"),
          "out of memory");
}

TEST_CASE("A folder's earlier run is kept, and a live one is not disturbed") {
  const TempFolder folder;
  folder.Write("metrics.jsonl", "precious");
  train::Options options = Quick();
  options.out = folder.path();
  CHECK(Run(options).Lines().size() == 3);
  CHECK(ReadFile(folder.path() / "earlier/metrics.jsonl") == "precious");
  const auto live = Must(train::RunFolder::Create(options.out));
  ExpectError(Run(options).status(), {"another run is using"});
}

TEST_CASE("The learning rate warms up, and then follows its schedule") {
  train::OptimizerOptions options = {.lr = 8, .lr_schedule = "cosine", .warmup_steps = 2};
  const auto rates = [&] {
    Floats all(6);
    for (int step = 0; step < 6; ++step) {
      all[step] = static_cast<float>(train::LearningRate(options, step, 6));
    }
    return all;
  };
  ExpectClose(rates(), {4, 8, 8, 6.828427F, 4, 1.171573F}, 1e-6);
  options.min_lr = 4;
  ExpectClose(rates(), {4, 8, 8, 7.414214F, 6, 4.585786F}, 1e-6);
  options.lr_schedule = "linear";
  ExpectEqual(rates(), {4, 8, 8, 7, 6, 5});
  options.lr_schedule = "wsd";
  ExpectEqual(rates(), {4, 8, 8, 8, 8, 6});
  options.decay_steps = 100;
  ExpectEqual(rates(), {4, 8, 8, 7, 6, 5});
  options.lr_schedule = "constant";
  CHECK(train::LearningRate(options, 5, 6) == 8);
}

TEST_CASE("Each shuffled epoch takes every sequence once, in an order of its own") {
  for (const int count : {1, 2, 37, 64, 1000}) {
    const auto data = Must(train::Dataset::Create("text", std::string(count + 1, 'a'), 1, 256));
    std::set<std::vector<int64_t>> orders;
    for (const auto& [epoch, seed] : {std::pair(0, 0), {1, 0}, {0, 1}}) {
      std::vector<int64_t> order;
      order.reserve(count);
      for (int i = 0; i < count; ++i) order.push_back(data.Shuffled(epoch * count + i, seed));
      const std::set<int64_t> taken(order.begin(), order.end());
      CHECK((std::ssize(taken) == count && *taken.rbegin() == count - 1));
      orders.insert(order);
    }
    CHECK((count < 37 || orders.size() == 3));
  }
}

TEST_CASE("The data's hash is its CRC-32C, and printed text cannot steer a terminal") {
  CHECK(Must(train::Dataset::Create("text", "123456789", 1, 256)).Hash() == "crc32c:e3069283");
  CHECK(train::Printable("a\x1b[2J\n\xC2\x9B\xC3\xA9\xFF") == "a?[2J\n?\xC3\xA9\xEF\xBF\xBD");
}

}  // namespace
}  // namespace shard8::testing
