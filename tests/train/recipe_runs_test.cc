// The Llama under each recipe.

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "fsdp/shard_manager.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

// Passes everything on, and counts the FP8 products by the modes of their scales.
class CountingStream final : public Stream {
 public:
  explicit CountingStream(Stream& inner) : Stream(inner.device()), inner_(inner) {}

  absl::Status Record(Event& event) override { return inner_.Record(event); }
  absl::Status WaitFor(const Event& event) override { return inner_.WaitFor(event); }
  absl::Status Synchronize() override { return inner_.Synchronize(); }
  void* native_handle() const override { return inner_.native_handle(); }

  std::map<ScaleMode, int> products;  // By the second operand's.
  int fast = 0;

 private:
  absl::Status DoCopy(const void* from, void* to, int64_t bytes) override {
    return inner_.Copy({const_cast<void*>(from), DType::kU8, bytes}, {to, DType::kU8, bytes});
  }
  absl::Status DoZero(void* data, int64_t bytes) override {
    return inner_.Zero({data, DType::kU8, bytes});
  }
  absl::Status DoMatmul(const MatmulArgs& args) override {
    if (!IsWideFloat(args.a.view.dtype)) ++products[args.b_scale.mode];
    if (args.fast_accumulation) ++fast;
    return inner_.Matmul(args);
  }

  Stream& inner_;
};

// The FP8 products of one microbatch, and how many accumulated fast.
std::pair<std::map<ScaleMode, int>, int> CountProducts(const train::Options& options) {
  const train::Job job = Must(train::Job::Load(options));
  std::pair<std::map<ScaleMode, int>, int> counts;
  OnRanks(1, [&](Rank& rank) {
    CountingStream stream(rank.stream());
    const auto model = Must(models::Llama::Create(job.model, {.shard = &rank.ranks()}, stream, {}));
    const View tokens = rank.PutRaw<uint32_t>({1, 2, 3, 4, 5}, DType::kU32);
    fsdp::Step step = Must(model->shards().BeginStep({}));
    Must(model->Train(step, {{tokens, tokens, 5}}, rank.Put({0})));
    Expect(Must(step.Finish(stream)).finite);
    counts = {stream.products, stream.fast};
  });
  return counts;
}

TEST_CASE("All three products of every eligible layer get FP8 bytes and the recipe's scales") {
  using enum ScaleMode;
  using Counts = std::map<ScaleMode, int>;
  constexpr int kLayers = 2 * 7;
  const TempFolder folder;
  for (const auto& [recipe, expected] : std::map<std::string, Counts>{
           {"delayed", {{kTensor, 3 * kLayers}}},
           {"current", {{kTensor, 3 * kLayers}}},
           {"rowwise", {{kRow, 3 * kLayers}}},
           {"blockwise", {{kBlock128, 2 * kLayers}, {kVector128, kLayers}}},
           {"mxfp8", {{kVector32, 3 * kLayers}}},
           {"nvfp4", {{kVector16, 3 * kLayers}}},
           {"mxfp4", {{kVector32, 3 * kLayers}}}}) {
    CAPTURE(recipe);
    CHECK((CountProducts(Fp8Options("even", folder, {{"recipe", recipe}})) ==
           std::pair(expected, 0)));
  }
  const json mixed = json::parse(R"({"fast_accumulation": true, "layers": [
      {"match": "layers\\.0\\.", "precision": "bf16"}, {"match": "k_proj", "recipe": "rowwise"}]})");
  CHECK((CountProducts(Fp8Options("even", folder, mixed)) ==
         std::pair(Counts{{kTensor, 18}, {kRow, 3}}, 7)));
}

TEST_CASE("Any of a layer's products can stay in BF16, and the others are quantised") {
  const TempFolder folder;
  for (int wide = 0; wide < 8; ++wide) {
    CAPTURE(wide);
    const auto choice = [&](int bit) { return (wide >> bit & 1) != 0 ? "bf16" : "recipe"; };
    const json config = {{"recipe", "blockwise"},
                         {"forward", choice(0)},
                         {"input_gradient", choice(1)},
                         {"weight_gradient", choice(2)}};
    auto counts = CountProducts(Fp8Options("even", folder, config)).first;
    CHECK(counts[ScaleMode::kBlock128] == 14 * (2 - wide % 2 - wide / 2 % 2));
    CHECK(counts[ScaleMode::kVector128] == 14 * (1 - wide / 4));
  }
}

// Hopper's sums move a curve as far as another recipe does, so only exact ones can tell recipes
// apart. Its tolerances are about twice the worst that tests/cuda/training_test.cc measures.
void ExpectSameFp8Curve(const std::vector<json>& actual, const std::vector<json>& expected,
                        double exact_norm_tolerance, Where where = Where::current()) {
  const bool exact = back_end::HasExactFp8Sums();
  ExpectSameCurve(actual, expected, exact ? 1e-3 : 1.4e-2, exact ? exact_norm_tolerance : 8e-2,
                  where);
}

TEST_CASE(
    "Every recipe, and a mix of them, follows its emulation in PyTorch and reports every slot",
    "[unsanitized]") {
  const TempFolder folder;
  const json emulated = json::parse(ReadFile("tests/train/parity/even/recipes.json"));
  const size_t index = GENERATE_COPY(range(size_t{0}, emulated.size()));
  const json& config = emulated[index]["config"];
  CAPTURE(config.dump());
  train::Options options = Fp8Options("even", folder, config);
  options.steps = 3;
  options.fp8_stats = true;
  // The emulation rounds where the tiles do, and cuDNN's other roundings act like inexact sums.
  if (back_end::HasExactFp8Sums()) options.attention = "tiled";
  const Run run(options);
  // Sums differ in their order, so now and then a value rounds to another FP8 code.
  const auto follow = [&](std::vector<json> steps) {
    steps.resize(options.steps);
    ExpectSameFp8Curve(run.Lines(), steps, 1e-2);
  };
  follow(emulated[index]["steps"]);
  if (back_end::HasExactFp8Sums()) {
    CHECK_THROWS(follow(emulated[(index + 1) % emulated.size()]["steps"]));
    CHECK_THROWS(follow(FixtureSteps("even")));
  }
  const std::vector<json> slots = run.Lines("fp8.jsonl");
  CHECK(slots.size() == 3 * 3 * (config.contains("layers") ? 13 : 14));
  CHECK(std::ranges::all_of(slots, [](const json& slot) {
    return slot["amax"] > 0 && slot[slot["scale"].is_null() ? "scale_min" : "scale"] > 1;
  }));
}

// FP4 is emulated in BF16 on a GPU, so its sums are exact everywhere.
TEST_CASE("FP4, products in BF16 and phases follow their emulation in PyTorch") {
  const TempFolder folder;
  const json emulated = json::parse(ReadFile("tests/train/parity/even/mixes.json"));
  const size_t index = GENERATE_COPY(range(size_t{0}, emulated.size()));
  CAPTURE(emulated[index]["config"].dump());
  train::Options options = Fp8Options("even", folder, emulated[index]["config"]);
  options.steps = 9;
  options.lr = 0;
  options.ranks = 1;
  options.global_batch = 1;
  options.attention = "tiled";
  const std::vector<json> steps = Run(options).Lines();
  const auto agreeing = [&](const json& expected) {
    return std::ranges::count_if(steps, [&](const json& step) {
      const auto gap = [&](const char* key) {
        return std::abs(
            step[key].get<double>() / expected[step["step"].get<int>() - 1][key].get<double>() - 1);
      };
      return gap("loss") < 1e-4 && gap("grad_norm") < 1e-3;
    });
  };
  // Sums differ in their order, so about one sequence in thirty has an amax that rounds to another
  // BF16 value, and moves a scale. A phase has three steps, so each phase has one that agrees.
  CHECK(agreeing(emulated[index]["steps"]) >= 7);
  CHECK(agreeing(emulated[(index + 1) % emulated.size()]["steps"]) <= 1);
}

// A power of two leaves the significand alone, so blocks matter only to what underflows.
TEST_CASE("With powers of two and E4M3, all recipes agree on a step") {
  const TempFolder folder;
  const auto first_step = [&](std::string_view recipe, bool power_of_two) {
    train::Options options = Fp8Options(
        "even", folder, {{"recipe", recipe}, {"format", "e4m3"}, {"power_of_two", power_of_two}});
    options.steps = 1;
    return Run(options).Lines();
  };
  const std::vector<json> expected = first_step("current", true);
  for (const std::string_view recipe : {"rowwise", "blockwise", "mxfp8"}) {
    ExpectSameFp8Curve(first_step(recipe, true), expected, 2e-2);
  }
  if (back_end::HasExactFp8Sums()) {
    CHECK_THROWS(ExpectSameFp8Curve(first_step("current", false), expected, 2e-2));
  }
}

TEST_CASE("Under a mix of recipes too, only the first step allocates") {
  const TempFolder folder;
  train::Options options = Fp8Options("even", folder, Fp8Configs().back());
  options.global_batch = 3;
  options.seq_len = 13;
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    const int64_t allocations = rank.device().memory_stats().allocations;
    Must(trainer->Step(1));
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

}  // namespace
}  // namespace shard8::testing
