#include "comm/nccl/supervisor.h"

#include <future>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/start_thread.h"
#include "device/cuda/check.h"

namespace shard8::comm::nccl {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(10);
// Ending a communicator can hang inside NCCL when a peer is gone. It is then left behind.
constexpr std::chrono::seconds kMaxEnding(30);
constexpr std::chrono::seconds kMaxAborting(3);

ncclResult_t Poll(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  const ncclResult_t result = comm == nullptr ? ncclSuccess : ncclCommGetAsyncError(comm, &state);
  return result == ncclSuccess ? state : result;
}

// Polls until the call that returned `result` is complete. From the deadline on it leaves `comm`
// alone, which its owner may then have destroyed.
ncclResult_t Settle(ncclComm_t comm, ncclResult_t result,
                    std::chrono::steady_clock::time_point deadline) {
  if (result == ncclSuccess) result = ncclInProgress;
  while (result == ncclInProgress && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
    result = Poll(comm);
  }
  return result;
}

void Destroy(ncclComm_t comm) {
  const auto deadline = std::chrono::steady_clock::now() + kMaxEnding / 2;
  const ncclResult_t result = Settle(comm, ncclCommFinalize(comm), deadline);
  (result == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
}

}  // namespace

void Alarm::Raise(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  status_.Update(error);
}

absl::Status Alarm::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

Supervisor::Supervisor(Device& device, Rank rank, absl::Duration timeout,
                       std::shared_ptr<Alarm> alarm)
    : device_(device),
      ordinal_(device.ordinal()),
      rank_(rank),
      timeout_(timeout),
      alarm_(std::move(alarm)),
      events_(device) {
  alarm_->Raise(StartThread(progress_, [this] {
    while (Pause()) alarm_->Raise(NoteProgress());
  }));
  alarm_->Raise(StartThread(deadlines_, [this] { KeepDeadlines(); }));
}

Supervisor::~Supervisor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::jthread* thread : {&progress_, &deadlines_}) {
    if (thread->joinable()) thread->join();
  }
  EndAll();
}

Handle& Supervisor::Add(Handle handle) {
  const std::lock_guard lock(nccl_mutex_);
  return handles_.emplace_back(handle);
}

void Supervisor::Release(Handle& handle) {
  if (latest_ != nullptr) cudaEventSynchronize(cuda::NativeEvent(*latest_));
  if (!handle.owned && !status().ok()) EndAll();
  const std::lock_guard lock(nccl_mutex_);
  if (!handle.owned) handle.comm = nullptr;
}

absl::Status Supervisor::Fail(const absl::Status& error) {
  alarm_->Raise(error);
  return status();
}

void Supervisor::Abort(const absl::Status& cause) { alarm_->Raise(AbortedBy(rank_, cause)); }

absl::Status Supervisor::Failure(std::string_view what, ncclResult_t result,
                                 ncclComm_t comm) const {
  return absl::InternalError(absl::StrFormat("rank %v, %s: NCCL: %s. %s", rank_, what,
                                             ncclGetErrorString(result), ncclGetLastError(comm)));
}

absl::Status Supervisor::Late(std::string_view what) const {
  return absl::DeadlineExceededError(
      absl::StrFormat("rank %v waited %v in %s", rank_, timeout_, what));
}

absl::Status Supervisor::Call(Handle& handle, std::string_view what,
                              absl::FunctionRef<ncclResult_t()> call) {
  ABSL_RETURN_IF_ERROR(cuda::Activate(ordinal_));
  const auto deadline = Clock::now() + absl::ToChronoNanoseconds(timeout_);
  for (bool called = false; Clock::now() < deadline || !called; called = true) {
    if (called) std::this_thread::yield();
    const std::lock_guard lock(nccl_mutex_);
    ABSL_RETURN_IF_ERROR(status());  // After a failure the communicator may be gone.
    ncclResult_t result = called ? ncclSuccess : call();
    if (result == ncclSuccess) result = Poll(handle.comm);
    if (result == ncclSuccess) return absl::OkStatus();
    if (result != ncclInProgress) return Fail(Failure(what, result, handle.comm));
  }
  return Fail(Late(what));
}

absl::StatusOr<std::shared_ptr<Event>> Supervisor::Enqueue(
    Handle& handle, Stream& stream, absl::Span<const std::shared_ptr<Record>> records,
    absl::FunctionRef<ncclResult_t()> call) {
  const auto deadline = Clock::now() + absl::ToChronoNanoseconds(timeout_);
  std::string what = absl::StrJoin(records, " and ", [](std::string* out, const auto& record) {
    out->append(record->operation.Signature());
  });
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Event> done, events_.Take());
  if (latest_ != nullptr) {
    ABSL_RETURN_IF_ERROR(stream.WaitFor(*latest_));
  }
  ABSL_RETURN_IF_ERROR(Call(handle, what, call));
  if (const absl::Status recorded = stream.Record(*done); !recorded.ok()) return Fail(recorded);
  latest_ = done;
  const std::lock_guard lock(mutex_);
  in_flight_.push_back({done, deadline, std::move(what), {records.begin(), records.end()}});
  return done;
}

absl::Status Supervisor::Await(Stream& stream) {
  absl::Status synchronized = stream.Synchronize();
  if (synchronized.ok()) {
    alarm_->Raise(NoteProgress());  // `in_flight_` lets go of its events.
    synchronized = events_.Reclaim();
  }
  ABSL_RETURN_IF_ERROR(status());
  return synchronized;
}

bool Supervisor::Pause() {
  std::unique_lock lock(mutex_);
  return !wake_.wait_for(lock, kWatchInterval, [&] { return stopping_; });
}

std::optional<Supervisor::InFlight> Supervisor::Oldest() {
  const std::lock_guard lock(mutex_);
  return in_flight_.empty() ? std::nullopt : std::optional(in_flight_.front());
}

absl::Status Supervisor::NoteProgress() {
  const std::lock_guard progress(progress_mutex_);
  ABSL_RETURN_IF_ERROR(cuda::Activate(ordinal_));
  while (const std::optional<InFlight> oldest = Oldest()) {
    const cudaError_t result = cudaEventQuery(cuda::NativeEvent(*oldest->done));
    if (result == cudaErrorNotReady) {
      const std::lock_guard lock(nccl_mutex_);
      for (const Handle& handle : handles_) {
        // Polling changes a communicator, so it would race with the owner of a borrowed one.
        const ncclResult_t state =
            handle.owned && !handle.awaits_split ? Poll(handle.comm) : ncclSuccess;
        if (state != ncclSuccess && state != ncclInProgress) {
          return Failure(oldest->what, state, handle.comm);
        }
      }
      break;
    }
    ABSL_RETURN_IF_ERROR(cuda::Check(result, "work on the GPU failed"));
    ABSL_RETURN_IF_ERROR(status());  // An abort also ends the work.
    for (const auto& record : oldest->records) record->complete = true;
    const std::lock_guard lock(mutex_);
    in_flight_.pop_front();
  }
  return absl::OkStatus();
}

void Supervisor::KeepDeadlines() {
  while (status().ok()) {
    if (!Pause()) return;
    const std::lock_guard lock(mutex_);
    if (!in_flight_.empty() && Clock::now() > in_flight_.front().deadline) {
      alarm_->Raise(Late(in_flight_.front().what));
    }
  }
  EndAll();
}

void Supervisor::EndAll() {
  for (const bool awaiting_split : {false, true}) End(awaiting_split);
}

// A thread for each, since one communicator's work may be queued behind another's.
void Supervisor::End(bool awaiting_split) {
  const std::lock_guard lock(nccl_mutex_);
  const bool failed = !status().ok();
  const auto deadline = Clock::now() + (failed ? kMaxAborting : kMaxEnding);
  const auto last_poll = deadline - std::chrono::seconds(1);
  std::vector<std::future<void>> endings;
  for (Handle& handle : handles_) {
    if (handle.awaits_split != awaiting_split || handle.comm == nullptr) continue;
    const auto end = std::make_shared<std::packaged_task<void()>>([handle, failed, last_poll] {
      if (handle.owned && failed) ncclCommAbort(handle.comm);
      if (handle.owned && !failed) Destroy(handle.comm);
      // Its owner may destroy it only once the revocation is complete.
      if (!handle.owned) {
        Settle(handle.comm, ncclCommRevoke(handle.comm, NCCL_REVOKE_DEFAULT), last_poll);
      }
    });
    handle.comm = nullptr;
    endings.push_back(end->get_future());
    if (std::jthread thread; StartThread(thread, [end] { (*end)(); }).ok()) {
      thread.detach();
    } else {
      (*end)();
    }
  }
  for (const std::future<void>& ending : endings) ending.wait_until(deadline);
}

}  // namespace shard8::comm::nccl
