#ifndef SHARD8_TOOLS_TRAIN_DATA_TOKEN_SHARD_H_
#define SHARD8_TOOLS_TRAIN_DATA_TOKEN_SHARD_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tools/train/data/mapped_file.h"

namespace shard8::train {

// Thread-safe.
//
// A file of tokens in llm.c's format, which docs/data.md specifies, mapped into memory. Errors
// name the file.
class TokenShard {
 public:
  static constexpr int64_t kHeaderBytes = 1024;

  // Whether a file with this name and these first bytes is meant as a shard, even a damaged one.
  static bool IsMeant(std::string_view path, std::string_view start);

  // Reads only the header, and checks it against the file's size.
  static absl::StatusOr<TokenShard> Open(const std::string& path);

  const std::string& path() const { return file_.path(); }
  int64_t tokens() const { return tokens_; }
  int token_bytes() const { return token_bytes_; }

  // Fills `to` with the tokens from `first` on.
  absl::Status Read(int64_t first, absl::Span<uint32_t> to) const;

 private:
  TokenShard() = default;

  int64_t tokens_ = 0;
  int token_bytes_ = 0;
  MappedFile file_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_DATA_TOKEN_SHARD_H_
