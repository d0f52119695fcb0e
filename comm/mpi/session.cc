#include "comm/mpi/session.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "comm/wait_clock.h"
#include "device/within.h"

namespace shard8::comm::mpi {
namespace {

using Clock = std::chrono::steady_clock;

// A wait spins for this long, since MPI moves data only while it is called. Then it naps.
constexpr absl::Duration kSpin = absl::Milliseconds(200);
constexpr std::chrono::microseconds kNap(50);
constexpr std::chrono::milliseconds kMaxAlarmTime(500);

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Session::Create(Device& device, MPI_Comm comm,
                                                         absl::Duration timeout,
                                                         std::unique_ptr<Deputy> initializer) {
  // Requests that a failure leaves behind point into the session, so that one is never freed.
  std::shared_ptr<Session> session(new Session(device, timeout), [](Session* ending) {
    if (ending->Fail(absl::OkStatus()).ok()) delete ending;
  });
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  MPI_Comm_rank(comm, &session->rank_);
  MPI_Comm_size(comm, &session->size_);
  session->finalizes_ = initializer != nullptr;
  session->deputy_ = std::move(initializer);
  if (session->deputy_ == nullptr && level >= MPI_THREAD_SERIALIZED) {
    ABSL_ASSIGN_OR_RETURN(session->deputy_, Deputy::Create());
  }
  ABSL_ASSIGN_OR_RETURN(session->alarms_, session->Duplicate(comm));
  const int result = MPI_Irecv(session->incoming_.data(), sizeof(Alarm), MPI_BYTE, MPI_ANY_SOURCE,
                               0, session->alarms_, &session->listener_);
  if (result != MPI_SUCCESS) return session->Fail(session->Failure("connecting", result));
  session->silent_ = false;
  return session;
}

Session::~Session() {
  MPI_Cancel(&listener_);
  MPI_Wait(&listener_, MPI_STATUS_IGNORE);
  for (MPI_Comm& comm : comms_) MPI_Comm_free(&comm);
  // If this is late, the launcher reports a process that ended without it.
  if (finalizes_) deputy_->Run(timeout_, MPI_Finalize);
}

absl::Status Session::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

absl::Status Session::Note(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  status_.Update(error);
  return status_;
}

absl::Status Session::Fail(const absl::Status& error) {
  absl::Status first = Note(error);
  if (first.ok() || std::exchange(silent_, true)) return first;
  EncodeError(first).copy(outgoing_.data(), sizeof(Alarm) - 1);
  std::vector<MPI_Request> sends(size_, MPI_REQUEST_NULL);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    MPI_Isend(outgoing_.data(), sizeof(Alarm), MPI_BYTE, peer, 0, alarms_, &sends[peer]);
  }
  const auto deadline = Clock::now() + kMaxAlarmTime;
  for (int sent = 0; sent == 0 && Clock::now() < deadline; std::this_thread::yield()) {
    if (MPI_Testall(size_, sends.data(), &sent, MPI_STATUSES_IGNORE) != MPI_SUCCESS) break;
  }
  return first;
}

// Another thread may not call MPI. The rank's own then tells the others at its next call.
void Session::Abort(const absl::Status& cause) {
  const absl::Status error = AbortedBy(Rank(rank_), cause);
  (caller_ == std::this_thread::get_id() ? Fail(error) : Note(error)).IgnoreError();
}

absl::Status Session::Failure(std::string_view what, int result) const {
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  return absl::InternalError(absl::StrFormat("rank %d, %s: %s", rank_, what, text.data()));
}

absl::Status Session::Late(std::string_view what) const {
  return absl::DeadlineExceededError(
      absl::StrFormat("rank %d waited %v in %s", rank_, timeout_, what));
}

absl::Status Session::Advance(Flight& flight) const {
  while (!flight.requests.empty() || !flight.posted_all) {
    if (flight.requests.empty()) {
      ABSL_ASSIGN_OR_RETURN(const int posted, flight.post_more(flight));
      if (posted != MPI_SUCCESS) return Failure(flight.what, posted);
      if (flight.requests.empty()) return absl::OkStatus();
    }
    int done = 0;
    MPI_Status found = {};
    const int result = MPI_Test(&flight.requests.back(), &done, &found);
    if (result != MPI_SUCCESS) return Failure(flight.what, result);
    if (done == 0) return absl::OkStatus();
    if (flight.expected_tag != MPI_ANY_TAG && found.MPI_TAG != flight.expected_tag) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "rank %d, %s: the peer sent another size, type or label", rank_, flight.what));
    }
    flight.requests.pop_back();
  }
  flight.done = true;
  if (flight.record != nullptr) flight.record->complete = true;
  return absl::OkStatus();
}

absl::Status Session::Poll() {
  caller_ = std::this_thread::get_id();
  ABSL_RETURN_IF_ERROR(Fail(absl::OkStatus()));
  for (const auto& flight : flights_) {
    if (const absl::Status status = Advance(*flight); !status.ok()) return Fail(status);
  }
  std::erase_if(flights_, [](const auto& flight) { return flight->done; });
  if (listener_ == MPI_REQUEST_NULL) return absl::OkStatus();
  int heard = 0;
  const int result = MPI_Test(&listener_, &heard, MPI_STATUS_IGNORE);
  if (result != MPI_SUCCESS) return Fail(Failure("listening to the other ranks", result));
  if (heard == 0) return absl::OkStatus();
  silent_ = true;
  return Note(DecodeError(incoming_.data()));
}

absl::Status Session::Launch(std::shared_ptr<Flight> flight, int result) {
  const Flight& launched = *flights_.emplace_back(std::move(flight));
  return result == MPI_SUCCESS ? absl::OkStatus() : Fail(Failure(launched.what, result));
}

absl::Status Session::Wait(const Flight& flight) {
  if (flight.done) return absl::OkStatus();
  WaitClock clock(timeout_);
  while (true) {
    absl::Status status = Poll();
    if (flight.done) return absl::OkStatus();
    if (!status.ok()) return status;
    const absl::Duration waited = clock.Elapsed();
    if (waited > timeout_) return Fail(Late(flight.what));
    if (waited < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

MPI_Comm Session::Adopt(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL) return comm;
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  return comms_.emplace_back(comm);
}

absl::StatusOr<MPI_Comm> Session::Duplicate(MPI_Comm comm) {
  const auto flight = std::make_shared<Flight>("connecting");
  ABSL_RETURN_IF_ERROR(
      Launch(flight, MPI_Comm_idup(comm, &flight->new_comm, flight->NewRequest())));
  ABSL_RETURN_IF_ERROR(Wait(*flight));
  return Adopt(flight->new_comm);
}

absl::StatusOr<MPI_Comm> Session::Split(MPI_Comm comm, int color, int key) {
  // The split itself blocks, and hears no alarm. So all ranks meet first.
  ABSL_RETURN_IF_ERROR(Poll());
  const auto flight = std::make_shared<Flight>("split");
  ABSL_RETURN_IF_ERROR(Launch(flight, MPI_Ibarrier(comm, flight->NewRequest())));
  ABSL_RETURN_IF_ERROR(Wait(*flight));
  const auto split = [=] { return MPI_Comm_split(comm, color, key, &flight->new_comm); };
  const std::optional<int> result = deputy_ == nullptr ? split() : deputy_->Run(timeout_, split);
  if (!result.has_value()) {
    silent_ = true;  // The deputy is still inside MPI.
    return Note(Late("split"));
  }
  if (result != MPI_SUCCESS) return Fail(Failure("split", *result));
  return Adopt(flight->new_comm);
}

absl::StatusOr<std::shared_ptr<Buffer>> Session::TakeWorkspace(int64_t bytes) {
  const auto is_free = [](const auto& workspace) { return workspace.use_count() == 1; };
  for (const auto& workspace : workspaces_) {
    if (is_free(workspace) && workspace->view().count >= bytes) return workspace;
  }
  std::erase_if(workspaces_, is_free);  // All too small, and the new one will serve in their place.
  absl::StatusOr<Buffer> buffer = device_.Allocate(DType::kU8, bytes, Purpose::kWorkspace);
  if (!buffer.ok()) {
    Abort(buffer.status());
    return buffer.status();
  }
  // In the order of their sizes, so that a small operation leaves the large ones free.
  const auto size_of = [](const auto& workspace) { return workspace->view().count; };
  return *workspaces_.insert(std::ranges::upper_bound(workspaces_, bytes, {}, size_of),
                             std::make_shared<Buffer>(*std::move(buffer)));
}

}  // namespace shard8::comm::mpi
