#include "fsdp/checkpoint/folder.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fsdp/checkpoint/manifest.h"
#include "fsdp/checkpoint/rank_file.h"
#include "fsdp/checkpoint/reader.h"
#include "io/output_file.h"

namespace shard8::fsdp {
namespace {

namespace fs = std::filesystem;

std::string StepName(int64_t step) { return absl::StrFormat("step-%08d", step); }

// The numbers for which the folder has an entry of exactly that name, in rising order.
absl::StatusOr<std::vector<int64_t>> Numbered(const fs::path& folder,
                                              std::string (*name_of)(int64_t)) {
  std::vector<int64_t> numbers;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string stem = entry->path().stem().string();
    int64_t number = 0;
    if (absl::SimpleAtoi(stem.substr(stem.rfind('-') + 1), &number) &&
        entry->path().filename() == name_of(number)) {
      numbers.push_back(number);
    }
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return io::FileError(error.value(), "list", folder);
  }
  std::ranges::sort(numbers);
  return numbers;
}

// In doubt it is an error, since an incomplete checkpoint gets removed.
absl::StatusOr<bool> IsComplete(const fs::path& root, int64_t step) {
  const fs::path manifest = StepFolder(root, step) / kManifestName;
  std::error_code error;
  if (fs::symlink_status(manifest, error).type() == fs::file_type::not_found) return false;
  if (error) return io::FileError(error.value(), "look for", manifest);
  return true;
}

absl::Status Remove(const fs::path& file) {
  std::error_code error;
  fs::remove(file, error);
  return error ? io::FileError(error.value(), "remove", file) : absl::OkStatus();
}

}  // namespace

fs::path StepFolder(const fs::path& root, int64_t step) { return root / StepName(step); }

absl::StatusOr<std::vector<int64_t>> CompleteSteps(const fs::path& root) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, Numbered(root, StepName));
  std::vector<int64_t> complete;
  for (const int64_t step : steps) {
    ABSL_ASSIGN_OR_RETURN(const bool is_complete, IsComplete(root, step));
    if (is_complete) complete.push_back(step);
  }
  return complete;
}

absl::Status PrepareStep(const fs::path& root, int64_t step, const std::set<int64_t>& damaged) {
  ABSL_RETURN_IF_ERROR(io::MakeFolder(root));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, Numbered(root, StepName));
  for (const int64_t other : steps) {
    ABSL_ASSIGN_OR_RETURN(const bool is_complete, IsComplete(root, other));
    if (!is_complete) {
      ABSL_RETURN_IF_ERROR(RemoveStep(root, other));
    } else if (damaged.contains(other)) {
      ABSL_RETURN_IF_ERROR(io::MoveAside(StepFolder(root, other), ".damaged").status());
    } else if (other >= step) {
      return absl::AlreadyExistsError(
          absl::StrCat("cannot save step ", step, " beside ", StepFolder(root, other).string(),
                       "; load that checkpoint, or save to another folder"));
    }
  }
  return io::MakeFolder(StepFolder(root, step));
}

absl::Status CommitStep(const fs::path& root, int64_t step, int ranks) {
  const fs::path folder = StepFolder(root, step);
  ABSL_ASSIGN_OR_RETURN(Manifest manifest, ManifestOfFiles(folder, step, ranks));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ManifestText(manifest));
  ABSL_RETURN_IF_ERROR(CheckpointReader(folder, std::move(manifest)).CheckOverlaps());
  return io::ReplaceFile(folder / kManifestName, text);
}

absl::Status Prune(const fs::path& root, int keep, std::optional<int64_t> dead_end) {
  ABSL_ASSIGN_OR_RETURN(std::vector<int64_t> steps, CompleteSteps(root));
  std::ranges::stable_partition(steps, [&](int64_t step) { return step == dead_end; });
  for (int64_t i = 0; i < std::ssize(steps) - keep; ++i) {
    ABSL_RETURN_IF_ERROR(RemoveStep(root, steps[i]));
  }
  return absl::OkStatus();
}

absl::Status RemoveStep(const fs::path& root, int64_t step) {
  const fs::path folder = StepFolder(root, step);
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(folder, ignored))) return absl::OkStatus();
  // The manifest goes first, so that a crash leaves an unfinished save and not a damaged one.
  ABSL_RETURN_IF_ERROR(Remove(folder / kManifestName));
  ABSL_RETURN_IF_ERROR(io::Sync(folder));
  ABSL_RETURN_IF_ERROR(Remove(folder / absl::StrCat(kManifestName, io::kPartialSuffix)));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> ranks, Numbered(folder, RankFileName));
  for (const int64_t rank : ranks) {
    ABSL_RETURN_IF_ERROR(Remove(folder / RankFileName(rank)));
  }
  fs::remove(folder, ignored);  // It stays if someone put a file of their own there.
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
