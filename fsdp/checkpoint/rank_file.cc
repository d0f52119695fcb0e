#include "fsdp/checkpoint/rank_file.h"

#include <algorithm>
#include <optional>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "device/view.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/output_file.h"
#include "io/safetensors.h"

namespace shard8::fsdp {
namespace {

constexpr int kChecksumDigits = 8;

// Followed by a slice's key, these are the keys of the header's metadata.
constexpr const char* kShape = "shape:";
constexpr const char* kOffset = "offset:";
constexpr const char* kCut = "cut:";
constexpr const char* kChecksums = "crc32c:";

uint32_t ChecksumOf(std::string_view bytes) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

// What is no number becomes -1.
std::vector<int64_t> SplitNumbers(std::string_view text) {
  std::vector<int64_t> numbers;
  for (const std::string_view number : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(number, &numbers.emplace_back())) numbers.back() = -1;
  }
  return numbers;
}

// Until its metadata says otherwise, an entry has no valid shape and offset.
void AddMetadata(std::string_view key, std::string_view value, RankFile& file) {
  const auto entry = [&]() -> RankFile::Entry& {
    return file.entries.try_emplace(std::string(key), Slice{.shape = {-1}, .offset = -1})
        .first->second;
  };
  if (absl::ConsumePrefix(&key, kShape)) {
    entry().slice.shape = SplitNumbers(value);
  } else if (absl::ConsumePrefix(&key, kCut)) {
    entry().cut_numbers = SplitNumbers(value);
  } else if (absl::ConsumePrefix(&key, kOffset)) {
    if (int64_t& offset = entry().slice.offset; !absl::SimpleAtoi(value, &offset)) offset = -1;
  } else if (absl::ConsumePrefix(&key, kChecksums)) {
    std::vector<uint32_t>& checksums = entry().checksums;
    bool valid = value.size() % kChecksumDigits == 0;
    for (size_t i = 0; valid && i < value.size(); i += kChecksumDigits) {
      valid = absl::SimpleHexAtoi(value.substr(i, kChecksumDigits), &checksums.emplace_back());
    }
    if (!valid) checksums.clear();
  }
}

// Returns whether the two fit each other.
bool AddTensor(const io::StoredTensor& tensor, RankFile::Entry& entry) {
  const std::optional<int64_t> whole = io::BytesOf(tensor.dtype, entry.slice.shape);
  if (!whole.has_value() || tensor.shape.size() != 1) return false;
  Slice& slice = entry.slice;
  const std::optional<Cut> cut = ToCut(slice.shape, entry.cut_numbers);
  if (!cut.has_value()) return false;
  slice.cut = *cut;
  slice.dtype = tensor.dtype;
  slice.count = tensor.shape[0];
  entry.begin = tensor.begin;
  return slice.offset >= 0 && slice.offset <= *whole / io::WidthOf(slice.dtype) - slice.count &&
         std::ssize(entry.checksums) == CeilDiv(tensor.bytes, kChunkBytes);
}

absl::StatusOr<std::unique_ptr<io::InputFile>> OpenListed(const std::filesystem::path& path) {
  absl::StatusOr<std::unique_ptr<io::InputFile>> file = io::InputFile::Open(path);
  if (absl::IsNotFound(file.status())) return absl::DataLossError(path.string() + " is missing");
  return file;
}

}  // namespace

std::optional<Cut> ToCut(absl::Span<const int64_t> shape, absl::Span<const int64_t> numbers) {
  if (numbers.empty()) return Cut();
  if (numbers.size() != 2 || !io::BytesOf("U8", shape).has_value()) return std::nullopt;
  const int64_t dim = numbers[0], parts = numbers[1];
  if (dim < 0 || dim >= std::ssize(shape) || parts < 1 || shape[dim] % parts != 0) {
    return std::nullopt;
  }
  return Cut::Of(shape, static_cast<int>(dim), parts);
}

std::string RankFileName(int64_t rank) { return absl::StrFormat("rank-%05d.safetensors", rank); }

absl::Status WriteRankFile(const std::filesystem::path& path,
                           const std::map<std::string, Slice>& slices, ChunkSource source) {
  // Checksums have a fixed width, so the tensors' places are known before their values are.
  io::SafetensorsHeader header;
  for (const auto& [key, slice] : slices) {
    const int64_t chunks = CeilDiv(slice.count * io::WidthOf(slice.dtype), kChunkBytes);
    header.tensors[key] = {slice.dtype, std::vector<int64_t>(1, slice.count)};
    header.metadata[kShape + key] = absl::StrJoin(slice.shape, ",");
    header.metadata[kOffset + key] = absl::StrCat(slice.offset);
    if (slice.cut.reorders()) {
      header.metadata[kCut + key] = absl::StrCat(slice.cut.dim, ",", slice.cut.parts);
    }
    header.metadata[kChecksums + key] = std::string(chunks * kChecksumDigits, '0');
  }
  ABSL_RETURN_IF_ERROR(io::LayOutSafetensors(header).status());
  ABSL_ASSIGN_OR_RETURN(const auto file, io::OutputFile::Create(path));
  for (const auto& [key, tensor] : header.tensors) {
    std::string& checksums = header.metadata[kChecksums + key];
    checksums.clear();
    for (int64_t done = 0; done < tensor.bytes; done += kChunkBytes) {
      ABSL_ASSIGN_OR_RETURN(const std::string_view chunk,
                            source(key, done, std::min(kChunkBytes, tensor.bytes - done)));
      absl::StrAppendFormat(&checksums, "%0*x", kChecksumDigits, ChecksumOf(chunk));
      ABSL_RETURN_IF_ERROR(file->Write(tensor.begin + done, chunk));
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::string start, io::LayOutSafetensors(header));
  ABSL_RETURN_IF_ERROR(file->Write(0, start));
  ABSL_RETURN_IF_ERROR(file->Finish());
  return io::Sync(path.parent_path());
}

absl::StatusOr<RankFile> RankFile::Open(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const auto input, OpenListed(path));
  RankFile file = {path, input->size()};
  const auto add = [&](std::string_view key, std::string_view value) {
    AddMetadata(key, value, file);
  };
  ABSL_ASSIGN_OR_RETURN(const io::SafetensorsHeader header, io::ReadSafetensorsHeader(*input, add));
  file.header_crc32c = header.crc32c;
  std::erase_if(file.entries,
                [&](const auto& entry) { return !header.tensors.contains(entry.first); });
  for (const auto& [key, tensor] : header.tensors) {
    const auto entry = file.entries.find(key);
    if (entry != file.entries.end() && AddTensor(tensor, entry->second)) continue;
    return absl::DataLossError(absl::StrCat(input->name(), ": tensor ", io::Quoted(key),
                                            " lacks a valid shape, cut, offset or checksums"));
  }
  return file;
}

absl::Status RankFile::Read(const std::string& key, int64_t offset, int64_t count, Chunk& chunk,
                            ChunkSink sink) const {
  const Entry& entry = entries.at(key);
  const int64_t width = io::WidthOf(entry.slice.dtype);
  const int64_t begin = (offset - entry.slice.offset) * width;
  const int64_t end = begin + count * width;
  std::unique_ptr<io::InputFile> input;
  for (int64_t index = begin / kChunkBytes; index * kChunkBytes < end; ++index) {
    const int64_t first = index * kChunkBytes;
    if (chunk.file != this || chunk.index != index) {
      if (input == nullptr) {
        ABSL_ASSIGN_OR_RETURN(input, OpenListed(path));
      }
      chunk.file = nullptr;
      chunk.bytes.resize(std::min(kChunkBytes, entry.slice.count * width - first));
      ABSL_RETURN_IF_ERROR(
          input->Read(entry.begin + first, std::ssize(chunk.bytes), chunk.bytes.data()));
      if (ChecksumOf(chunk.bytes) != entry.checksums[index]) {
        return absl::DataLossError(absl::StrCat(input->name(), ": tensor ", io::Quoted(key),
                                                " does not match its checksum"));
      }
      chunk.file = this;
      chunk.index = index;
    }
    const int64_t skipped = std::max(begin, first) - first;
    ABSL_RETURN_IF_ERROR(
        sink(std::string_view{chunk.bytes}.substr(skipped, end - first - skipped)));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
