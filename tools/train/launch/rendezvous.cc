// Each other rank writes a request with a random token. Rank 0 answers with its text and the tokens
// that it has seen. A rank that finds its token in the answer removes its request.

#include "tools/train/launch/rendezvous.h"

#include <algorithm>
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
#include "comm/wait_clock.h"
#include "io/input_file.h"
#include "io/output_file.h"

namespace shard8::train {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kPause = absl::Milliseconds(20);
constexpr size_t kMaxNamed = 16;
constexpr int64_t kMaxSharedBytes = 64 << 20;  // The most ranks have 17 MiB of tokens.

fs::path RequestOf(const fs::path& place, int rank) { return place / absl::StrCat("rank-", rank); }

// Any read may fail for a moment: NFS does that while a file is being replaced. So callers try
// again, and keep the latest error other than a missing file for their message at the deadline.
absl::StatusOr<std::string> ReadShared(const fs::path& path, absl::Status& latest_error) {
  absl::StatusOr<std::string> text = io::ReadWholeFile(path, kMaxSharedBytes);
  if (!text.ok() && !absl::IsNotFound(text.status())) latest_error = text.status();
  return text;
}

absl::Status Late(int rank, absl::Duration timeout, std::string_view whom, const fs::path& place,
                  const absl::Status& read_error) {
  return absl::DeadlineExceededError(absl::StrFormat(
      "rank %d waited %v for %s in %s; all hosts must share that folder%s%s", rank, timeout, whom,
      place.string(), read_error.ok() ? "" : "; ", read_error.message()));
}

absl::Status Answer(const fs::path& place, int size, std::string_view text,
                    absl::Duration timeout) {
  comm::WaitClock clock(timeout);
  std::vector<std::string> tokens(size);
  absl::Status read_error;
  while (true) {
    const std::vector<std::string> answered = tokens;
    std::vector<int> missing;
    for (int rank = 1; rank < size; ++rank) {
      const absl::StatusOr<std::string> request = ReadShared(RequestOf(place, rank), read_error);
      tokens[rank] = request.value_or(tokens[rank]);
      if (!absl::IsNotFound(request.status()) || tokens[rank].empty()) missing.push_back(rank);
    }
    if (missing.empty()) return absl::OkStatus();
    if (tokens != answered) {
      ABSL_RETURN_IF_ERROR(
          io::ReplaceFile(place / "id", absl::StrCat(absl::StrJoin(tokens, " "), "\n", text)));
    }
    if (clock.TimedOut()) {
      const std::string_view more = missing.size() > kMaxNamed ? " and more" : "";
      missing.resize(std::min(missing.size(), kMaxNamed));
      return Late(0, timeout, absl::StrCat("rank ", absl::StrJoin(missing, ", "), more), place,
                  read_error);
    }
    absl::SleepFor(kPause);
  }
}

absl::StatusOr<std::string> Ask(const fs::path& place, int rank, absl::Duration timeout) {
  std::random_device random;
  const std::string token = absl::StrFormat("%08x%08x", random(), random());
  ABSL_RETURN_IF_ERROR(io::ReplaceFile(RequestOf(place, rank), token));
  absl::Status read_error;
  for (comm::WaitClock clock(timeout); !clock.TimedOut(); absl::SleepFor(kPause)) {
    const std::string answer = ReadShared(place / "id", read_error).value_or("");
    if (!absl::StrContains(answer, token)) continue;
    std::error_code ignored;  // Rank 0 would report it.
    fs::remove(RequestOf(place, rank), ignored);
    return answer.substr(answer.find('\n') + 1);
  }
  return Late(rank, timeout, "rank 0", place, read_error);
}

}  // namespace

absl::StatusOr<std::string> ShareThroughFile(const fs::path& folder, const Launcher& launcher,
                                             std::string_view text, absl::Duration timeout) {
  const auto key = static_cast<uint32_t>(absl::ComputeCrc32c(launcher.job));
  const fs::path place = folder / absl::StrFormat(".rendezvous-%08x", key);
  ABSL_RETURN_IF_ERROR(io::MakeFolder(place));
  if (launcher.rank > 0) return Ask(place, launcher.rank, timeout);
  ABSL_RETURN_IF_ERROR(Answer(place, launcher.size, text, timeout));
  std::error_code ignored;
  fs::remove_all(place, ignored);
  return std::string(text);
}

}  // namespace shard8::train
