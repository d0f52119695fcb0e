#include "comm/threads/threads.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "comm/threads/group.h"
#include "comm/transport.h"

namespace shard8::comm::threads {
namespace {

static_assert(kMaxRanks <= kMaxInputs);

// Longer than a sleeping thread takes to wake, which in a virtual machine can be hundreds of
// microseconds. Otherwise each rank falls asleep while the other wakes, at every operation.
// Yielding is no substitute: on a busy machine it gives away a whole time slice.
constexpr std::chrono::milliseconds kSpin(1);

// One rank's end of a group. Its operations in flight keep it alive, since other ranks may use its
// lane until those are complete.
struct Member {
  std::shared_ptr<Group> group;
  std::shared_ptr<Lane> lane;
};

class ThreadWork final : public Work {
 public:
  explicit ThreadWork(std::shared_ptr<const Member> member) : member_(std::move(member)) {}

  void Add(Ticket ticket) { tickets_.push_back(std::move(ticket)); }

  absl::Status Wait(Stream& stream) override {
    // Even after an error, no task may use this rank's buffers once the stream has passed this.
    absl::Status status;
    if (!complete_) {
      for (const Ticket& ticket : tickets_) status.Update(member_->group->Complete(ticket));
      complete_ = status.ok();
    }
    for (const Ticket& ticket : tickets_) {
      if (!complete_ && ticket.meeting->Count(Meeting::State::kQueued) == 0) continue;
      for (const Seat& seat : ticket.meeting->seats) status.Update(stream.WaitFor(*seat.done));
    }
    return status;
  }

 private:
  std::shared_ptr<const Member> member_;
  absl::InlinedVector<Ticket, 1> tickets_;
  bool complete_ = false;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Group> group, int rank, std::shared_ptr<Lane> lane)
      : group_(*group),
        rank_(rank),
        device_(lane->stream->device()),
        member_(std::make_shared<Member>(std::move(group), std::move(lane))) {}
  ~ThreadTransport() override { group_.Leave(rank_); }

  Device& device() const override { return device_; }
  Rank rank() const override { return Rank(rank_); }
  int size() const override { return group_.size(); }
  absl::Status status() const override { return group_.status(); }
  Alarm* alarm() const override { return nullptr; }

  absl::StatusOr<std::unique_ptr<Work>> Start(Stream& stream, const Collective& collective,
                                              std::shared_ptr<Record> record) override {
    ABSL_ASSIGN_OR_RETURN(Ticket ticket,
                          Join(group_.collectives(), rank_, stream, collective, std::move(record)));
    auto work = std::make_unique<ThreadWork>(member_);
    work->Add(std::move(ticket));
    return work;
  }

  absl::StatusOr<std::unique_ptr<Work>> Exchange(
      Stream& stream, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records) override {
    auto work = std::make_unique<ThreadWork>(member_);
    for (size_t i = 0; i < messages.size(); ++i) {
      absl::StatusOr<Ticket> ticket = JoinTransfer(stream, messages[i], records[i]);
      if (!ticket.ok()) {
        Abort(ticket.status());  // The earlier messages cannot be taken back.
        work->Wait(stream).IgnoreError();
        return ticket.status();
      }
      work->Add(*std::move(ticket));
    }
    return work;
  }

  absl::StatusOr<std::unique_ptr<Transport>> Split(int color, int key) override {
    ABSL_RETURN_IF_ERROR(status());
    group_.collectives().Upcoming(rank_).seats[rank_] = {.color = color, .key = key};
    ABSL_ASSIGN_OR_RETURN(const Ticket ticket, group_.Join(group_.collectives(), rank_));
    ABSL_RETURN_IF_ERROR(group_.Complete(ticket));
    if (color < 0) return nullptr;
    const std::vector<Seat>& seats = ticket.meeting->seats;
    std::vector<int> members;
    for (int member = 0; member < size(); ++member) {
      if (seats[member].color == color) members.push_back(member);
    }
    std::ranges::stable_sort(members, {}, [&](int member) { return seats[member].key; });
    const auto rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
    return std::make_unique<ThreadTransport>(group_.Child(*ticket.meeting, color, members), rank,
                                             member_->lane);
  }

  // A stream waits for an operation only once all of its tasks are queued, so it cannot be stuck.
  absl::Status Await(Stream& stream) override { return stream.Synchronize(); }

  void Abort(const absl::Status& cause) override { group_.Abort(rank_, cause); }

 private:
  absl::StatusOr<Ticket> Join(Channel& channel, int index, Stream& stream, const Collective& call,
                              std::shared_ptr<Record> record) {
    ABSL_RETURN_IF_ERROR(status());
    Seat& seat = channel.Upcoming(index).seats[index];
    if (seat.done == nullptr) {
      ABSL_ASSIGN_OR_RETURN(seat.ready, device_.CreateEvent());
      ABSL_ASSIGN_OR_RETURN(seat.done, device_.CreateEvent());
    }
    ABSL_RETURN_IF_ERROR(stream.Record(*seat.ready));
    seat.call = call;
    seat.digest = record->digest;
    seat.record = std::move(record);
    seat.lane = member_->lane.get();
    return group_.Join(channel, index);
  }

  // A transfer is a broadcast in a meeting of two.
  absl::StatusOr<Ticket> JoinTransfer(Stream& stream, const Message& message,
                                      std::shared_ptr<Record> record) {
    const Collective call = {
        .kind = Collective::Kind::kBroadcast, .send = message.view, .receive = message.view};
    const int peer = message.peer.value();
    const bool sends = message.direction == Message::Direction::kSend;
    return Join(group_.Transfers(sends ? rank_ : peer, sends ? peer : rank_), sends ? 0 : 1, stream,
                call, std::move(record));
  }

  Group& group_;
  const int rank_;
  Device& device_;
  const std::shared_ptr<const Member> member_;
};

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    absl::Span<Device* const> devices, const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  if (devices.empty() || devices.size() > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a process runs from 1 to %d ranks, not %d", kMaxRanks, devices.size()));
  }
  auto family = std::make_shared<Family>();
  family->timeout = options.timeout;
  // With too few cores, the awaited rank may need the one that would spin.
  if (devices.size() <= std::thread::hardware_concurrency()) family->spin = kSpin;
  std::vector<int> ranks(devices.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const auto group = std::make_shared<Group>(family, ranks);

  std::vector<std::unique_ptr<Communicator>> communicators;
  for (const int rank : ranks) {
    Device* device = devices[rank];
    if (device == nullptr || !device->SharesMemoryWith(*devices.front())) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "rank %d needs a device that shares memory with rank 0's: all CPUs, or one GPU", rank));
    }
    auto lane = std::make_shared<Lane>();
    ABSL_ASSIGN_OR_RETURN(lane->stream, device->CreateHighPriorityStream());
    ABSL_ASSIGN_OR_RETURN(lane->kernels, KernelsFor(*device));
    communicators.push_back(std::make_unique<Communicator>(
        std::make_unique<ThreadTransport>(group, rank, std::move(lane)), options));
  }
  return communicators;
}

}  // namespace shard8::comm::threads
