// The GPU's casts with a scale for each block. fp8/kernels.h gives their contracts.

#ifndef SHARD8_FP8_CUDA_BLOCKS_H_
#define SHARD8_FP8_CUDA_BLOCKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "fp8/kernels.h"

namespace shard8::fp8::gpu {

absl::Status CastVectors(Stream& stream, const CastArgs& args);
absl::Status SquareAmaxes(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                          uint32_t* amaxes);
absl::Status CastSquares(Stream& stream, const CastArgs& args, int64_t first);
absl::Status CastFp4(Stream& stream, const CastArgs& args);
absl::Status HadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax);

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_BLOCKS_H_
