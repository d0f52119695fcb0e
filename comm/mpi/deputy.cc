#include "comm/mpi/deputy.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "comm/start_thread.h"
#include "comm/wait_clock.h"

namespace shard8::comm::mpi {

struct Deputy::Desk {
  std::mutex mutex;
  std::condition_variable changed;
  std::function<int()> call;
  std::optional<int> result;
  bool dismissed = false;
};

Deputy::Deputy() : desk_(std::make_shared<Desk>()) {}

absl::StatusOr<std::unique_ptr<Deputy>> Deputy::Create() {
  std::unique_ptr<Deputy> deputy(new Deputy());
  const auto serve = [desk = deputy->desk_] {
    std::unique_lock lock(desk->mutex);
    while (true) {
      desk->changed.wait(lock, [&] { return desk->dismissed || desk->call != nullptr; });
      if (desk->dismissed) return;
      const std::function<int()> call = std::exchange(desk->call, nullptr);
      lock.unlock();
      const int result = call();
      lock.lock();
      desk->result = result;
      desk->changed.notify_all();
    }
  };
  std::jthread thread;
  ABSL_RETURN_IF_ERROR(StartThread(thread, serve));
  thread.detach();
  return deputy;
}

Deputy::~Deputy() {
  const std::lock_guard lock(desk_->mutex);
  desk_->dismissed = true;
  desk_->changed.notify_all();
}

std::optional<int> Deputy::Run(absl::Duration timeout, std::function<int()> call) {
  std::unique_lock lock(desk_->mutex);
  desk_->call = std::move(call);
  desk_->changed.notify_all();
  for (WaitClock clock(timeout); !desk_->result.has_value() && !clock.TimedOut();) {
    desk_->changed.wait_for(lock, clock.interval());
  }
  return std::exchange(desk_->result, std::nullopt);
}

}  // namespace shard8::comm::mpi
