#include "comm/nccl/supervisor.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "comm/start_thread.h"
#include "device/cuda/check.h"

namespace shard8::comm::nccl {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(10);

constexpr std::string_view kHiddenPeers =
    ". NCCL must see every GPU that the job uses on a host; under Slurm, ask for them with "
    "--gpus-per-node, not --gpus-per-task or --gpu-bind";

}  // namespace

Supervisor::Supervisor(Device& device, Rank rank, absl::Duration timeout,
                       std::shared_ptr<Alarm> alarm)
    : device_(device),
      ordinal_(device.ordinal()),
      rank_(rank),
      timeout_(timeout),
      alarm_(std::move(alarm)),
      order_(DeviceOrder::Of(device)),
      membership_(order_->Join(alarm_)),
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
  KeepUnfinishedSplits(handles_);
}

Handle& Supervisor::Add(Handle handle) {
  const std::lock_guard lock(nccl_mutex_);
  return handles_.emplace_back(handle);
}

void Supervisor::WaitForOperations() {
  if (latest_ != nullptr) cudaEventSynchronize(cuda::NativeEvent(*latest_));
}

void Supervisor::Release(Handle& handle) {
  WaitForOperations();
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
  const std::string detail = ncclGetLastError(comm);
  return absl::InternalError(absl::StrFormat(
      "rank %v, %s: NCCL: %s. %s%s", rank_, what, ncclGetErrorString(result), detail,
      absl::StrContains(detail, "invalid device ordinal") ? kHiddenPeers : ""));
}

absl::Status Supervisor::Late(std::string_view what) const {
  return absl::DeadlineExceededError(
      absl::StrFormat("rank %v waited %v in %s", rank_, timeout_, what));
}

std::function<absl::Status()> Supervisor::StartDeadline(std::string what) {
  const auto deadline = Clock::now() + absl::ToChronoNanoseconds(timeout_);
  return [this, deadline, what = std::move(what)] {
    return Clock::now() < deadline ? status() : Fail(Late(what));
  };
}

absl::Status Supervisor::CallAndPoll(Handle& handle, std::string_view what,
                                     absl::FunctionRef<ncclResult_t()> call) {
  const auto deadline = Clock::now() + absl::ToChronoNanoseconds(timeout_);
  for (bool called = false; Clock::now() < deadline || !called; called = true) {
    if (called) std::this_thread::yield();
    const std::lock_guard lock(nccl_mutex_);
    ABSL_RETURN_IF_ERROR(status());  // After a failure the communicator may be gone.
    // An error from before the call leaves a borrowed communicator in a state that can be revoked.
    ncclResult_t result = called || handle.owned ? ncclSuccess : Poll(handle.comm);
    if (!called && (result == ncclSuccess || result == ncclInProgress)) {
      handle.in_call = true;
      result = call();
    }
    if (result == ncclSuccess) result = Poll(handle.comm);
    if (result == ncclSuccess) {
      handle.in_call = false;
      return absl::OkStatus();
    }
    if (result != ncclInProgress) return Fail(Failure(what, result, handle.comm));
  }
  return Fail(Late(what));
}

absl::Status Supervisor::Call(Handle& handle, std::string_view what,
                              absl::FunctionRef<ncclResult_t()> call) {
  ABSL_RETURN_IF_ERROR(cuda::Activate(ordinal_));
  absl::Status result = CallAndPoll(handle, what, call);
  if (result.ok() || handle.owned) return result;
  EndAll();  // So that the owner may act on the error at once.
  if (!handle.in_call) return result;
  return absl::Status(
      result.code(),
      absl::StrCat(result.message(), "; NCCL cannot revoke the borrowed communicator ",
                   "during that call, so end it now with ncclCommAbort"));
}

absl::StatusOr<std::shared_ptr<Event>> Supervisor::Enqueue(Handle& handle, Stream& stream,
                                                           Launch launch,
                                                           absl::FunctionRef<ncclResult_t()> call) {
  ABSL_RETURN_IF_ERROR(status());
  const auto deadline = Clock::now() + absl::ToChronoNanoseconds(timeout_);
  const auto meet = [&] {
    return launch.barrier == nullptr ? absl::OkStatus()
                                     : launch.barrier->ArriveAndWait(StartDeadline(launch.what));
  };
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Event> done, events_.Take());
  ABSL_RETURN_IF_ERROR(order_->WaitForLatest(stream));
  ABSL_RETURN_IF_ERROR(meet());
  ABSL_RETURN_IF_ERROR(Call(handle, launch.what, call));
  ++membership_->in_flight;
  ABSL_RETURN_IF_ERROR(meet());
  if (const absl::Status recorded = stream.Record(*done); !recorded.ok()) return Fail(recorded);
  order_->SetLatest(latest_ = done);
  const std::lock_guard lock(mutex_);
  in_flight_.push_back({done, deadline, std::move(launch.what), std::move(launch.records)});
  return done;
}

absl::Status Supervisor::Await(Stream& stream) {
  absl::Status synchronized = stream.Synchronize();
  order_->SpreadFailure();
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
    --membership_->in_flight;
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
  order_->SpreadFailure();
  const std::lock_guard lock(nccl_mutex_);
  EndHandles(handles_, /*failed=*/!status().ok());
}

}  // namespace shard8::comm::nccl
