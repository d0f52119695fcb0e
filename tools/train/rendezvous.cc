// Each other rank writes a request with a random token. Rank 0 answers with its text and the tokens
// that it has seen. A rank that finds its token in the answer removes its request.

#include "tools/train/rendezvous.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <optional>
#include <random>
#include <system_error>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

namespace shard8::train {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kPause = absl::Milliseconds(20);
constexpr size_t kMaxNamed = 16;

fs::path RequestOf(const fs::path& place, int rank) { return place / absl::StrCat("rank-", rank); }

std::optional<std::string> Read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

// A reader sees all of it or none.
absl::Status Publish(const fs::path& path, std::string_view text) {
  const fs::path draft = path.string() + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (!error) fs::rename(draft, path, error);
  return error ? absl::ErrnoToStatus(error.value(), "cannot write " + path.string())
               : absl::OkStatus();
}

absl::Status Late(int rank, absl::Duration timeout, std::string_view whom, const fs::path& place) {
  return absl::DeadlineExceededError(
      absl::StrFormat("rank %d waited %v for %s in %s; all hosts must share that folder", rank,
                      timeout, whom, place.string()));
}

absl::Status Answer(const fs::path& place, int size, std::string_view text,
                    absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  std::vector<std::string> tokens(size);
  while (true) {
    const std::vector<std::string> answered = tokens;
    std::vector<int> missing;
    for (int rank = 1; rank < size; ++rank) {
      const std::optional<std::string> request = Read(RequestOf(place, rank));
      tokens[rank] = request.value_or(tokens[rank]);
      if (request.has_value() || tokens[rank].empty()) missing.push_back(rank);
    }
    if (missing.empty()) return absl::OkStatus();
    if (tokens != answered) {
      ABSL_RETURN_IF_ERROR(
          Publish(place / "id", absl::StrCat(absl::StrJoin(tokens, " "), "\n", text)));
    }
    if (absl::Now() > deadline) {
      const std::string_view more = missing.size() > kMaxNamed ? " and more" : "";
      missing.resize(std::min(missing.size(), kMaxNamed));
      return Late(0, timeout, absl::StrCat("rank ", absl::StrJoin(missing, ", "), more), place);
    }
    absl::SleepFor(kPause);
  }
}

absl::StatusOr<std::string> Ask(const fs::path& place, int rank, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  std::random_device random;
  const std::string token = absl::StrFormat("%08x%08x", random(), random());
  ABSL_RETURN_IF_ERROR(Publish(RequestOf(place, rank), token));
  for (; absl::Now() <= deadline; absl::SleepFor(kPause)) {
    const std::string answer = Read(place / "id").value_or("");
    if (!absl::StrContains(answer, token)) continue;
    std::error_code ignored;  // Rank 0 would report it.
    fs::remove(RequestOf(place, rank), ignored);
    return answer.substr(answer.find('\n') + 1);
  }
  return Late(rank, timeout, "rank 0", place);
}

}  // namespace

absl::StatusOr<std::string> ShareThroughFile(const fs::path& folder, const Launcher& launcher,
                                             std::string_view text, absl::Duration timeout) {
  const auto key = static_cast<uint32_t>(absl::ComputeCrc32c(launcher.job));
  const fs::path place = folder / absl::StrFormat(".rendezvous-%08x", key);
  std::error_code error;
  fs::create_directories(place, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create " + place.string());
  if (launcher.rank > 0) return Ask(place, launcher.rank, timeout);
  ABSL_RETURN_IF_ERROR(Answer(place, launcher.size, text, timeout));
  fs::remove_all(place, error);
  return std::string(text);
}

}  // namespace shard8::train
