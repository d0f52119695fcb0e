// The benchmarks' program on one simulated GPU, at sizes that it can bear.

#include "tests/cuda_sim/sim.h"
#include "tools/gpu_check/command_line.h"

int main(int argc, char** argv) {
  shard8::sim::Reset(0, /*gpus=*/1);
  const shard8::models::LlamaConfig llama = {.vocab_size = 128,
                                             .hidden_size = 32,
                                             .intermediate_size = 48,
                                             .num_hidden_layers = 2,
                                             .num_attention_heads = 2,
                                             .num_key_value_heads = 1,
                                             .head_dim = 16,
                                             .tie_word_embeddings = true};
  return shard8::gpu_check::Main(argc, argv,
                                 {.side = 32,
                                  .repeats = 1,
                                  .llama = llama,
                                  .seq_len = 16,
                                  .microbatch_size = 1,
                                  .long_attention = {1, 32, 2, 1, 8},
                                  .large = llama});
}
