// The file that completes a checkpoint, as docs/checkpoints.md specifies it.

#ifndef SHARD8_FSDP_CHECKPOINT_MANIFEST_H_
#define SHARD8_FSDP_CHECKPOINT_MANIFEST_H_

#include <compare>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/cut.h"

namespace shard8::fsdp {

inline constexpr std::string_view kManifestName = "manifest.json";

// In one that a function here returned, each tensor's slices are sorted and cover all of it.
struct Manifest {
  struct File {
    int64_t bytes = 0;
    int64_t header_crc32c = 0;
  };

  struct Place {
    int64_t offset = 0;
    int64_t count = 0;
    int64_t file = 0;

    friend auto operator<=>(const Place&, const Place&) = default;
  };

  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    std::vector<Place> slices;  // Their offsets are in the part order of `cut`.
    Cut cut = {};
  };

  int64_t step = 0;
  std::vector<File> files;  // By rank.
  std::map<std::string, Tensor> tensors;
};

// From the headers of the ranks' files in `folder`.
absl::StatusOr<Manifest> ManifestOfFiles(const std::filesystem::path& folder, int64_t step,
                                         int ranks);

absl::StatusOr<std::string> ManifestText(const Manifest& manifest);

// Damage is `kDataLoss`, and a newer format is `kFailedPrecondition`. Errors name the file.
absl::StatusOr<Manifest> ParseManifest(std::string_view text, std::string_view file);
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_MANIFEST_H_
