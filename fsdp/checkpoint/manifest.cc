#include "fsdp/checkpoint/manifest.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fsdp/checkpoint/rank_file.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "nlohmann/json.hpp"

namespace shard8::fsdp {
namespace {

using nlohmann::json;

// Format 2 adds tensors in part order. A checkpoint without any is written as format 1.
constexpr int kFormatVersion = 2;
constexpr int64_t kMaxManifestBytes = 256 << 20;

// The object's last member and its closing brace, which have a fixed length.
std::string TrailerFor(std::string_view body) {
  return absl::StrFormat(",\"crc32c\":\"%08x\"}\n",
                         static_cast<uint32_t>(absl::ComputeCrc32c(body)));
}

bool HasItsChecksum(std::string_view text) {
  const size_t length = TrailerFor("").size();
  return text.size() > length && text.ends_with(TrailerFor(text.substr(0, text.size() - length)));
}

bool IsCovered(const Manifest::Tensor& tensor, int64_t files) {
  const std::optional<int64_t> bytes = io::BytesOf(tensor.dtype, tensor.shape);
  if (!bytes.has_value()) return false;
  const int64_t count = *bytes / io::WidthOf(tensor.dtype);
  int64_t covered = 0;
  for (const Manifest::Place& slice : tensor.slices) {
    if (slice.file >= files || slice.offset > covered || slice.count > count - slice.offset) {
      return false;
    }
    covered = std::max(covered, slice.offset + slice.count);
  }
  return covered == count;
}

absl::Status SortAndCheck(Manifest& manifest, std::string_view source) {
  for (auto& [key, tensor] : manifest.tensors) {
    std::ranges::sort(tensor.slices);
    if (IsCovered(tensor, std::ssize(manifest.files))) continue;
    return absl::DataLossError(
        absl::StrCat(source, ": the slices of ", io::Quoted(key), " do not make up the tensor"));
  }
  return absl::OkStatus();
}

std::optional<Manifest::Tensor> ToTensor(const json& entry) {
  const json& dtype = io::Member(entry, "dtype");
  const json& slices = io::Member(entry, "slices");
  const auto shape = io::ToCounts(io::Member(entry, "shape"));
  if (!dtype.is_string() || !slices.is_array() || !shape.has_value()) return std::nullopt;
  const json& stored_cut = io::Member(entry, "cut");
  const auto numbers = stored_cut.is_null() ? std::vector<int64_t>() : io::ToCounts(stored_cut);
  const std::optional<Cut> cut = numbers.has_value() ? ToCut(*shape, *numbers) : std::nullopt;
  if (!cut.has_value()) return std::nullopt;
  Manifest::Tensor tensor = {dtype.get<std::string>(), *shape, {}, *cut};
  for (const json& slice : slices) {
    const auto fields = io::ToCounts(slice);
    if (!fields.has_value() || fields->size() != 3) return std::nullopt;
    tensor.slices.push_back({(*fields)[0], (*fields)[1], (*fields)[2]});
  }
  return tensor;
}

}  // namespace

absl::StatusOr<Manifest> ManifestOfFiles(const std::filesystem::path& folder, int64_t step,
                                         int ranks) {
  Manifest manifest = {.step = step};
  for (int rank = 0; rank < ranks; ++rank) {
    const absl::StatusOr<RankFile> file = RankFile::Open(folder / RankFileName(rank));
    if (!file.ok()) {
      return absl::Status(
          file.status().code(),
          absl::StrCat(file.status().message(), "; all ranks must see the same folder"));
    }
    manifest.files.push_back({file->bytes, file->header_crc32c});
    for (const auto& [key, entry] : file->entries) {
      const Slice& slice = entry.slice;
      Manifest::Tensor& tensor =
          manifest.tensors
              .try_emplace(key, Manifest::Tensor{slice.dtype, slice.shape, {}, slice.cut})
              .first->second;
      if (tensor.dtype != slice.dtype || tensor.shape != slice.shape || tensor.cut != slice.cut) {
        return absl::InvalidArgumentError(
            absl::StrCat("ranks disagree on the type, shape or cut of ", io::Quoted(key)));
      }
      tensor.slices.push_back({slice.offset, slice.count, rank});
    }
  }
  ABSL_RETURN_IF_ERROR(SortAndCheck(manifest, folder.string()));
  return manifest;
}

absl::StatusOr<std::string> ManifestText(const Manifest& manifest) {
  json files = json::array();
  for (const Manifest::File& file : manifest.files) {
    files.push_back({{"bytes", file.bytes}, {"header_crc32c", file.header_crc32c}});
  }
  const bool reorders = std::ranges::any_of(
      manifest.tensors, [](const auto& entry) { return entry.second.cut.reorders(); });
  std::string text =
      absl::StrCat("{\"files\":", files.dump(), ",\"format_version\":", reorders ? 2 : 1,
                   ",\"step\":", manifest.step, ",\"tensors\":{");
  for (const auto& [key, tensor] : manifest.tensors) {
    json slices = json::array();
    for (const auto& [offset, count, file] : tensor.slices) slices.push_back({offset, count, file});
    json entry = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"slices", std::move(slices)}};
    if (tensor.cut.reorders()) entry["cut"] = {tensor.cut.dim, tensor.cut.parts};
    ABSL_RETURN_IF_ERROR(io::AppendMember(key, entry, text));
  }
  text += '}';
  text += TrailerFor(text);
  if (std::ssize(text) <= kMaxManifestBytes) return text;
  return absl::InvalidArgumentError("too many slices for a manifest of 256 MiB");
}

absl::StatusOr<Manifest> ParseManifest(std::string_view text, std::string_view file) {
  const auto damaged = [&](const auto&... problem) {
    return absl::DataLossError(absl::StrCat(file, " ", problem...));
  };
  Manifest manifest;
  const auto take = [&](std::optional<std::string_view> within, const std::string& key,
                        const json& entry) {
    std::optional<Manifest::Tensor> tensor = within == "tensors" ? ToTensor(entry) : std::nullopt;
    if (!tensor.has_value()) return false;
    manifest.tensors[key] = *std::move(tensor);
    return true;
  };
  ABSL_ASSIGN_OR_RETURN(const json root, io::ParseJsonObject(text, file, take));
  // Before the checksum, since a newer format may have another.
  const int64_t version = io::ToCount(io::Member(root, "format_version")).value_or(0);
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(file, " has format_version ", version, ", and this shard8 reads only up to ",
                     kFormatVersion, "; load it with a newer one"));
  }
  if (!HasItsChecksum(text)) return damaged("does not match its checksum");
  const std::optional<int64_t> step = io::ToCount(io::Member(root, "step"));
  const json& files = io::Member(root, "files");
  const json& tensors = io::Member(root, "tensors");
  if (version == 0 || !step.has_value() || !files.is_array() || !tensors.is_object()) {
    return damaged("lacks a valid format_version, step, files or tensors");
  }
  manifest.step = *step;
  for (const json& entry : files) {
    const std::optional<int64_t> bytes = io::ToCount(io::Member(entry, "bytes"));
    const std::optional<int64_t> checksum = io::ToCount(io::Member(entry, "header_crc32c"));
    if (!bytes || !checksum) return damaged("lists a file without a valid size or checksum");
    manifest.files.push_back({*bytes, *checksum});
  }
  if (!tensors.empty()) {
    return damaged("lacks a valid dtype, shape, cut or slices for ",
                   io::Quoted(tensors.begin().key()));
  }
  ABSL_RETURN_IF_ERROR(SortAndCheck(manifest, file));
  return manifest;
}

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kManifestName;
  const absl::StatusOr<std::string> text = io::ReadWholeFile(path, kMaxManifestBytes);
  if (text.ok()) return ParseManifest(*text, path.string());
  // It is missing, too large or no file. A lack of permission, say, is no sign of damage.
  const bool damaged = absl::IsNotFound(text.status()) || absl::IsInvalidArgument(text.status());
  return damaged ? absl::DataLossError(text.status().message()) : text.status();
}

}  // namespace shard8::fsdp
