// The choice between cuDNN and the tiles, when cuDNN refuses or is wrong.

#include <functional>
#include <string>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "models/fused_attention.h"
#include "models/shared_rows.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/run_plan.h"

namespace shard8::testing {
namespace {

train::Options OneBf16Step(const std::string& attention) {
  train::Options options = FixtureOptions("even");
  options.precision = "bf16";
  options.attention = attention;
  options.steps = 1;
  options.seq_len = 6;
  options.global_batch = 2 * options.microbatch_size;
  return options;
}

TEST_CASE("The simulated cuDNN refuses the layouts that the real one takes without a check") {
  using models::cudnn::Description;
  const Bench bench;
  const models::AttentionShape shape = {2, 5, 4, 2, 16};
  const models::Qkv in = QkvRows(shape, /*joined=*/true).AsQkv({.dtype = DType::kBF16}, 10);
  const auto build = [&](const std::function<void(Description&)>& change) {
    Description description = DescribeAttention(shape, in, /*backward=*/true, false);
    change(description);
    return models::cudnn::Build(description, bench.device()).status();
  };
  Must(build([](Description&) {}));
  ExpectError(build([](Description& of) { of.k.strides[2] += 1; }), {"aligned"});
  ExpectError(build([](Description& of) { of.q.strides[2] = 32; }), {"overlap"});
  ExpectError(build([](Description& of) { of.v.dtype = DType::kF32; }), {"BF16"});
  ExpectError(build([](Description& of) { of.log_sums.strides[1] = 8; }), {"statistics"});
  ExpectError(build([](Description& of) { of.k.sizes[1] = of.v.sizes[1] = 3; }), {"divide"});
}

TEST_CASE("A run records which attention ran") {
  for (const auto& [flag, precision, ran] : {std::tuple("auto", "bf16", "cudnn"),
                                             {"auto", "fp32", "tiled"},
                                             {"tiled", "bf16", "tiled"},
                                             {"cudnn", "fp8", "cudnn"}}) {
    train::Options options = OneBf16Step(flag);
    options.precision = precision;
    const Run run(options);
    Must(run.status());
    CHECK(run.Record()["attention"] == ran);
    CHECK(run.Record()["options"]["attention"] == flag);
    CHECK(!absl::StrContains(run.console(), "Warning"));
  }
}

TEST_CASE("If cuDNN refuses or differs on any rank, all ranks say so and use the tiles") {
  using enum sim::CudnnFault;
  const auto [fault, gpu, reason] = GENERATE(table<sim::CudnnFault, int, const char*>(
      {{kRefusal, 0, "cuDNN: no valid engine"},
       {kWrongOutput, 0, "cuDNN's output differs"},
       {kWrongGradient, 0, "cuDNN's gradient of the values differs"},
       {kWrongOutput, 1, "whether cuDNN works"}}));
  sim::SetCudnnFault(fault, gpu);
  const Run run(OneBf16Step("auto"));
  ExpectSaid(run, {"Warning: attention runs in tiles", reason});
  CHECK(run.Record()["attention"] == "tiled");
  ExpectSameCurve(run.Lines(), Run(OneBf16Step("tiled")).Lines(), 0, 0);
}

TEST_CASE("A run that has memory only for the tiles uses them, unless it asks for cuDNN") {
  train::Options options = OneBf16Step("tiled");
  sim::LimitFreeMemory(Must(train::PlanRun(options)).memory_bytes());
  options.attention = "auto";
  const Run run(options);
  Must(run.status());
  ExpectSaid(run, {"attention runs in tiles", "with cuDNN, the run would be out of memory"});
  options.attention = "cudnn";
  ExpectError(Run(options).status(), {"out of memory"});
}

TEST_CASE("A run that asks for cuDNN by name does not fall back") {
  train::Options options = OneBf16Step("cudnn");
  options.precision = "fp32";
  ExpectError(Run(options).status(), {"--attention=cudnn needs", "--precision=bf16 or fp8"});
  options.precision = "bf16";
  options.model = FixtureOptions("odd").model;
  ExpectError(Run(options).status(), {"a head size that is a multiple of 8"});
  sim::SetCudnnFault(sim::CudnnFault::kRefusal, 1);
  ExpectError(Run(OneBf16Step("cudnn")).status(), {"cuDNN"});
}

}  // namespace
}  // namespace shard8::testing
