#ifndef SHARD8_MODELS_HUGGING_FACE_WEIGHT_WRITER_H_
#define SHARD8_MODELS_HUGGING_FACE_WEIGHT_WRITER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/device.h"
#include "io/output_file.h"
#include "io/safetensors.h"

namespace shard8::models {

// Not thread-safe. It borrows all that it is given.
//
// Writes FP32 weights to a safetensors file, in the types that its header gives them: F32, BF16, or
// F8_E4M3 with a scale for each block of `kExportBlock` squared.
class WeightWriter {
 public:
  // `workspace` is FP32 device memory, which `Write` overwrites. FP8 needs at least a block of it.
  WeightWriter(Stream& stream, View workspace, const io::SafetensorsHeader& header,
               io::OutputFile& file)
      : stream_(stream), workspace_(workspace), header_(header), file_(file) {}

  // Takes a weight's elements from `offset` on, in host memory that it may overwrite. For FP8 they
  // are whole rows of blocks. A value that is not finite is an error, and unless the type is F32,
  // so is one that overflows BF16: servers compute in BF16 also with FP8 weights.
  absl::Status Write(const std::string& name, int64_t offset, absl::Span<float> values);

 private:
  absl::Status WriteE4M3(int64_t begin, absl::Span<const float> values);

  Stream& stream_;
  const View workspace_;
  const io::SafetensorsHeader& header_;
  io::OutputFile& file_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_WEIGHT_WRITER_H_
