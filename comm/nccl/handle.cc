#include "comm/nccl/handle.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "comm/start_thread.h"

namespace shard8::comm::nccl {
namespace {

using std::chrono::steady_clock;

// Ending a communicator can hang inside NCCL when a peer is gone. It is then left behind.
constexpr std::chrono::seconds kMaxEnding(30);
constexpr std::chrono::seconds kMaxAborting(3);

// Polls until the call that returned `result` is complete. From the deadline on it leaves `comm`
// alone, which its owner may then have destroyed.
ncclResult_t Settle(ncclComm_t comm, ncclResult_t result, steady_clock::time_point deadline) {
  if (result == ncclSuccess) result = ncclInProgress;
  while (result == ncclInProgress && steady_clock::now() < deadline) {
    std::this_thread::yield();
    result = Poll(comm);
  }
  return result;
}

void Destroy(ncclComm_t comm) {
  const auto deadline = steady_clock::now() + kMaxEnding / 2;
  const ncclResult_t result = Settle(comm, ncclCommFinalize(comm), deadline);
  (result == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
}

// Revoking frees the job of a call that has not polled as a success, and NCCL 2.28 then reads that
// job in every poll and in an abort. So this returns false rather than revoke during such a call.
bool Revoke(const Handle& handle, steady_clock::time_point start) {
  const ncclResult_t state = Settle(handle.comm, ncclSuccess, start + kMaxAborting / 3);
  if (state == ncclInProgress || (state != ncclSuccess && handle.in_call)) return false;
  // Its owner may destroy it only once the revocation is complete.
  Settle(handle.comm, ncclCommRevoke(handle.comm, NCCL_REVOKE_DEFAULT),
         start + 2 * kMaxAborting / 3);
  return true;
}

bool End(const Handle& handle, bool failed, steady_clock::time_point start) {
  if (!handle.owned) return !failed || Revoke(handle, start);
  if (failed) {
    ncclCommAbort(handle.comm);
  } else {
    Destroy(handle.comm);
  }
  return true;
}

}  // namespace

ncclResult_t Poll(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  const ncclResult_t result = comm == nullptr ? ncclSuccess : ncclCommGetAsyncError(comm, &state);
  return result == ncclSuccess ? state : result;
}

ncclResult_t StartCall(Handle& handle, absl::FunctionRef<ncclResult_t()> call) {
  if (!handle.owned) {
    // An error that is found before the call leaves the communicator in a state that can be
    // revoked.
    const ncclResult_t earlier = Poll(handle.comm);
    if (earlier != ncclSuccess && earlier != ncclInProgress) return earlier;
  }
  handle.in_call = true;
  const ncclResult_t result = call();
  return result == ncclSuccess ? PollCall(handle) : result;
}

ncclResult_t PollCall(Handle& handle) {
  const ncclResult_t result = Poll(handle.comm);
  if (result == ncclSuccess) handle.in_call = false;
  return result;
}

// Ending a parent also ends its split, so children that await one come second.
void EndHandles(std::list<Handle>& handles, bool failed) {
  for (const bool awaiting_split : {false, true}) {
    const auto start = steady_clock::now();
    // A thread for each, since one communicator's work may be queued behind another's.
    std::vector<std::pair<Handle*, std::future<bool>>> endings;
    for (Handle& handle : handles) {
      if (handle.awaits_split != awaiting_split || handle.comm == nullptr) continue;
      const auto end = std::make_shared<std::packaged_task<bool()>>(
          [handle, failed, start] { return End(handle, failed, start); });
      handle.comm = nullptr;
      endings.emplace_back(&handle, end->get_future());
      if (std::jthread thread; StartThread(thread, [end] { (*end)(); }).ok()) {
        thread.detach();
      } else {
        (*end)();
      }
    }
    const auto deadline = start + (failed ? kMaxAborting : kMaxEnding);
    for (auto& [handle, ending] : endings) {
      const bool returned = ending.wait_until(deadline) == std::future_status::ready;
      handle->in_call = !handle->owned && returned && !ending.get();
    }
  }
}

// Only its owner can end the split of a borrowed communicator, and nothing tells us when.
void KeepUnfinishedSplits(std::list<Handle>& handles) {
  if (std::ranges::none_of(handles, &Handle::in_call)) return;
  static std::mutex mutex;
  static absl::NoDestructor<std::list<Handle>> kept;
  handles.remove_if([](const Handle& handle) { return !handle.awaits_split; });
  const std::lock_guard lock(mutex);
  kept->splice(kept->end(), handles);
}

}  // namespace shard8::comm::nccl
