#include "comm/threads/meeting.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/threads/task.h"

namespace shard8::comm::threads {
namespace {

constexpr std::pair<int, int> kEveryone = {-1, -1};

bool IsTaken(const Seat& seat) { return !seat.signature.empty(); }

}  // namespace

Group::Group(std::shared_ptr<Family> family, std::vector<int> world_ranks)
    : family_(std::move(family)),
      world_ranks_(std::move(world_ranks)),
      left_(size()),
      issued_(size()) {}

absl::StatusOr<Ticket> Group::JoinCollective(int rank, Seat seat) {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return Join(rank, kEveryone, std::move(ranks), rank, std::move(seat));
}

absl::StatusOr<Ticket> Group::JoinTransfer(int rank, int sender, int receiver, Seat seat) {
  return Join(rank, {sender, receiver}, {sender, receiver}, rank == sender ? 0 : 1,
              std::move(seat));
}

absl::StatusOr<Ticket> Group::Join(int rank, Channel channel, std::vector<int> ranks, int index,
                                   Seat seat) {
  const std::lock_guard lock(family_->mutex);
  if (!family_->status.ok()) return family_->status;
  const int64_t sequence = issued_[rank][channel]++;
  const auto entry = incomplete_.try_emplace({channel, sequence}).first;
  if (entry->second == nullptr) {
    const size_t count = ranks.size();
    entry->second = std::make_shared<Meeting>(std::move(ranks), std::vector<Seat>(count),
                                              std::vector<bool>(count));
  }
  const std::shared_ptr<Meeting> meeting = entry->second;

  const auto earlier = std::ranges::find_if(meeting->seats, IsTaken);
  if (earlier != meeting->seats.end() && earlier->signature != seat.signature) {
    family_->Fail(absl::FailedPreconditionError(
        absl::StrFormat("ranks disagree on an operation: rank %d issued %s, but rank %d issued %s",
                        world_ranks_[meeting->ranks[earlier - meeting->seats.begin()]],
                        earlier->signature, world_ranks_[rank], seat.signature)));
    return family_->status;
  }
  meeting->seats[index] = std::move(seat);
  if (++meeting->arrived == std::ssize(meeting->seats)) {
    incomplete_.erase(entry);
    for (const Seat& taken : meeting->seats) {
      if (taken.record != nullptr) taken.record->complete = true;
    }
    family_->changed.notify_all();
  }
  return Ticket{meeting, index,
                std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(family_->timeout)};
}

// An error if the ranks that are missing from a meeting will not come.
absl::Status Group::Absence(const Ticket& ticket) const {
  const Meeting& meeting = *ticket.meeting;
  const int waiting = world_ranks_[meeting.ranks[ticket.seat]];
  const std::string& signature = meeting.seats[ticket.seat].signature;
  std::vector<int> missing;
  for (size_t seat = 0; seat < meeting.seats.size(); ++seat) {
    if (IsTaken(meeting.seats[seat])) continue;
    const int rank = meeting.ranks[seat];
    if (left_[rank]) {
      return absl::AbortedError(
          absl::StrFormat("rank %d closed its communicator without joining rank %d's %s",
                          world_ranks_[rank], waiting, signature));
    }
    missing.push_back(world_ranks_[rank]);
  }
  if (std::chrono::steady_clock::now() < ticket.deadline) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrFormat("rank %d waited %v in %s; missing ranks: %s",
                                                     waiting, family_->timeout, signature,
                                                     absl::StrJoin(missing, ", ")));
}

// Returns false if every task is claimed. A rank's own comes first, since that data is in its
// cache.
bool Group::RunTask(const Ticket& ticket, std::unique_lock<std::mutex>& lock) {
  Meeting& meeting = *ticket.meeting;
  const int count = static_cast<int>(meeting.seats.size());
  for (int offset = 0; offset < count; ++offset) {
    const int task = (ticket.seat + offset) % count;
    if (meeting.claimed[task]) continue;
    meeting.claimed[task] = true;
    ++meeting.running;
    lock.unlock();
    const absl::Status status = QueueTask(meeting.seats, task);
    lock.lock();
    --meeting.running;
    if (status.ok()) {
      ++meeting.finished;
    } else {
      family_->Fail(status);
    }
    if (meeting.running == 0) family_->changed.notify_all();
    return true;
  }
  return false;
}

absl::Status Group::Complete(const Ticket& ticket) {
  const Meeting& meeting = *ticket.meeting;
  std::unique_lock lock(family_->mutex);
  while (meeting.finished < std::ssize(meeting.seats)) {
    if (!family_->status.ok()) {
      if (meeting.running == 0) return family_->status;
      family_->changed.wait(lock);
    } else if (meeting.arrived == std::ssize(meeting.seats)) {
      if (!RunTask(ticket, lock)) family_->changed.wait(lock);
    } else if (const absl::Status absence = Absence(ticket); !absence.ok()) {
      family_->Fail(absence);
    } else {
      family_->changed.wait_until(lock, ticket.deadline);
    }
  }
  return absl::OkStatus();
}

bool Group::HasQueuedTasks(const Ticket& ticket) const {
  const std::lock_guard lock(family_->mutex);
  return ticket.meeting->finished > 0;
}

std::shared_ptr<Group> Group::Child(Meeting& meeting, int color, const std::vector<int>& members) {
  const std::lock_guard lock(family_->mutex);
  std::shared_ptr<Group>& child = meeting.children[color];
  if (child == nullptr) {
    std::vector<int> world_ranks;
    world_ranks.reserve(members.size());
    for (const int member : members) world_ranks.push_back(world_ranks_[member]);
    child = std::make_shared<Group>(family_, std::move(world_ranks));
  }
  return child;
}

void Group::Leave(int rank) {
  const std::lock_guard lock(family_->mutex);
  left_[rank] = true;
  family_->changed.notify_all();
}

absl::Status Group::status() const {
  const std::lock_guard lock(family_->mutex);
  return family_->status;
}

void Group::Abort(int rank, const absl::Status& cause) {
  const std::lock_guard lock(family_->mutex);
  family_->Fail(AbortedBy(Rank(world_ranks_[rank]), cause));
}

}  // namespace shard8::comm::threads
