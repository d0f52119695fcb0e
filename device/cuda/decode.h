#ifndef SHARD8_DEVICE_CUDA_DECODE_H_
#define SHARD8_DEVICE_CUDA_DECODE_H_

#include "absl/status/status.h"
#include "device/stream.h"

namespace shard8::cuda {

// Writes each value times its block's scale to `to`, as BF16. `from` is an operand that has passed
// `CheckMatmul`.
absl::Status Decode(Stream& stream, const Matrix& from, Scales scales, View to);

// For a product in `ScaleMode::kVector16`, writes two floats: what its sums are multiplied by, and
// what its addend is.
absl::Status WriteFactors(Stream& stream, const MatmulArgs& args, float* factors);

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_DECODE_H_
