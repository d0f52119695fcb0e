#ifndef SHARD8_TOOLS_TRAIN_DATASET_H_
#define SHARD8_TOOLS_TRAIN_DATASET_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shard8::train {

// Thread-safe.
//
// Text whose bytes are tokens, cut into sequences. Each shares its last target with the next one's
// first token.
class Dataset {
 public:
  static absl::StatusOr<Dataset> Create(std::string_view name, std::string text, int64_t seq_len,
                                        int64_t vocab_size);
  static absl::StatusOr<Dataset> Read(const std::string& path, int64_t seq_len, int64_t vocab_size);

  std::string_view text() const { return text_; }
  int64_t tokens() const { return std::ssize(text_); }
  int64_t sequences() const { return (tokens() - 1) / seq_len_; }

  // As in "crc32c:1a2b3c4d".
  std::string Hash() const;

  // The sequence at this position of an endless stream in which each epoch is a new permutation.
  int64_t Shuffled(int64_t position, uint64_t seed) const;

  // Writes `seq_len` tokens, and as many targets. `sequence` wraps around.
  void Fill(int64_t sequence, uint32_t* tokens, uint32_t* targets) const;

 private:
  Dataset(std::string text, int64_t seq_len);

  std::string text_;
  int64_t seq_len_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_DATASET_H_
