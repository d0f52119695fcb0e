// GPUs other than the H100, which only the simulation can stand in for.

#include <string>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/cuda/bare_product.h"
#include "tests/cuda/contracts.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fp8/lab.h"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

TEST_CASE("The table of cuBLASLt's contracts depends on the compute capability") {
  const auto [major, minor] = GENERATE(std::pair(8, 9), std::pair(10, 0), std::pair(12, 0));
  sim::SetCapability(major, minor);
  CheckCublasLtContracts();
  const Bench bench;
  CHECK(BareProduct(bench.stream(), {.transpose_a = false}).Run() == (major == 10));
}

TEST_CASE("A GPU that lacks a scale mode refuses it at set-up, and runs it emulated") {
  const auto [major, minor] = GENERATE(std::pair(8, 9), std::pair(9, 0), std::pair(10, 0));
  sim::SetCapability(major, minor);
  const TempFolder folder;
  Bench bench;
  for (const fp8::Scaling scaling : kScalings) {
    CAPTURE(major, Name(scaling));
    const bool native = scaling == fp8::Scaling::kDelayed || scaling == fp8::Scaling::kCurrent ||
                        (major == 9 && scaling != fp8::Scaling::kMxfp8);
    const absl::Status status = fp8::Scaler::Create(bench.stream(), {{"w", {scaling}}}).status();
    CHECK(status.ok() == native);
    if (native) continue;
    ExpectError(status, {Name(scaling), "emulate"});
    train::Options options =
        Fp8Options("even", folder, {{"recipe", Name(scaling)}, {"emulate", false}});
    ExpectError(Run(options).status(), {"no native product", "\"emulate\": true in --fp8_config"});
    if (major != 8) continue;
    options = Fp8Options("even", folder, {{"recipe", Name(scaling)}, {"emulate", true}});
    options.steps = 1;
    options.global_batch = options.microbatch_size;
    const Run run(options);
    Must(run.status());
    CHECK(run.Record()["fp8"]["emulate"] == true);
  }
}

}  // namespace
}  // namespace shard8::testing
