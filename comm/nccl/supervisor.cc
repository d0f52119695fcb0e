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

// What to do about one of NCCL's messages.
std::string_view HintFor(std::string_view message) {
  if (absl::StrContains(message, "invalid device ordinal")) {
    return ". NCCL must see every GPU that the job uses on a host; under Slurm, ask for them with "
           "--gpus-per-node, not --gpus-per-task or --gpu-bind";
  }
  return absl::StrContains(message, "Message truncated")
             ? ". Two ranks may have issued different first calls; set check_collectives to find "
               "out"
             : "";
}

}  // namespace

Supervisor::Supervisor(Device& device, Rank rank, absl::Duration timeout,
                       std::shared_ptr<Alarm> alarm)
    : device_(device),
      ordinal_(device.ordinal()),
      rank_(rank),
      timeout_(timeout),
      clock_(timeout),
      alarm_(std::move(alarm)),
      order_(DeviceOrder::Of(device)) {
  order_->AddHolder(this, [this] { alarm_->Raise(NoteProgress()); });
  alarm_->Raise(StartThread(progress_, [this] {
    while (Pause()) alarm_->Raise(NoteProgress());
  }));
  alarm_->Raise(StartThread(deadlines_, [this] { KeepDeadlines(); }));
}

Supervisor::~Supervisor() {
  order_->RemoveHolder(this);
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
  std::unique_lock lock(nccl_mutex_);
  // What is queued on a communicator that could not be revoked may never end.
  const bool revocable = handle.owned || !handle.in_call;
  lock.unlock();
  if (revocable) WaitForOperations();
  if (handle.owned) return;
  if (!status().ok()) EndAll();
  lock.lock();
  handle.comm = nullptr;
}

absl::Status Supervisor::Fail(const absl::Status& error) {
  alarm_->Raise(error);
  return status();
}

void Supervisor::Abort(const absl::Status& cause) { alarm_->Raise(AbortedBy(rank_, cause)); }

absl::Status Supervisor::Failure(std::string_view what, ncclResult_t result,
                                 ncclComm_t comm) const {
  const std::string detail = ncclGetLastError(comm);
  return absl::InternalError(absl::StrFormat("rank %v, %s: NCCL: %s. %s%s", rank_, what,
                                             ncclGetErrorString(result), detail, HintFor(detail)));
}

absl::Status Supervisor::Late(std::string_view what) const {
  return absl::DeadlineExceededError(
      absl::StrFormat("rank %v waited %v in %s", rank_, timeout_, what));
}

Supervisor::Timed Supervisor::StartTimeout(std::string what) const {
  return {std::move(what), clock_.Elapsed() + timeout_};
}

absl::Status Supervisor::CheckTimeout(const Timed& timed) {
  return clock_.Elapsed() < timed.deadline ? status() : Fail(Late(timed.what));
}

absl::Status Supervisor::CallAndPoll(Handle& handle, const Timed& timed,
                                     absl::FunctionRef<ncclResult_t()> call) {
  const auto& [what, deadline] = timed;
  for (bool called = false; clock_.Elapsed() < deadline || !called; called = true) {
    if (called) std::this_thread::yield();
    const std::lock_guard lock(nccl_mutex_);
    ABSL_RETURN_IF_ERROR(status());  // After a failure the communicator may be gone.
    const ncclResult_t result = called ? PollCall(handle) : StartCall(handle, call);
    if (result == ncclSuccess) return absl::OkStatus();
    if (result != ncclInProgress) return Fail(Failure(what, result, handle.comm));
  }
  return Fail(Late(what));
}

absl::Status Supervisor::Call(Handle& handle, const Timed& timed,
                              absl::FunctionRef<ncclResult_t()> call) {
  alarm_->Raise(cuda::Activate(ordinal_));
  absl::Status result = CallAndPoll(handle, timed, call);
  if (result.ok() || handle.owned) return result;
  EndAll();  // So that the owner may act on the error at once.
  const std::lock_guard lock(nccl_mutex_);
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
  const auto meet = [&] {
    return launch.barrier == nullptr
               ? absl::OkStatus()
               : launch.barrier->ArriveAndWait([&] { return CheckTimeout(launch.timed); });
  };
  absl::StatusOr<std::shared_ptr<Event>> done = order_->BeginOperation(stream);
  if (!done.ok()) return Fail(done.status());
  ABSL_RETURN_IF_ERROR(meet());
  ABSL_RETURN_IF_ERROR(Call(handle, launch.timed, call));
  ABSL_RETURN_IF_ERROR(meet());
  const absl::Status ended = order_->EndOperation(stream, *done);
  if (!ended.ok()) return Fail(ended);
  latest_ = *done;
  const std::lock_guard lock(mutex_);
  in_flight_.push_back({*done, std::move(launch.timed), std::move(launch.records)});
  return done;
}

absl::Status Supervisor::Await(Stream& stream) {
  absl::Status synchronized = stream.Synchronize();
  if (synchronized.ok()) synchronized = order_->ReclaimEvents();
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
          return Failure(oldest->timed.what, state, handle.comm);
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
    clock_.Elapsed();
    const std::lock_guard lock(mutex_);
    if (!in_flight_.empty()) CheckTimeout(in_flight_.front().timed).IgnoreError();
  }
  EndAll();
}

void Supervisor::EndAll() {
  const std::lock_guard lock(nccl_mutex_);
  EndHandles(handles_, /*failed=*/!status().ok());
}

}  // namespace shard8::comm::nccl
