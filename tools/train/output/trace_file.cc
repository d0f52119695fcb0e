#include "tools/train/output/trace_file.h"

#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace shard8::train {

absl::StatusOr<std::unique_ptr<TraceFile>> TraceFile::Create(comm::Communicator& ranks) {
  ABSL_ASSIGN_OR_RETURN(
      const std::string now,
      ranks.BroadcastText(absl::StrCat(absl::ToUnixNanos(absl::Now())), comm::Rank(0), "the time"));
  int64_t start = 0;
  if (!absl::SimpleAtoi(now, &start)) return absl::InternalError("rank 0 sent no time");
  return std::unique_ptr<TraceFile>(new TraceFile(ranks, absl::FromUnixNanos(start)));
}

absl::Status TraceFile::Flush(const RunFolder* folder) {
  ABSL_ASSIGN_OR_RETURN(const std::string own, trace_.TakeJson(ranks_.rank().value()));
  if (bytes_ >= kMaxBytes) return absl::OkStatus();
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    ABSL_ASSIGN_OR_RETURN(const std::string events,
                          ranks_.BroadcastText(own, comm::Rank(rank), "the trace"));
    if (folder != nullptr && !events.empty()) {
      ABSL_RETURN_IF_ERROR(folder->Append(kTraceFile, (bytes_ == 0 ? "[\n" : ",\n") + events));
    }
    bytes_ += std::ssize(events);
  }
  return absl::OkStatus();
}

absl::Status TraceFile::Close(const RunFolder* folder) const {
  return folder == nullptr || bytes_ == 0 ? absl::OkStatus() : folder->Append(kTraceFile, "\n]\n");
}

}  // namespace shard8::train
