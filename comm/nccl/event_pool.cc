#include "comm/nccl/event_pool.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace shard8::comm::nccl {
namespace {

constexpr size_t kMaxNewlyTaken = 4096;

}  // namespace

absl::StatusOr<std::shared_ptr<Event>> EventPool::Take() {
  ABSL_RETURN_IF_ERROR(newly_taken_ < kMaxNewlyTaken ? Reserve(1) : Reclaim());
  ++newly_taken_;
  taken_.push_back(std::move(spare_.back()));
  spare_.pop_back();
  return taken_.back();
}

absl::Status EventPool::Reclaim() {
  const auto unused =
      std::ranges::partition(taken_, [](const auto& event) { return event.use_count() > 1; });
  spare_.insert(spare_.end(), unused.begin(), unused.end());
  taken_.erase(unused.begin(), unused.end());
  return Reserve(std::exchange(newly_taken_, 0));
}

absl::Status EventPool::Reserve(size_t count) {
  while (spare_.size() < count) {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Event> event, device_.CreateEvent());
    spare_.push_back(std::move(event));
  }
  return absl::OkStatus();
}

}  // namespace shard8::comm::nccl
