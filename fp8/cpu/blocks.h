// The CPU's casts with a scale for each block. fp8/kernels.h gives their contracts.

#ifndef SHARD8_FP8_CPU_BLOCKS_H_
#define SHARD8_FP8_CPU_BLOCKS_H_

#include <cstdint>

#include "fp8/kernels.h"

namespace shard8::fp8 {

void CastVectorsOnCpu(Stream& stream, const CastArgs& args);
void SquareAmaxesOnCpu(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                       uint32_t* amaxes);
void CastSquaresOnCpu(Stream& stream, const CastArgs& args, int64_t first);
void CastFp4OnCpu(Stream& stream, const CastArgs& args);
void HadamardAmaxOnCpu(Stream& stream, const CastArgs& args, uint32_t* amax);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_CPU_BLOCKS_H_
