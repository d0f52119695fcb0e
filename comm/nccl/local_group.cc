#include "comm/nccl/local_group.h"

#include <algorithm>
#include <chrono>

#include "absl/status/status_macros.h"

namespace shard8::comm::nccl {
namespace {

absl::Status WaitUntil(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                       KeepWaiting keep_waiting, absl::FunctionRef<bool()> ready) {
  while (!changed.wait_for(lock, std::chrono::milliseconds(5), ready)) {
    ABSL_RETURN_IF_ERROR(keep_waiting());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status HostBarrier::ArriveAndWait(KeepWaiting keep_waiting) {
  std::unique_lock lock(mutex_);
  const int64_t complete = (arrivals_ / size_ + 1) * size_;
  if (++arrivals_ == complete) changed_.notify_all();
  return WaitUntil(lock, changed_, keep_waiting, [&] { return arrivals_ >= complete; });
}

void LocalGroup::Offer(Rank rank, absl::Span<const Message> messages) {
  const std::lock_guard lock(mutex_);
  std::map<Rank, std::pair<Part, Part>> matched;  // By peer: this rank's part, and the peer's.
  for (int index = 0; index < std::ssize(messages); ++index) {
    const Message& message = messages[index];
    std::vector<Unmatched>& waiting = ranks_[message.peer.value()].unmatched;
    const auto other = std::ranges::find_if(waiting, [&](const Unmatched& candidate) {
      return candidate.peer == rank && candidate.direction != message.direction;
    });
    if (other == waiting.end()) {
      ranks_[rank.value()].unmatched.push_back({index, message.direction, message.peer});
      continue;
    }
    matched[message.peer].first.messages.push_back(index);
    matched[message.peer].second.messages.push_back(other->index);
    waiting.erase(other);
  }
  for (auto& [peer, parts] : matched) {
    auto& [own, theirs] = parts;
    own.barrier = theirs.barrier = std::make_shared<HostBarrier>(2);
    std::ranges::sort(theirs.messages);
    ranks_[rank.value()].parts.push_back(std::move(own));
    ranks_[peer.value()].parts.push_back(std::move(theirs));
  }
  changed_.notify_all();
}

absl::StatusOr<LocalGroup::Part> LocalGroup::TakePart(Rank rank, KeepWaiting keep_waiting) {
  std::unique_lock lock(mutex_);
  std::deque<Part>& parts = ranks_[rank.value()].parts;
  ABSL_RETURN_IF_ERROR(WaitUntil(lock, changed_, keep_waiting, [&] { return !parts.empty(); }));
  Part part = std::move(parts.front());
  parts.pop_front();
  return part;
}

std::shared_ptr<LocalGroup> LocalGroup::Child(int64_t split, int color, int size) {
  const std::lock_guard lock(mutex_);
  ChildState& child = children_[{split, color}];
  if (child.group == nullptr) child.group = std::make_shared<LocalGroup>(size);
  std::shared_ptr<LocalGroup> group = child.group;
  if (++child.takers == size) children_.erase({split, color});
  return group;
}

}  // namespace shard8::comm::nccl
