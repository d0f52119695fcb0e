#include "models/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "models/input_file.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t begin = 0;  // In the file.
  int64_t bytes = 0;
};

using Index = std::map<std::string, StoredTensor>;

absl::Status Invalid(const InputFile& file, std::string_view tensor, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(file.name(), ": tensor \"", absl::CHexEscape(tensor), "\" ", problem));
}

absl::Status AddToIndex(const std::filesystem::path& path, Index& index) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  uint64_t header_bytes = 0;
  ABSL_RETURN_IF_ERROR(file->Read(0, sizeof(header_bytes), &header_bytes));
  const auto damaged = [&] {
    return absl::DataLossError(absl::StrCat(file->name(), " has no valid safetensors header"));
  };
  if (header_bytes > std::min<uint64_t>(kMaxHeaderBytes, file->size())) return damaged();
  std::string text(header_bytes, '\0');
  ABSL_RETURN_IF_ERROR(file->Read(sizeof(header_bytes), std::ssize(text), text.data()));
  const int64_t data_begin = std::ssize(text) + int64_t{sizeof(header_bytes)};
  const auto header = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return damaged();

  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor = {.file = file};
    std::pair<int64_t, int64_t> range;
    try {
      entry.at("dtype").get_to(tensor.dtype);
      entry.at("shape").get_to(tensor.shape);
      entry.at("data_offsets").get_to(range);
    } catch (const nlohmann::json::exception&) {
      return Invalid(*file, name, "lacks a valid dtype, shape or data_offsets");
    }
    if (range.first < 0 || range.second < range.first || range.second > file->size() - data_begin) {
      return Invalid(*file, name, "lies outside the file, which may be cut short");
    }
    tensor.begin = data_begin + range.first;
    tensor.bytes = range.second - range.first;
    if (const auto [other, added] = index.emplace(name, std::move(tensor)); !added) {
      return Invalid(*file, name, absl::StrCat("is also in ", other->second.file->name()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Index> ReadIndex(const std::filesystem::path& folder) {
  Index index;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::filesystem::path& path = entry->path();
    if (path.extension() != ".safetensors" || path.filename().string().starts_with('.')) continue;
    ABSL_RETURN_IF_ERROR(AddToIndex(path, index));
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + folder.string());
  if (!index.empty()) return index;
  return absl::NotFoundError(absl::StrCat(folder.string(), " has no weights in *.safetensors; ",
                                          "to start from random ones, name its config.json"));
}

float WidenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float WidenF16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  float value = std::ldexp(static_cast<float>(exponent == 0 ? fraction : fraction + 1024),
                           std::max(exponent, 1) - 25);
  if (exponent == 31) value = fraction == 0 ? std::numeric_limits<float>::infinity() : NAN;
  return (bits >> 15) != 0 ? -value : value;
}

absl::StatusOr<fsdp::Initializer> ReaderOf(const StoredTensor& tensor,
                                           const fsdp::ParamSpec& param) {
  const auto invalid = [&](const auto&... problem) {
    return Invalid(*tensor.file, param.name, absl::StrCat(problem...));
  };
  if (tensor.shape != param.shape) {
    return invalid("has shape [", absl::StrJoin(tensor.shape, ", "), "], but the config needs [",
                   absl::StrJoin(param.shape, ", "), "]");
  }
  if (tensor.dtype != "F32" && tensor.dtype != "BF16" && tensor.dtype != "F16") {
    return invalid("is ", absl::CHexEscape(tensor.dtype), ", not F32, BF16 or F16");
  }
  const int64_t width = tensor.dtype == "F32" ? 4 : 2;
  int64_t bytes = width;
  for (const int64_t size : param.shape) bytes *= size;
  if (bytes != tensor.bytes) return invalid("has ", tensor.bytes, " bytes instead of ", bytes);

  return [tensor, width](int64_t offset, absl::Span<float> values) -> absl::Status {
    const int64_t begin = tensor.begin + offset * width;
    if (width == 4) return tensor.file->Read(begin, std::ssize(values) * width, values.data());
    std::vector<uint16_t> halves(values.size());
    ABSL_RETURN_IF_ERROR(tensor.file->Read(begin, std::ssize(values) * width, halves.data()));
    std::ranges::transform(halves, values.begin(), tensor.dtype == "F16" ? WidenF16 : WidenBf16);
    return absl::OkStatus();
  };
}

}  // namespace

absl::Status InitializeFromSafetensors(const std::filesystem::path& folder,
                                       std::vector<fsdp::UnitSpec>& units) {
  ABSL_ASSIGN_OR_RETURN(Index index, ReadIndex(folder));
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      const auto tensor = index.extract(param.name);
      if (tensor.empty()) {
        return absl::NotFoundError(
            absl::StrCat(folder.string(), " has no tensor \"", param.name, "\""));
      }
      ABSL_ASSIGN_OR_RETURN(param.init, ReaderOf(tensor.mapped(), param));
    }
  }
  for (const auto& [name, tensor] : index) {
    // Older exports store this table, which follows from the config.
    if (name.ends_with("rotary_emb.inv_freq")) continue;
    return Invalid(*tensor.file, name, "is no parameter of the model in the config");
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
