#include "tools/gpu_check/benchmarks.h"

#include <sstream>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

// The times mean nothing here. This shows only that the code will run when it meets a GPU.
TEST_CASE("The GPU benchmarks run to their end") {
  std::ostringstream out;
  gpu_check::RunBenchmarks(
      {.side = 32,
       .repeats = 1,
       .llama = Must(models::ReadConfig(FixtureOptions("even").model + "/config.json")),
       .seq_len = 8,
       .microbatch_size = 1},
      out);
  CHECK(absl::StrContains(out.str(), "Simulated GPU"));
  CHECK(absl::StrContains(out.str(), "FP8 over BF16"));
}

}  // namespace
}  // namespace shard8::testing
