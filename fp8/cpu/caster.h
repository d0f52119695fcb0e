// What every FP8 cast on a CPU comes down to: rectangles of the source whose scales are known.

#ifndef SHARD8_FP8_CPU_CASTER_H_
#define SHARD8_FP8_CPU_CASTER_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "device/cpu/workers.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {

// The scales of a rectangle, whose rows consist of blocks of 2^`block_shift` columns. The defaults
// give it one scale, which may be any float. Several scales must be positive and finite, except
// that MXFP8's is NaN for a block with a NaN. Such a block must lie wholly in the rectangle.
struct PartScales {
  // MXFP8's block is the narrowest, apart from single columns, whose scales all rows share.
  static constexpr int64_t kMinBlock = 32;

  const float* At(int64_t row, int64_t col) const {
    return data + row * row_step + (col >> block_shift) * block_step;
  }

  const float* data = nullptr;
  int64_t row_step = 0;
  int64_t block_step = 0;
  int block_shift = 62;
};

struct CastPart {
  int64_t first = 0;  // Its corner's index in the source, whose rows are as long as the tensor's.
  int64_t rows = 1;
  int64_t cols = 0;
  PartScales scales;
  uint8_t* to = nullptr;
  int64_t to_stride = 0;
  // The source and the bytes are prefetched this many elements further on. The processor's own
  // prefetcher stops at the end of a page.
  int64_t ahead = 2048;
};

// Adds the part's amax and statistics to `seen`.
void CastOnCpu(const CastArgs& args, const CastPart& part, TensorState& seen);

// Cuts [0, count) among the stream's threads, and adds what each has seen to the tensor's state.
void CastInParallel(Stream& stream, const CastArgs& args, int64_t count, int64_t grain,
                    absl::FunctionRef<void(cpu::Range, TensorState& seen)> work);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_CPU_CASTER_H_
