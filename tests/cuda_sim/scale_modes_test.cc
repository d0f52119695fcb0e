// GPUs other than the H100, which only the simulation can stand in for.

#include <string>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/cuda/bare_product.h"
#include "tests/cuda/contracts.h"
#include "tests/cuda_sim/sim.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/quantized.h"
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
  for (size_t index = 0; index < fp8::kScalingNames.size(); ++index) {
    const auto scaling = static_cast<fp8::Scaling>(index);
    CAPTURE(major, Name(scaling));
    const bool native = scaling == fp8::Scaling::kDelayed || scaling == fp8::Scaling::kCurrent ||
                        (major == 9 && scaling < fp8::Scaling::kMxfp8) ||
                        (major == 10 && scaling == fp8::Scaling::kMxfp8);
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

TEST_CASE("On Blackwell, mxfp8 gives cuBLASLt its own scales, and agrees with emulation") {
  sim::SetCapability(GENERATE(10, 12), 0);
  Bench bench;
  // The three products sum 160, 64 and 144 terms. The last has a partial block, and is decoded.
  const Floats x = Uneven(131, 160, 1), w = Uneven(64, 160, 2), dy = Uneven(131, 64, 3);
  const auto multiply = [&](bool emulate) {
    const int64_t before = sim::ThreadCounts().launches;
    Products products =
        Multiply(bench, {.scaling = fp8::Scaling::kMxfp8, .emulate = emulate}, 131, x, w, dy);
    return std::pair(std::move(products), sim::ThreadCounts().launches - before);
  };
  const auto [emulated, emulated_launches] = multiply(true);
  const auto [native, native_launches] = multiply(false);
  CHECK(emulated_launches - native_launches == 2 * 2);  // A decode of each operand.
  ExpectClose(native.y, emulated.y, 1e-6);
  ExpectClose(native.dx, emulated.dx, 1e-6);
  ExpectEqual(native.dw, emulated.dw);

  const TempFolder folder;
  const auto run = [&](bool emulate) {
    train::Options options =
        Fp8Options("even", folder, {{"recipe", "mxfp8"}, {"emulate", emulate}});
    options.steps = 1;
    options.seq_len = 32;
    return Run(options).Lines();
  };
  ExpectSameCurve(run(false), run(true), 1e-4, 1e-3);
}

}  // namespace
}  // namespace shard8::testing
