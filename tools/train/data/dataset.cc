#include "tools/train/data/dataset.h"

#include <glob.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "device/split_mix.h"
#include "io/input_file.h"
#include "io/json.h"
#include "models/kernels.h"
#include "nlohmann/json.hpp"

namespace shard8::train {
namespace {

constexpr int64_t kMaxTextBytes = int64_t{4} << 30;
constexpr int64_t kWindows = 256;
constexpr int64_t kWindowTokens = Dataset::kHashedTokens / kWindows;

uint32_t Token(char byte) { return static_cast<uint8_t>(byte); }

template <typename T>
std::string_view BytesOf(const T* values, int64_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

// A name that exists means itself, whatever characters it has.
bool IsGlob(const std::string& path) {
  std::error_code ignored;
  return path.find_first_of("*?[") != std::string::npos && !std::filesystem::exists(path, ignored);
}

// What matches the shards that `path` stands for, or empty if it names one file.
std::string PatternOf(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return IsGlob(path) ? path : "";
  const std::filesystem::path escaped =
      absl::StrReplaceAll(path, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  return escaped / "*.bin";
}

absl::StatusOr<std::vector<std::string>> Expand(const std::string& pattern) {
  glob_t found = {};
  const absl::Cleanup release = [&] { globfree(&found); };
  // Skipping a folder that cannot be listed would drop data without a word. Its own sort follows
  // the locale, which may differ between ranks.
  const auto stop = [](const char*, int error) {
    return error == ENOENT || error == ENOTDIR ? 0 : 1;
  };
  const int result = glob(pattern.c_str(), GLOB_NOSORT, stop, &found);
  if (result == GLOB_NOMATCH) return absl::NotFoundError("no file matches " + pattern);
  if (result != 0) return absl::UnavailableError("cannot list a folder of " + pattern);
  if (std::cmp_greater(found.gl_pathc, Dataset::kMaxShards)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s matches %d files; the limit is %d, so use larger shards", pattern,
                        found.gl_pathc, Dataset::kMaxShards));
  }
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::ranges::sort(paths);
  return paths;
}

absl::Status BeyondVocabulary(std::string_view name, uint32_t token, int64_t offset,
                              int64_t vocab_size) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has token %d at offset %d, beyond the model's vocabulary of %d", name,
                      token, offset, vocab_size));
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Create(std::string_view name, std::string text, int64_t seq_len,
                                        int64_t vocab_size) {
  Dataset data(seq_len, vocab_size);
  data.text_ = std::move(text);
  ABSL_RETURN_IF_ERROR(data.CheckLength(name));
  const auto beyond =
      std::ranges::find_if(data.text_, [&](char byte) { return Token(byte) >= vocab_size; });
  if (beyond != data.text_.end()) {
    return BeyondVocabulary(name, Token(*beyond), beyond - data.text_.begin(), vocab_size);
  }
  data.hash_ =
      absl::StrFormat("crc32c:%08x", static_cast<uint32_t>(absl::ComputeCrc32c(data.text_)));
  return data;
}

absl::StatusOr<bool> Dataset::IsText(const std::string& path) {
  if (!PatternOf(path).empty()) return false;
  ABSL_ASSIGN_OR_RETURN(const auto file, io::InputFile::Open(path));
  std::string start(std::min(file->size(), TokenShard::kHeaderBytes), '\0');
  ABSL_RETURN_IF_ERROR(file->Read(0, std::ssize(start), start.data()));
  ABSL_RETURN_IF_ERROR(io::RefuseLfsPointer(path, start));
  return !TokenShard::IsMeant(path, start);
}

absl::StatusOr<Dataset> Dataset::Read(const std::string& path, int64_t seq_len,
                                      int64_t vocab_size) {
  ABSL_ASSIGN_OR_RETURN(const bool is_text, IsText(path));
  if (is_text) {
    ABSL_ASSIGN_OR_RETURN(std::string text, io::ReadWholeFile(path, kMaxTextBytes));
    return Create(path, std::move(text), seq_len, vocab_size);
  }
  std::vector<std::string> paths = {path};
  if (const std::string pattern = PatternOf(path); !pattern.empty()) {
    ABSL_ASSIGN_OR_RETURN(paths, Expand(pattern));
  }
  Dataset data(seq_len, vocab_size);
  for (const std::string& shard : paths) ABSL_RETURN_IF_ERROR(data.AddShard(shard));
  ABSL_RETURN_IF_ERROR(data.CheckLength(path));
  ABSL_RETURN_IF_ERROR(data.HashShards());
  return data;
}

std::string_view Dataset::Oddity() const {
  constexpr size_t kStartBytes = 1 << 20;
  // The cut must not fall within a character.
  size_t end = std::min(text_.size(), kStartBytes);
  for (int i = 0; i < 3 && (text_[end] & 0xC0) == 0x80; ++i) --end;
  const std::string_view start(text_.data(), end);
  if (!io::IsUtf8Text(start)) return io::kNotUtf8;
  const auto holds_records = [](std::string_view text) {
    return nlohmann::json::accept(text) && text.find('{') != std::string_view::npos;
  };
  return holds_records(start.substr(0, start.find('\n'))) || holds_records(start) ? "holds JSON"
                                                                                  : "";
}

absl::Status Dataset::CheckLength(std::string_view name) const {
  if (tokens() == 0) return absl::InvalidArgumentError(absl::StrFormat("%s is empty", name));
  if (is_chat()) {
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      ABSL_ASSIGN_OR_RETURN(const int64_t count, CountTargets(sequence));
      if (count > 0) return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrFormat(
        "no conversation in %s reaches an answer within --seq_len=%d; raise that", name, seq_len_));
  }
  if (tokens() > seq_len_) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is shorter than one sequence: it has %d tokens, and --seq_len=%d needs %d", name,
      tokens(), seq_len_, seq_len_ + 1));
}

absl::Status Dataset::AddShard(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(TokenShard shard, TokenShard::Open(path));
  if (!shards_.empty() && shard.token_bytes() != shards_[0].token_bytes()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d-bit tokens but %s has %d-bit ones; shards must come from one tokenizer", path,
        8 * shard.token_bytes(), shards_[0].path(), 8 * shards_[0].token_bytes()));
  }
  const bool has_mask = io::Exists(MaskFile::PathFor(shard));
  if (!shards_.empty() && has_mask != is_chat()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is %s but no %s; either all shards hold conversations, or none does",
                        MaskFile::PathFor(has_mask ? shard : shards_[0]),
                        MaskFile::PathFor(has_mask ? shards_[0] : shard)));
  }
  if (has_mask) {
    ABSL_ASSIGN_OR_RETURN(masks_.emplace_back(), MaskFile::Open(shard, conversation_ends_));
  }
  shard_ends_.push_back(tokens() + shard.tokens());
  shards_.push_back(std::move(shard));
  return absl::OkStatus();
}

absl::Status Dataset::HashShards() {
  const int64_t total = tokens();
  const bool sampled = total > kHashedTokens;
  absl::crc32c_t crc = absl::ComputeCrc32c(BytesOf(&total, 1));
  std::vector<uint32_t> window;
  for (int64_t i = 0; i < kWindows && i * kWindowTokens < total; ++i) {
    const int64_t first =
        sampled ? i * (total - kWindowTokens) / (kWindows - 1) : i * kWindowTokens;
    window.resize(std::min(kWindowTokens, total - first));
    ABSL_RETURN_IF_ERROR(ReadShards(first, absl::MakeSpan(window)));
    crc = absl::ExtendCrc32c(crc, BytesOf(window.data(), std::ssize(window)));
  }
  crc = absl::ExtendCrc32c(crc, BytesOf(conversation_ends_.data(), std::ssize(conversation_ends_)));
  const int64_t stride = CeilDiv(total, kHashedTokens);
  for (int64_t sequence = 0; sequence < std::ssize(conversation_ends_); sequence += stride) {
    ABSL_ASSIGN_OR_RETURN(const auto whole, Conversation(sequence, total));
    crc = absl::ExtendCrc32c(crc, whole.second);
  }
  hash_ = absl::StrFormat("crc32c%s:%08x", sampled ? "-sampled" : "", static_cast<uint32_t>(crc));
  return absl::OkStatus();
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

absl::Status Dataset::ReadShards(int64_t first, absl::Span<uint32_t> to) const {
  while (!to.empty()) {
    const auto end = std::ranges::upper_bound(shard_ends_, first);
    const TokenShard& shard = shards_[end - shard_ends_.begin()];
    const int64_t offset = first - (*end - shard.tokens());
    const absl::Span<uint32_t> part = to.subspan(0, *end - first);
    ABSL_RETURN_IF_ERROR(shard.Read(offset, part));
    const auto* beyond =
        std::ranges::find_if(part, [&](uint32_t token) { return token >= vocab_size_; });
    if (beyond != part.end()) {
      return BeyondVocabulary(shard.path(), *beyond, offset + (beyond - part.begin()), vocab_size_);
    }
    first += std::ssize(part);
    to.remove_prefix(part.size());
  }
  return absl::OkStatus();
}

absl::Status Dataset::ReadTokens(int64_t first, absl::Span<uint32_t> to) const {
  absl::Status status;
  if (first < 0 || first > tokens() - std::ssize(to)) {
    status = absl::OutOfRangeError(absl::StrFormat("no %d tokens from %d", to.size(), first));
  } else if (is_text()) {
    std::ranges::transform(std::string_view(text_).substr(first, to.size()), to.begin(), Token);
  } else {
    status = ReadShards(first, to);
  }
  if (!status.ok()) std::ranges::fill(to, 0);
  return status;
}

absl::StatusOr<std::pair<int64_t, std::string_view>> Dataset::Conversation(int64_t sequence,
                                                                           int64_t most) const {
  sequence %= sequences();
  const int64_t first = sequence == 0 ? 0 : conversation_ends_[sequence - 1];
  const int64_t targets = std::min(most, conversation_ends_[sequence] - first - 1);
  const auto shard = std::ranges::upper_bound(shard_ends_, first) - shard_ends_.begin();
  const int64_t offset = first - (shard_ends_[shard] - shards_[shard].tokens());
  ABSL_ASSIGN_OR_RETURN(const std::string_view mask, masks_[shard].Read(offset + 1, targets));
  return std::pair(first, mask);
}

int64_t Dataset::CountCut() const {
  int64_t cut = 0;
  int64_t first = 0;
  for (const int64_t end : conversation_ends_) {
    cut += end - std::exchange(first, end) > seq_len_ + 1 ? 1 : 0;
  }
  return cut;
}

absl::Status Dataset::ReadSequence(int64_t sequence, uint32_t* tokens, uint32_t* targets) const {
  int64_t first = sequence % sequences() * seq_len_;
  std::string_view mask;
  if (is_chat()) {
    ABSL_ASSIGN_OR_RETURN(std::tie(first, mask), Conversation(sequence, seq_len_));
  }
  const int64_t length = is_chat() ? std::ssize(mask) : seq_len_;
  absl::Status status = ReadTokens(first, absl::MakeSpan(tokens, length));
  status.Update(ReadTokens(first + 1, absl::MakeSpan(targets, length)));
  // Any token can pad, since attention is causal and padding has no target.
  std::fill(tokens + length, tokens + seq_len_, 0);
  std::fill(targets + length, targets + seq_len_, models::kNoTarget);
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i] == 0) targets[i] = models::kNoTarget;
  }
  return status;
}

absl::StatusOr<int64_t> Dataset::CountTargets(int64_t sequence) const {
  if (!is_chat()) return seq_len_;
  ABSL_ASSIGN_OR_RETURN(const auto conversation, Conversation(sequence, seq_len_));
  return std::ranges::count(conversation.second, 1);
}

absl::StatusOr<std::vector<uint32_t>> Dataset::Opening() const {
  int64_t count = std::min<int64_t>(16, tokens());
  if (is_chat()) {
    ABSL_ASSIGN_OR_RETURN(const auto conversation, Conversation(0, seq_len_));
    const std::string_view mask = conversation.second;
    count = 1 + (std::ranges::find(mask, 1) - mask.begin());
  }
  std::vector<uint32_t> opening(count);
  ABSL_RETURN_IF_ERROR(ReadTokens(0, absl::MakeSpan(opening)));
  return opening;
}

}  // namespace shard8::train
