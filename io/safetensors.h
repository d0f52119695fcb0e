// The safetensors format: the length of a JSON header in 8 bytes, that header, then tensors' bytes.

#ifndef SHARD8_IO_SAFETENSORS_H_
#define SHARD8_IO_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device/dtype.h"
#include "io/input_file.h"

namespace shard8::io {

struct StoredTensor {
  std::string dtype;  // As in "BF16".
  std::vector<int64_t> shape;
  int64_t begin = 0;  // In the file.
  int64_t bytes = 0;
};

struct SafetensorsHeader {
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;  // Only writing uses it.
  uint32_t crc32c = 0;  // Of all that comes before the tensors. Only reading sets it.
};

// Checks that the tensors' sizes match their shapes, and that they fill the file exactly. A file
// that breaks the format is a `kDataLoss` error that names it.
// The metadata goes to `on_metadata`, and is not kept.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(
    const InputFile& file,
    absl::FunctionRef<void(std::string_view key, std::string_view value)> on_metadata =
        [](std::string_view, std::string_view) {});

// Sets each tensor's `begin` and `bytes` from its type and shape, aligned to its elements. Returns
// what the file starts with.
absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header);

std::string StoredName(DType dtype);

// Bytes per element, or 0 for a name that is no such type.
int64_t WidthOf(std::string_view dtype);

// Nothing for an unknown type, more than 64 sizes or more than 2^56 bytes.
std::optional<int64_t> BytesOf(std::string_view dtype, absl::Span<const int64_t> shape);

// Whether these FP32 values hold no infinity and no NaN.
bool AreFinite(std::string_view floats);

// As in "F32 [2, 3]".
std::string Describe(std::string_view dtype, absl::Span<const int64_t> shape);

}  // namespace shard8::io

#endif  // SHARD8_IO_SAFETENSORS_H_
