#include "tools/train/dataset.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/split_mix.h"
#include "models/input_file.h"

namespace shard8::train {
namespace {

constexpr int64_t kMaxTextBytes = int64_t{4} << 30;

uint32_t Token(char byte) { return static_cast<uint8_t>(byte); }

}  // namespace

Dataset::Dataset(std::string text, int64_t seq_len) : text_(std::move(text)), seq_len_(seq_len) {}

absl::StatusOr<Dataset> Dataset::Create(std::string_view name, std::string text, int64_t seq_len,
                                        int64_t vocab_size) {
  if (text.empty()) return absl::InvalidArgumentError(absl::StrFormat("%s is empty", name));
  if (std::ssize(text) <= seq_len) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is shorter than one sequence: it has %d tokens, and --seq_len=%d needs %d", name,
        text.size(), seq_len, seq_len + 1));
  }
  const auto beyond =
      std::ranges::find_if(text, [&](char byte) { return Token(byte) >= vocab_size; });
  if (beyond != text.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has token %d at offset %d, beyond the model's vocabulary of %d", name,
                        Token(*beyond), beyond - text.begin(), vocab_size));
  }
  return Dataset(std::move(text), seq_len);
}

absl::StatusOr<Dataset> Dataset::Read(const std::string& path, int64_t seq_len,
                                      int64_t vocab_size) {
  ABSL_ASSIGN_OR_RETURN(std::string text, models::ReadWholeFile(path, kMaxTextBytes));
  return Create(path, std::move(text), seq_len, vocab_size);
}

std::string Dataset::Hash() const {
  return absl::StrFormat("crc32c:%08x", static_cast<uint32_t>(absl::ComputeCrc32c(text_)));
}

// A Feistel network permutes a power-of-four range without a table. Applying it until the result is
// in range permutes the sequences.
int64_t Dataset::Shuffled(int64_t position, uint64_t seed) const {
  const auto count = static_cast<uint64_t>(sequences());
  const uint64_t key = SplitMix(seed, position / count);
  const int half = static_cast<int>(std::bit_width(count) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  uint64_t index = position % count;
  do {
    for (int round = 0; round < 6; ++round) {
      const uint64_t low = index & mask;
      index = (low << half) | (((index >> half) ^ SplitMix(SplitMix(key, round), low)) & mask);
    }
  } while (index >= count);
  return static_cast<int64_t>(index);
}

void Dataset::Fill(int64_t sequence, uint32_t* tokens, uint32_t* targets) const {
  const char* begin = text_.data() + sequence % sequences() * seq_len_;
  std::transform(begin, begin + seq_len_, tokens, Token);
  std::transform(begin + 1, begin + seq_len_ + 1, targets, Token);
}

}  // namespace shard8::train
