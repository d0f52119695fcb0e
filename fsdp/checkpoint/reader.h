#ifndef SHARD8_FSDP_CHECKPOINT_READER_H_
#define SHARD8_FSDP_CHECKPOINT_READER_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "fsdp/checkpoint/manifest.h"
#include "fsdp/checkpoint/rank_file.h"

namespace shard8::fsdp {

// Not thread-safe.
//
// The tensors of one checkpoint, however they were cut. It opens only the files that hold what is
// asked for. Damage is a `kDataLoss` error that names the file.
class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(const std::filesystem::path& folder);
  CheckpointReader(std::filesystem::path folder, Manifest manifest)
      : folder_(std::move(folder)), manifest_(std::move(manifest)) {}

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }

  // The file, once its size and header have matched the manifest.
  absl::StatusOr<const RankFile*> File(int64_t rank);

  // Elements that lie within a tensor of the manifest, in the part order of `cut`. Where the tensor
  // was saved in another order, this holds a chunk of each of its parts.
  absl::Status Read(const std::string& key, const Cut& cut, int64_t offset, int64_t count,
                    ChunkSink sink);

  // All bytes of a tensor that must have this type, or none if there is no such tensor.
  absl::StatusOr<std::string> ReadWhole(const std::string& key, std::string_view dtype);

  // A `kFailedPrecondition` error that names a tensor whose slices overlap with different values.
  absl::Status CheckOverlaps();

 private:
  absl::Status ReadAsSaved(const std::string& key, int64_t offset, int64_t count,
                           RankFile::Chunk& chunk, ChunkSink sink);
  absl::StatusOr<bool> Agree(const std::string& key, const Manifest::Place& first,
                             const Manifest::Place& second);

  std::filesystem::path folder_;
  Manifest manifest_;
  std::map<int64_t, RankFile> files_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_READER_H_
