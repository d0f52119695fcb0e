#include "device/cpu/workers.h"

#include <algorithm>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace shard8::cpu {
namespace {

// Kernels follow each other within microseconds, and waking a sleeping thread takes tens of them.
template <typename T>
void AwaitChange(const std::atomic<T>& value, T old) {
  for (int spin = 0; spin < 200 && value.load() == old; ++spin) std::this_thread::yield();
  value.wait(old);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Workers>> Workers::Create(int threads) {
  std::unique_ptr<Workers> workers(new Workers());
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers->threads_.emplace_back(&Workers::Serve, workers.get(), thread);
    }
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot start %d threads: %s", threads, error.what()));
  }
  return workers;
}

Workers::~Workers() {
  work_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::Serve(int thread) {
  for (uint32_t seen = 0;; ++seen) {
    AwaitChange(round_, seen);
    if (work_ == nullptr) return;
    RunShare(thread);
    if (--running_ == 0) running_.notify_one();
  }
}

void Workers::RunShare(int thread) const {
  for (int part = thread; part < parts_; part += size()) (*work_)(part);
}

void Workers::Run(int parts, absl::FunctionRef<void(int)> work) {
  if (parts <= 1 || threads_.empty() || busy_.exchange(true)) {
    for (int part = 0; part < parts; ++part) work(part);
    return;
  }
  work_ = &work;
  parts_ = parts;
  running_ = size() - 1;
  ++round_;
  round_.notify_all();
  RunShare(0);
  for (int left = running_; left != 0; left = running_) AwaitChange(running_, left);
  busy_ = false;
}

void Workers::For(int64_t count, int64_t grain, absl::FunctionRef<void(Range)> work) {
  const int64_t grains = CeilDiv(count, grain);
  const int parts = static_cast<int>(std::min<int64_t>(size(), grains));
  Run(parts, [&](int part) {
    const auto boundary = [&](int index) {
      return std::min(count, grains * index / parts * grain);
    };
    work({part, boundary(part), boundary(part + 1)});
  });
}

}  // namespace shard8::cpu
