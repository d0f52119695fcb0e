// Reading slices of one stored weight as FP32.

#ifndef SHARD8_MODELS_HUGGING_FACE_WEIGHT_READER_H_
#define SHARD8_MODELS_HUGGING_FACE_WEIGHT_READER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "fsdp/spec.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "models/hugging_face/quantization.h"

namespace shard8::models {

struct FileTensor {
  std::string name;
  std::shared_ptr<const io::InputFile> file;
  io::StoredTensor tensor;
};

struct StoredWeight {
  FileTensor values;
  std::optional<FileTensor> scales;
};

template <typename... Parts>
absl::Status BadTensor(std::string_view file, std::string_view tensor, const Parts&... problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(file, ": tensor ", io::Quoted(tensor), " ", problem...));
}

// Checks the types and shapes against those of the config. The result reads only the elements that
// it is asked for, with their rows of scales, and refuses a value that is not finite.
absl::StatusOr<fsdp::Initializer> ReaderOf(const StoredWeight& weight,
                                           const std::vector<int64_t>& shape,
                                           const std::optional<Quantization>& quantization);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_WEIGHT_READER_H_
