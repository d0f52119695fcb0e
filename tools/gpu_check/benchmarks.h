#ifndef SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
#define SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "models/llama_config.h"
#include "nlohmann/json.hpp"

namespace shard8::gpu_check {

struct Sizes {
  int64_t side = 8192;  // Of the square matrices.
  int repeats = 20;
  // 1.1 billion parameters.
  models::LlamaConfig llama = {.vocab_size = 32000,
                               .hidden_size = 2048,
                               .intermediate_size = 5632,
                               .num_hidden_layers = 22,
                               .num_attention_heads = 32,
                               .num_key_value_heads = 4,
                               .head_dim = 64};
  int64_t seq_len = 1024;
  int64_t microbatch_size = 8;
};

// Takes each result as a line for people, and as an object of named figures.
using Report = absl::FunctionRef<void(const std::string&, const nlohmann::json&)>;

// Halves the microbatch, and then the layers, until the Llama trains in this much memory.
Sizes FitToMemory(Sizes sizes, int64_t free_bytes);

// Measures the first GPU. Both functions throw on a failure.
void RunBenchmarks(const Sizes& wanted, Report report);

}  // namespace shard8::gpu_check

#endif  // SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
