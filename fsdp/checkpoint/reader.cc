#include "fsdp/checkpoint/reader.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/json.h"
#include "io/safetensors.h"

namespace shard8::fsdp {
namespace {

bool Holds(const RankFile& file, const std::string& key, const Manifest::Tensor& tensor,
           const Manifest::Place& place) {
  const auto entry = file.entries.find(key);
  if (entry == file.entries.end()) return false;
  const Slice& slice = entry->second.slice;
  return slice.dtype == tensor.dtype && slice.shape == tensor.shape && slice.cut == tensor.cut &&
         slice.offset == place.offset && slice.count == place.count;
}

}  // namespace

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(Manifest manifest, ReadManifest(folder));
  return CheckpointReader(folder, std::move(manifest));
}

absl::StatusOr<const RankFile*> CheckpointReader::File(int64_t rank) {
  if (const auto known = files_.find(rank); known != files_.end()) return &known->second;
  ABSL_ASSIGN_OR_RETURN(RankFile file, RankFile::Open(folder_ / RankFileName(rank)));
  const Manifest::File& listed = manifest_.files[rank];
  if (file.bytes != listed.bytes || file.header_crc32c != listed.header_crc32c) {
    return absl::DataLossError(
        absl::StrCat(file.path.string(), " does not match its size or checksum in the manifest"));
  }
  return &files_.emplace(rank, std::move(file)).first->second;
}

absl::Status CheckpointReader::ReadAsSaved(const std::string& key, int64_t offset, int64_t count,
                                           RankFile::Chunk& chunk, ChunkSink sink) {
  const Manifest::Tensor& tensor = manifest_.tensors.at(key);
  const int64_t end = offset + count;
  for (const Manifest::Place& place : tensor.slices) {
    const int64_t taken = std::min(end, place.offset + place.count) - offset;
    if (taken <= 0) continue;
    ABSL_ASSIGN_OR_RETURN(const RankFile* file, File(place.file));
    if (!Holds(*file, key, tensor, place)) {
      return absl::DataLossError(absl::StrCat(file->path.string(), " lacks the slice of ",
                                              io::Quoted(key), " that the manifest lists"));
    }
    ABSL_RETURN_IF_ERROR(file->Read(key, offset, taken, chunk, sink));
    offset += taken;
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Read(const std::string& key, const Cut& cut, int64_t offset,
                                    int64_t count, ChunkSink sink) {
  const Cut& saved = manifest_.tensors.at(key).cut;
  std::map<int64_t, RankFile::Chunk> chunks;  // By saved part.
  if (saved == cut) return ReadAsSaved(key, offset, count, chunks[0], sink);

  std::string joined;  // A sink may wait for the device, so it gets many runs at once.
  const auto join = [&](std::string_view bytes) -> absl::Status {
    if (std::ssize(joined) + std::ssize(bytes) > kChunkBytes) {
      ABSL_RETURN_IF_ERROR(sink(joined));
      joined.clear();
    }
    joined += bytes;
    return absl::OkStatus();
  };
  const auto read_row_major = [&](int64_t first, int64_t length) {
    const int64_t index = saved.ToPartOrder(first);
    return ReadAsSaved(key, index, length, chunks[saved.reorders() ? index / saved.part_count : 0],
                       join);
  };
  ABSL_RETURN_IF_ERROR(cut.ForEachRun(offset, count, [&](int64_t first, int64_t length) {
    return saved.ForEachRun(cut.ToRowMajor(first), length, read_row_major);
  }));
  return joined.empty() ? absl::OkStatus() : sink(joined);
}

absl::StatusOr<std::string> CheckpointReader::ReadWhole(const std::string& key,
                                                        std::string_view dtype) {
  std::string whole;
  const auto found = manifest_.tensors.find(key);
  if (found == manifest_.tensors.end()) return whole;
  if (found->second.dtype != dtype) {
    return absl::DataLossError(
        absl::StrCat(folder_.string(), ": tensor ", io::Quoted(key), " is not ", dtype));
  }
  const int64_t count = io::BytesOf(dtype, found->second.shape).value_or(0) / io::WidthOf(dtype);
  ABSL_RETURN_IF_ERROR(Read(key, Cut(), 0, count, [&](std::string_view bytes) {
    whole += bytes;
    return absl::OkStatus();
  }));
  return whole;
}

// Where two slices overlap. The second does not begin before the first.
absl::StatusOr<bool> CheckpointReader::Agree(const std::string& key, const Manifest::Place& first,
                                             const Manifest::Place& second) {
  const int64_t count = std::min(second.count, first.offset + first.count - second.offset);
  if (count <= 0) return true;
  ABSL_ASSIGN_OR_RETURN(const RankFile* one, File(first.file));
  ABSL_ASSIGN_OR_RETURN(const RankFile* other, File(second.file));
  if (first.offset == second.offset && first.count == second.count) {
    return one->entries.at(key).checksums == other->entries.at(key).checksums;
  }
  std::map<const RankFile*, absl::crc32c_t> checksums;
  for (const RankFile* file : {one, other}) {
    RankFile::Chunk chunk;
    ABSL_RETURN_IF_ERROR(file->Read(key, second.offset, count, chunk, [&](std::string_view bytes) {
      checksums[file] = absl::ExtendCrc32c(checksums[file], bytes);
      return absl::OkStatus();
    }));
  }
  return checksums[one] == checksums[other];
}

absl::Status CheckpointReader::CheckOverlaps() {
  for (const auto& [key, tensor] : manifest_.tensors) {
    // All slices so far agree, so the next needs comparing only with the one that ends last.
    Manifest::Place last;
    for (const Manifest::Place& place : tensor.slices) {
      ABSL_ASSIGN_OR_RETURN(const bool agree, Agree(key, last, place));
      if (!agree) {
        return absl::FailedPreconditionError(
            absl::StrCat("cannot save a checkpoint: ranks ", last.file, " and ", place.file,
                         " have different values for ", io::Quoted(key),
                         "; parameters that are not one and the same need different names"));
      }
      if (place.offset + place.count > last.offset + last.count) last = place;
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
