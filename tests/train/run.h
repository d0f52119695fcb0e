#ifndef SHARD8_TESTS_TRAIN_RUN_H_
#define SHARD8_TESTS_TRAIN_RUN_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "nlohmann/json.hpp"
#include "tests/support/files.h"
#include "tools/train/options/options.h"

namespace shard8::testing {

// The flags with which PyTorch trained a model of tests/train/parity, and what it got. A slow
// back end gets only the first steps.
train::Options FixtureOptions(std::string_view name, std::string_view run = "expected");
std::vector<nlohmann::json> FixtureSteps(std::string_view name, std::string_view run = "expected");

// The run "chat" or "lora" of that model. For "qwen2", both are on the conversations there.
train::Options FineTuningOptions(std::string_view name, std::string_view run);

// `FixtureOptions` in FP8, with this --fp8_config in `folder`. On a GPU, mxfp8 and FP4 are emulated
// unless it says.
train::Options Fp8Options(std::string_view name, const TempFolder& folder, nlohmann::json config);

// Changes the recipe at steps 2, 3, 4 and 6, and has each product in BF16 somewhere.
nlohmann::json PhasedConfig();
// Each recipe, then that, and last a mix of recipes and options that differs between blocks.
std::vector<nlohmann::json> Fp8Configs();

// Each of the optimizer's flags alone, and then in combinations.
std::vector<train::OptimizerOptions> OptimizerModes(const train::OptimizerOptions& base);

// A schedule in which rank 0 holds the first and the last stage.
inline constexpr std::string_view kVee =
    "0F0,0F1,3F0,3I0,3F1,3B1,3W0,0B0,0I1,0W1\n"
    "1F0,2F0,1F1,2F1,2I0,1I0,2B1,1B1,2W0,1W0\n";

// A finished call of the trainer. Unless the options name a folder, it has one of its own.
class Run {
 public:
  explicit Run(train::Options options);

  const absl::Status& status() const { return status_; }
  const std::string& console() const { return console_; }
  nlohmann::json Record() const;
  std::vector<nlohmann::json> Lines(std::string_view file = "metrics.jsonl") const;

 private:
  TempFolder folder_;
  std::filesystem::path out_;
  absl::Status status_;
  std::string console_;
};

// All of metrics.jsonl but what the clock decides.
std::vector<nlohmann::json> CurveOf(const Run& run);

// The loss that --eval_only prints for these options.
double EvaluatedLoss(train::Options options);

// The steps of the checkpoints in a run's folder.
std::vector<int64_t> CheckpointsIn(const TempFolder& out);

// The console's output holds all of these.
void ExpectSaid(const Run& run, std::initializer_list<std::string_view> parts,
                Where where = Where::current());

// Loss and gradient norm are each within their relative tolerance at every step.
void ExpectSameCurve(const std::vector<nlohmann::json>& actual,
                     const std::vector<nlohmann::json>& expected, double loss_tolerance,
                     double norm_tolerance, Where where = Where::current());

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_TRAIN_RUN_H_
