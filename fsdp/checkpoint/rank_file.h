// One rank's file of a checkpoint, as docs/checkpoints.md specifies it.

#ifndef SHARD8_FSDP_CHECKPOINT_RANK_FILE_H_
#define SHARD8_FSDP_CHECKPOINT_RANK_FILE_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fsdp/cut.h"

namespace shard8::fsdp {

// Each chunk of a slice has its own checksum, so a reader can check a part of the slice.
inline constexpr int64_t kChunkBytes = 1 << 20;

// Consecutive elements of a tensor, in the part order of its `cut`.
struct Slice {
  std::string dtype;           // As safetensors names it.
  std::vector<int64_t> shape;  // Of the whole tensor.
  int64_t offset = 0;
  int64_t count = 0;
  Cut cut = {};
};

// From a stored dimension and number of parts, or from no numbers. Nothing if they are not valid.
std::optional<Cut> ToCut(absl::Span<const int64_t> shape, absl::Span<const int64_t> numbers);

std::string RankFileName(int64_t rank);

// Gives `bytes` bytes of a slice from byte `begin` on, at most a chunk, valid until the next call.
using ChunkSource = absl::FunctionRef<absl::StatusOr<std::string_view>(
    const std::string& key, int64_t begin, int64_t bytes)>;

// Returns once the file is on the disk. It leaves no file after an error.
absl::Status WriteRankFile(const std::filesystem::path& path,
                           const std::map<std::string, Slice>& slices, ChunkSource source);

// Receives some of the bytes that were asked for, at most a chunk, in order.
using ChunkSink = absl::FunctionRef<absl::Status(std::string_view bytes)>;

// What a file's header says. It keeps no file open, since one rank may read those of thousands.
struct RankFile {
  struct Entry {
    Slice slice;
    int64_t begin = 0;  // In the file.
    std::vector<uint32_t> checksums;
    std::vector<int64_t> cut_numbers;
  };

  // The latest chunk that was read of one tensor, which the next read may need again.
  struct Chunk {
    const RankFile* file = nullptr;
    int64_t index = 0;
    std::string bytes;
  };

  // Damage is a `kDataLoss` error that names the file, here and in `Read`.
  static absl::StatusOr<RankFile> Open(const std::filesystem::path& path);

  // Elements of the whole tensor that lie within the slice. The sink sees only checked bytes.
  absl::Status Read(const std::string& key, int64_t offset, int64_t count, Chunk& chunk,
                    ChunkSink sink) const;

  std::filesystem::path path;
  int64_t bytes = 0;
  uint32_t header_crc32c = 0;
  std::map<std::string, Entry> entries;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_RANK_FILE_H_
