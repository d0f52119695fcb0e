#include "tools/gpu_check/benchmarks.h"

#include <cstdint>
#include <string>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "models/hugging_face/config.h"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

// The times mean nothing here. This shows only that the code will run when it meets a GPU.
TEST_CASE("The GPU benchmarks run to their end") {
  nlohmann::json figures;
  gpu_check::RunBenchmarks(
      {.side = 32,
       .repeats = 1,
       .llama = Must(models::ReadConfig(FixtureOptions("even").model + "/config.json")),
       .seq_len = 8,
       .microbatch_size = 1,
       .long_attention = {1, 16, 2, 1, 12}},
      [&](const std::string& /*text*/, const nlohmann::json& more) { figures.update(more); });
  CHECK(figures["cast_over_copy"] > 0);
  for (const char* name : {"llama_fp8_over_bf16", "llama_fp8_head_tokens_per_s", "loss_over_copy",
                           "swiglu_backward_over_copy", "attention_cudnn_over_tiles"}) {
    CHECK(figures[name] > 0);
  }
  CHECK(figures["llama_attention"] == "cudnn");
  // A shape that cuDNN refuses does not end the benchmarks.
  CHECK(figures.contains("long_attention_cudnn_error"));
}

TEST_CASE("The 7B benchmark says so if the GPU is too small for it") {
  nlohmann::json figures;
  CHECK_FALSE(gpu_check::MeasureLargeLlama(
      {}, [&](const std::string& /*text*/, const nlohmann::json& more) { figures.update(more); }));
  CHECK(figures["7b_parameters"] == 7'615'487'488);
  CHECK(figures["7b_tokens_per_step"] == 4 * 8 * 1024);
  CHECK(figures["7b_narrow_skipped"].get<std::string>().find("needs 68.") != std::string::npos);
  CHECK(figures.contains("7b_offload_skipped"));
}

TEST_CASE("The benchmarks' Llama shrinks to fit the GPU, in its microbatch first") {
  const auto fit = [](int64_t gibibytes) {
    const gpu_check::Sizes sizes = gpu_check::FitToMemory({}, gibibytes << 30);
    return std::pair(sizes.microbatch_size, sizes.llama.num_hidden_layers);
  };
  CHECK(fit(78) == std::pair<int64_t, int64_t>(16, 28));
  CHECK(fit(46).first < 16);
  CHECK(fit(46).second == 28);
  CHECK(fit(12).second < 14);
  CHECK_THROWS(fit(1));
}

}  // namespace
}  // namespace shard8::testing
