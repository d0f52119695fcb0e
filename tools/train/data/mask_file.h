#ifndef SHARD8_TOOLS_TRAIN_DATA_MASK_FILE_H_
#define SHARD8_TOOLS_TRAIN_DATA_MASK_FILE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/train/data/mapped_file.h"
#include "tools/train/data/token_shard.h"

namespace shard8::train {

// Thread-safe.
//
// The file beside a shard of conversations, which says where each ends and which tokens count in
// the loss. docs/data.md specifies it. Errors name the file.
class MaskFile {
 public:
  static std::string PathFor(const TokenShard& shard);

  // Checks it against the shard, and appends the conversations' ends to `ends`. Those count on from
  // the last that `ends` has.
  static absl::StatusOr<MaskFile> Open(const TokenShard& shard, std::vector<int64_t>& ends);

  // A byte for each of these tokens of the shard, which is 1 if the token counts, and else 0.
  absl::StatusOr<std::string_view> Read(int64_t first, int64_t count) const;

 private:
  MappedFile file_;
  int64_t mask_offset_ = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_DATA_MASK_FILE_H_
