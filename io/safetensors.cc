#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/view.h"
#include "io/json.h"
#include "nlohmann/json.hpp"

namespace shard8::io {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kPeekBytes = 64;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kMaxTensorBytes = int64_t{1} << 56;
constexpr size_t kMaxRank = 64;
constexpr std::string_view kMetadata = "__metadata__";

constexpr auto kWidths = std::to_array<std::pair<std::string_view, int64_t>>({{"F32", 4},
                                                                              {"BF16", 2},
                                                                              {"F16", 2},
                                                                              {"F64", 8},
                                                                              {"F8_E4M3", 1},
                                                                              {"F8_E5M2", 1},
                                                                              {"F8_E8M0", 1},
                                                                              {"BOOL", 1},
                                                                              {"U8", 1},
                                                                              {"I8", 1},
                                                                              {"U16", 2},
                                                                              {"I16", 2},
                                                                              {"U32", 4},
                                                                              {"I32", 4},
                                                                              {"U64", 8},
                                                                              {"I64", 8},
                                                                              {"C64", 8}});

template <typename... Parts>
absl::Status Damaged(const InputFile& file, const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(file.name(), parts...));
}

// With the length in front.
absl::StatusOr<std::string> ReadStart(const InputFile& file) {
  std::string start(std::min(file.size(), kPeekBytes), '\0');
  ABSL_RETURN_IF_ERROR(file.Read(0, std::ssize(start), start.data()));
  ABSL_RETURN_IF_ERROR(RefuseLfsPointer(file.name(), start));
  uint64_t length = 0;
  ABSL_RETURN_IF_ERROR(file.Read(0, kLengthBytes, &length));
  if (length > kMaxHeaderBytes) {
    return Damaged(file, " is no safetensors file, or its header of ", length,
                   " bytes is over the limit of 100 MB");
  }
  const int64_t bytes = kLengthBytes + static_cast<int64_t>(length);
  if (bytes > file.size()) return Damaged(file, " is cut short within its header");
  start.resize(bytes);
  ABSL_RETURN_IF_ERROR(file.Read(0, bytes, start.data()));
  return start;
}

absl::StatusOr<StoredTensor> ToTensor(const InputFile& file, std::string_view name,
                                      const json& entry, int64_t data_begin) {
  const auto damaged = [&](const auto&... problem) {
    return Damaged(file, ": tensor ", Quoted(name), " ", problem...);
  };
  const json& dtype = Member(entry, "dtype");
  const auto shape = ToCounts(Member(entry, "shape"));
  const auto range = ToCounts(Member(entry, "data_offsets"));
  if (!dtype.is_string() || !shape || !range || range->size() != 2) {
    return damaged("lacks a valid dtype, shape or data_offsets");
  }
  StoredTensor tensor = {dtype.get<std::string>(), *shape, data_begin + range->front(),
                         range->back() - range->front()};
  if (WidthOf(tensor.dtype) == 0) return damaged("has the unknown type ", Quoted(tensor.dtype));
  const std::optional<int64_t> bytes = BytesOf(tensor.dtype, tensor.shape);
  if (!bytes.has_value()) return damaged("has an impossibly large shape");
  if (tensor.bytes != *bytes) return damaged("has ", tensor.bytes, " bytes instead of ", *bytes);
  if (range->back() > file.size() - data_begin) {
    return damaged("lies outside the file, which may be cut short");
  }
  return tensor;
}

absl::Status CheckFilled(const InputFile& file, const SafetensorsHeader& header, int64_t begin) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> places;
  places.reserve(header.tensors.size());
  for (const auto& [name, tensor] : header.tensors) {
    places.emplace_back(tensor.begin, tensor.bytes, name);
  }
  std::ranges::sort(places);
  int64_t end = begin;
  for (const auto& [place, bytes, name] : places) {
    if (place != end) {
      return Damaged(file, ": tensor ", Quoted(name),
                     place < end ? " overlaps another" : " follows a gap");
    }
    end += bytes;
  }
  if (end == file.size()) return absl::OkStatus();
  return Damaged(file, " has ", file.size() - end, " bytes that belong to no tensor");
}

}  // namespace

std::string StoredName(DType dtype) {
  if (dtype == DType::kF32) return "F32";
  if (dtype == DType::kF16) return "F16";
  return absl::StrCat(IsFp8(dtype) ? "F8_" : "", absl::AsciiStrToUpper(Name(dtype)));
}

int64_t WidthOf(std::string_view dtype) {
  for (const auto& [name, width] : kWidths) {
    if (name == dtype) return width;
  }
  return 0;
}

std::optional<int64_t> BytesOf(std::string_view dtype, absl::Span<const int64_t> shape) {
  int64_t bytes = WidthOf(dtype);
  if (bytes == 0 || shape.size() > kMaxRank) return std::nullopt;
  for (const int64_t size : shape) {
    if (size < 0 || (bytes > 0 && size > kMaxTensorBytes / bytes)) return std::nullopt;
    bytes *= size;
  }
  return bytes;
}

bool AreFinite(std::string_view floats) {
  constexpr uint32_t kExponent = 0x7F800000;
  bool finite = true;
  for (size_t i = 0; i < floats.size(); i += sizeof(uint32_t)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &floats[i], sizeof(bits));
    finite &= (bits & kExponent) != kExponent;
  }
  return finite;
}

std::string Describe(std::string_view dtype, absl::Span<const int64_t> shape) {
  return absl::StrCat(dtype, " [", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(
    const InputFile& file,
    absl::FunctionRef<void(std::string_view key, std::string_view value)> on_metadata) {
  ABSL_ASSIGN_OR_RETURN(const std::string start, ReadStart(file));
  SafetensorsHeader header = {.crc32c = static_cast<uint32_t>(absl::ComputeCrc32c(start))};
  absl::Status status;
  const auto take = [&](std::optional<std::string_view> within, const std::string& key,
                        const json& value) {
    if (within == kMetadata && value.is_string()) on_metadata(key, value.get<std::string>());
    if (within.has_value() || key == kMetadata) return within == kMetadata;
    absl::StatusOr<StoredTensor> tensor = ToTensor(file, key, value, std::ssize(start));
    status.Update(tensor.status());
    if (tensor.ok()) header.tensors[key] = *std::move(tensor);
    return true;
  };
  ABSL_RETURN_IF_ERROR(ParseJsonObject(std::string_view{start}.substr(kLengthBytes),
                                       absl::StrCat(file.name(), ": its safetensors header"), take)
                           .status());
  ABSL_RETURN_IF_ERROR(status);
  ABSL_RETURN_IF_ERROR(CheckFilled(file, header, std::ssize(start)));
  return header;
}

absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header) {
  for (auto& [name, tensor] : header.tensors) {
    const std::optional<int64_t> bytes = BytesOf(tensor.dtype, tensor.shape);
    if (!bytes.has_value() || name == kMetadata) {
      return absl::InvalidArgumentError(absl::StrCat("safetensors cannot hold ", Quoted(name), ", ",
                                                     Describe(tensor.dtype, tensor.shape)));
    }
    tensor.bytes = *bytes;
  }
  // The format allows no padding between tensors, so the widest come first.
  int64_t end = 0;
  for (const int64_t width : {8, 4, 2, 1}) {
    for (auto& [name, tensor] : header.tensors) {
      if (WidthOf(tensor.dtype) != width) continue;
      tensor.begin = std::exchange(end, end + tensor.bytes);
    }
  }
  std::string text = absl::StrCat("{\"", kMetadata, "\":{");
  for (const auto& [key, value] : header.metadata) {
    ABSL_RETURN_IF_ERROR(AppendMember(key, value, text));
  }
  text += '}';
  for (const auto& [name, tensor] : header.tensors) {
    const json entry = {{"dtype", tensor.dtype},
                        {"shape", tensor.shape},
                        {"data_offsets", {tensor.begin, tensor.begin + tensor.bytes}}};
    ABSL_RETURN_IF_ERROR(AppendMember(name, entry, text));
  }
  text += '}';
  text.resize(RoundUp(std::ssize(text), kLengthBytes), ' ');
  if (text.size() > kMaxHeaderBytes) {
    return absl::InvalidArgumentError("too many tensors for a safetensors header of 100 MB");
  }
  for (auto& [name, tensor] : header.tensors) tensor.begin += kLengthBytes + std::ssize(text);
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  text.insert(0, length.data(), length.size());
  return text;
}

}  // namespace shard8::io
