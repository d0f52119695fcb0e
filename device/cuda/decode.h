#ifndef SHARD8_DEVICE_CUDA_DECODE_H_
#define SHARD8_DEVICE_CUDA_DECODE_H_

#include "absl/status/status.h"
#include "device/stream.h"

namespace shard8::cuda {

// Writes each byte's value times its scale to `to`, as BF16. `from` is an operand that has passed
// `CheckMatmul`.
absl::Status Decode(Stream& stream, const Matrix& from, Scales scales, View to);

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_DECODE_H_
