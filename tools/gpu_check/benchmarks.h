#ifndef SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
#define SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "models/kernels.h"
#include "models/llama_config.h"
#include "nlohmann/json.hpp"

namespace shard8::gpu_check {

struct Sizes {
  int64_t side = 8192;  // Of the square matrices.
  int repeats = 20;
  // 1.5 billion parameters.
  models::LlamaConfig llama = {.vocab_size = 151936,
                               .hidden_size = 1536,
                               .intermediate_size = 8960,
                               .num_hidden_layers = 28,
                               .num_attention_heads = 12,
                               .num_key_value_heads = 2,
                               .head_dim = 128,
                               .tie_word_embeddings = true};
  int64_t seq_len = 1024;
  int64_t microbatch_size = 16;
  // Attention is also timed at the shape of an 8B model with one long sequence.
  models::AttentionShape long_attention = {1, 8192, 32, 8, 128};
  // 7.6 billion parameters. It trains on half the microbatch, with recomputation.
  models::LlamaConfig large = {.vocab_size = 152064,
                               .hidden_size = 3584,
                               .intermediate_size = 18944,
                               .num_hidden_layers = 28,
                               .num_attention_heads = 28,
                               .num_key_value_heads = 4,
                               .head_dim = 128};
};

// Takes each result as a line for people, and as an object of named figures.
using Report = absl::FunctionRef<void(const std::string&, const nlohmann::json&)>;

// Halves the microbatch, and then the layers, until the Llama trains in this much memory.
Sizes FitToMemory(Sizes sizes, int64_t free_bytes);

// Measures the first GPU. All functions here throw on a failure.
void RunBenchmarks(const Sizes& wanted, Report report);

// Trains the large Llama in FP8 with narrow masters and state, and then with offload. It passes
// over a way for which the machine has too little memory, and returns whether it could try either.
bool MeasureLargeLlama(const Sizes& sizes, Report report);

// The parts of `RunBenchmarks`, other than the Llama.
void MeasureLinearLayer(const Sizes& sizes, Report report);
void MeasureFusedKernels(const Sizes& sizes, Report report);
void MeasureAttention(const Sizes& sizes, Report report);

}  // namespace shard8::gpu_check

#endif  // SHARD8_TOOLS_GPU_CHECK_BENCHMARKS_H_
