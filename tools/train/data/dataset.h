#ifndef SHARD8_TOOLS_TRAIN_DATA_DATASET_H_
#define SHARD8_TOOLS_TRAIN_DATA_DATASET_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tools/train/data/mask_file.h"
#include "tools/train/data/token_shard.h"

namespace shard8::train {

// Thread-safe.
//
// One stream of tokens, cut into sequences: the bytes of a text, or token shards laid end to end.
// Each sequence shares its last target with the next one's first token. If the shards have masks,
// each sequence is instead one conversation, cut or padded.
//
// Opening reads tokens, to hash them and to check them against the vocabulary. That
// covers a whole text, and shards of up to `kHashedTokens`. Of more it takes that many, in evenly
// spaced windows, so its time does not grow with the data. Every later read is checked as well.
class Dataset {
 public:
  static constexpr int64_t kHashedTokens = 1 << 24;
  // Each, and its mask, takes one of the 65,530 mappings that Linux allows a process by default.
  static constexpr int64_t kMaxShards = 25'000;

  // No data, for a run that reads none.
  Dataset() = default;

  static absl::StatusOr<Dataset> Create(std::string_view name, std::string text, int64_t seq_len,
                                        int64_t vocab_size);

  // `path` is a text file, a shard, or a glob or a folder of shards (*.bin), taken in the byte
  // order of their names.
  static absl::StatusOr<Dataset> Read(const std::string& path, int64_t seq_len, int64_t vocab_size);

  // Whether `Read` would take `path` as text. It reads only the file's first bytes.
  static absl::StatusOr<bool> IsText(const std::string& path);

  bool is_text() const { return shards_.empty(); }
  // For a text whose first MiB is not prose in UTF-8, as in "is not UTF-8 text". Otherwise empty.
  std::string_view Oddity() const;
  int64_t tokens() const { return is_text() ? std::ssize(text_) : shard_ends_.back(); }
  bool is_chat() const { return !masks_.empty(); }
  int64_t sequences() const {
    return is_chat() ? std::ssize(conversation_ends_) : (tokens() - 1) / seq_len_;
  }
  // How many conversations lose their end, since they are longer than a sequence and its last
  // target.
  int64_t CountCut() const;

  // Of the tokens that opening read, as in "crc32c:1a2b3c4d", or "crc32c-sampled:1a2b3c4d" if they
  // are not all. It does not depend on the shards' names, their width or where they are cut.
  const std::string& Hash() const { return hash_; }

  // The sequence at this position of an endless stream in which each epoch is a new permutation.
  int64_t Shuffled(int64_t position, uint64_t seed) const;

  // Fills `to` with the tokens from `first` on. A token beyond the vocabulary is an error that
  // names its file; after any error `to` holds zeros.
  absl::Status ReadTokens(int64_t first, absl::Span<uint32_t> to) const;

  // The same for `seq_len` tokens, and as many targets, of which those that do not count are
  // `models::kNoTarget`. `sequence` wraps around.
  absl::Status ReadSequence(int64_t sequence, uint32_t* tokens, uint32_t* targets) const;
  // How many of its targets count.
  absl::StatusOr<int64_t> CountTargets(int64_t sequence) const;

  // What a sample continues: the first few tokens, or the first conversation up to its answer.
  absl::StatusOr<std::vector<uint32_t>> Opening() const;

 private:
  Dataset(int64_t seq_len, int64_t vocab_size) : seq_len_(seq_len), vocab_size_(vocab_size) {}

  absl::Status CheckLength(std::string_view name) const;
  absl::Status AddShard(const std::string& path);
  absl::Status HashShards();
  absl::Status ReadShards(int64_t first, absl::Span<uint32_t> to) const;
  // Where a conversation starts, and the mask of its targets, or of the first `most` of them.
  absl::StatusOr<std::pair<int64_t, std::string_view>> Conversation(int64_t sequence,
                                                                    int64_t most) const;

  int64_t seq_len_ = 1;
  int64_t vocab_size_ = 0;
  std::string text_;
  std::vector<TokenShard> shards_;
  std::vector<int64_t> shard_ends_;  // Where in the stream each one ends.
  std::vector<MaskFile> masks_;      // One for each shard, or none.
  std::vector<int64_t> conversation_ends_;
  std::string hash_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_DATA_DATASET_H_
