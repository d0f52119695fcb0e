#include "tools/train/output/failure_watch.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "io/output_file.h"
#include "tools/train/output/records.h"
#include "tools/train/output/run_folder.h"

namespace shard8::train {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(250);
constexpr absl::Duration kGrace = absl::Seconds(5);

}  // namespace

FailureWatch::FailureWatch(comm::Communicator& ranks,
                           std::function<void(const absl::Status&)> give_up)
    : ranks_(ranks) {
  if (give_up == nullptr) return;
  thread_ = std::jthread([this, give_up = std::move(give_up)] {
    while (ranks_.status().ok()) {
      if (!Pause(kInterval)) return;
    }
    if (!Pause(kGrace)) return;
    const absl::Status error = ranks_.status();
    give_up(Report({error.code(), absl::StrCat(error.message(), "\nRank ", ranks_.rank(),
                                               " was still busy ", kGrace, " later.")}));
  });
}

FailureWatch::~FailureWatch() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

bool FailureWatch::Pause(absl::Duration time) {
  std::unique_lock lock(mutex_);
  return !wake_.wait_for(lock, absl::ToChronoNanoseconds(time), [&] { return stopping_; });
}

void FailureWatch::SetFolder(std::filesystem::path folder) {
  const std::lock_guard lock(mutex_);
  folder_ = std::move(folder);
}

absl::Status FailureWatch::Report(const absl::Status& error) {
  const std::vector<comm::Operation> operations = ranks_.RecentOperations();
  const int rank = ranks_.rank().value();
  std::string message(error.message());
  if (const auto stuck = std::ranges::find(operations, false, &comm::Operation::complete);
      stuck != operations.end()) {
    absl::StrAppend(&message, "\nRank ", rank, " was stuck in ", stuck->Describe(), ".");
  }
  const std::lock_guard lock(mutex_);
  if (folder_.empty()) return {error.code(), message};
  const std::filesystem::path path =
      folder_ / kCollectivesFolder / absl::StrCat("rank-", rank, ".json");
  // Nothing here waits for the disk, since a launcher may be about to end the process.
  std::error_code ignored;  // Writing fails too.
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::filesystem::remove(path, ignored);
  const bool written =
      io::AppendToFile(path, CollectivesRecord(rank, error.message(), operations)).ok();
  absl::StrAppend(&message, "\nRank ", rank, written ? " wrote" : " could not write",
                  " its recent collectives to ", path.string());
  return {error.code(), message};
}

}  // namespace shard8::train
