// A Xeon's matrix unit, which shard8 reaches through oneDNN.

#ifndef SHARD8_DEVICE_CPU_AMX_H_
#define SHARD8_DEVICE_CPU_AMX_H_

#include <cstdint>

#include "absl/status/status.h"

namespace shard8::cpu {

// sums = a x b. Each word of `a` and `b` holds two BF16 terms that follow each other in the inner
// dimension.
struct PairProduct {
  // An AMX tile has 16 rows of 16 words, and kernels work on two tiles' rows at once.
  static constexpr int64_t kRowMultiple = 32;
  static constexpr int64_t kWordMultiple = 16;

  int64_t rows = 0;
  int64_t cols = 0;  // Whole panels.
  int64_t words = 0;
  int64_t panel_cols = 0;   // 64 under AVX-512.
  const void* a = nullptr;  // Rows that are `GemmScratch::kStripStride` words apart.
  const void* b = nullptr;  // [cols / panel_cols, words, panel_cols]
  float* sums = nullptr;    // [rows, cols]
};

// Thread-safe, and works on the calling thread. The order of its sums depends only on the sizes.
using PairMultiplier = absl::Status (*)(const PairProduct&);

// Null unless the build has oneDNN, the processor has AMX, and the system lets this process use it.
PairMultiplier FindAmx();

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_AMX_H_
