#include "comm/threads/group.h"

#include <sched.h>

#include <numeric>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "device/within.h"

namespace shard8::comm::threads {
namespace {

using Clock = std::chrono::steady_clock;
using State = Meeting::State;

std::vector<int> RanksBelow(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::string SignatureOf(const Seat& seat) {
  return seat.record == nullptr ? "split" : SharedSignature(seat.record->operation);
}

void MarkComplete(const Seat& seat) {
  if (seat.record != nullptr) seat.record->complete.store(true, std::memory_order_release);
}

}  // namespace

void Family::Fail(const absl::Status& error) {
  status.Update(error);
  failed = true;
  changed.notify_all();
}

void Family::Wake() {
  if (sleepers == 0) return;
  {
    // Also waits for a rank that has looked at its meeting to be asleep.
    const std::lock_guard lock(mutex);
    waker_core = sched_getcpu();
  }
  changed.notify_all();
}

Group::Group(std::shared_ptr<Family> family, std::vector<int> world_ranks)
    : family_(std::move(family)),
      world_ranks_(std::move(world_ranks)),
      left_(size()),
      collectives_(RanksBelow(size())) {}

Channel& Group::Transfers(int sender, int receiver) {
  const std::lock_guard lock(family_->mutex);
  return transfers_.try_emplace({sender, receiver}, std::vector{sender, receiver}).first->second;
}

absl::StatusOr<Ticket> Group::Join(Channel& channel, int seat) {
  Meeting& meeting = channel.Upcoming(seat);
  const std::vector<Seat>& seats = meeting.seats;
  int first = -1;
  if (!meeting.first.compare_exchange_strong(first, seat) &&
      seats[first].digest != seats[seat].digest) {
    return Fail(
        Tagged(kMismatchTag,
               absl::FailedPreconditionError(absl::StrFormat(
                   "ranks disagree on an operation: rank %d issued %s, but rank %d issued %s",
                   world_ranks_[channel.rank(first)], SignatureOf(seats[first]),
                   world_ranks_[channel.rank(seat)], SignatureOf(seats[seat])))));
  }
  channel.Advance(seat);
  Ticket ticket = {.meeting = {&meeting, {&channel}}, .seat = seat};
  meeting.states[seat].store(State::kTaken, std::memory_order_relaxed);
  if (++meeting.arrived < meeting.size()) return ticket;
  for (const Seat& taken : seats) MarkComplete(taken);
  family_->Wake();
  return ticket;
}

// An error if the ranks that are missing from a meeting will not come. Needs the family's mutex.
absl::Status Group::Absence(const Ticket& ticket, bool late) const {
  const Meeting& meeting = *ticket.meeting;
  const int waiting = world_ranks_[ticket.channel().rank(ticket.seat)];
  const Seat& own = meeting.seats[ticket.seat];
  std::vector<int> missing;
  for (int seat = 0; seat < meeting.size(); ++seat) {
    if (meeting.states[seat] != State::kEmpty) continue;
    const int rank = ticket.channel().rank(seat);
    if (left_[rank]) {
      return absl::AbortedError(
          absl::StrFormat("rank %d closed its communicator without joining rank %d's %s",
                          world_ranks_[rank], waiting, SignatureOf(own)));
    }
    if (late) missing.push_back(world_ranks_[rank]);
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrFormat("rank %d waited %v in %s; missing ranks: %s",
                                                     waiting, family_->timeout, SignatureOf(own),
                                                     absl::StrJoin(missing, ", ")));
}

// Runs those that no rank has claimed. A rank's own comes first, since that data is in its cache.
void Group::RunTasks(const Ticket& ticket) {
  Meeting& meeting = *ticket.meeting;
  MarkComplete(meeting.seats[ticket.seat]);  // The last rank to arrive may not have got to it yet.
  for (int offset = 0; offset < meeting.size(); ++offset) {
    const int task = (ticket.seat + offset) % meeting.size();
    std::atomic<State>& state = meeting.states[task];
    State unclaimed = State::kTaken;
    if (state != unclaimed || !state.compare_exchange_strong(unclaimed, State::kRunning)) continue;
    // A rank that saw a failure before this claim may have freed its buffers.
    const absl::Status status = family_->failed ? this->status() : QueueTask(meeting.seats, task);
    if (!status.ok()) Fail(status).IgnoreError();
    state = status.ok() ? State::kQueued : State::kDropped;
    if (meeting.Count(State::kRunning) == 0) family_->Wake();
  }
}

// Until something changes, unless there is already something for `Complete` to do.
void Group::Sleep(const Ticket& ticket, WaitClock& clock) {
  const Meeting& meeting = *ticket.meeting;
  std::unique_lock lock(family_->mutex);
  ++family_->sleepers;
  if (family_->failed || meeting.arrived == meeting.size()) {
    if (meeting.Count(State::kRunning) > 0) family_->changed.wait(lock);
  } else if (const absl::Status absence = Absence(ticket, clock.TimedOut()); !absence.ok()) {
    family_->Fail(absence);
  } else {
    family_->changed.wait_for(lock, clock.interval());
  }
  --family_->sleepers;
  family_->crowded = family_->waker_core == sched_getcpu();
}

absl::Status Group::Complete(const Ticket& ticket) {
  const Meeting& meeting = *ticket.meeting;
  std::optional<Clock::time_point> start;
  std::optional<WaitClock> clock;
  while (true) {
    if (meeting.arrived == meeting.size()) RunTasks(ticket);
    const bool stopped = family_->failed && meeting.Count(State::kRunning) == 0;
    if (meeting.Count(State::kQueued) == meeting.size()) return absl::OkStatus();
    if (stopped) return status();
    const Clock::time_point now = Clock::now();
    if (!start.has_value()) start = now;
    if (!family_->crowded && now - *start < family_->spin) continue;
    if (!clock.has_value()) clock.emplace(family_->timeout);
    Sleep(ticket, *clock);
  }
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
  if (!family_->failed) return absl::OkStatus();
  const std::lock_guard lock(family_->mutex);
  return family_->status;
}

// Returns the family's first error.
absl::Status Group::Fail(const absl::Status& error) {
  const std::lock_guard lock(family_->mutex);
  family_->Fail(error);
  return family_->status;
}

void Group::Abort(int rank, const absl::Status& cause) {
  Fail(AbortedBy(Rank(world_ranks_[rank]), cause)).IgnoreError();
}

}  // namespace shard8::comm::threads
