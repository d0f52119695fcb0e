#ifndef SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
#define SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_

#include <cstdint>
#include <ostream>

#include "models/llama_config.h"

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

// Measures the first GPU. Throws on a failure.
void RunBenchmarks(const Sizes& sizes, std::ostream& out);

}  // namespace shard8::gpu_check

#endif  // SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
