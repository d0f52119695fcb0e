#include "tools/train/launch/stop_signals.h"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <mutex>

namespace shard8::train {
namespace {

// One key press can arrive twice: from the terminal, and from a wrapper that passes it on.
constexpr int64_t kEchoMilliseconds = 1000;

std::atomic<int64_t> first_arrival = -1;
static_assert(decltype(first_arrival)::is_always_lock_free, "a signal handler uses it");

void Handle(int number) {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = -1;
  if (first_arrival.compare_exchange_strong(first, now)) return;
  if (number != SIGINT || now - first < kEchoMilliseconds) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

void Install() {
  struct sigaction action = {};
  action.sa_handler = Handle;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) sigaction(number, &action, nullptr);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // As `nohup` asks.
}

}  // namespace

bool StopSignalArrived() {
  static std::once_flag installed;
  std::call_once(installed, Install);
  return first_arrival >= 0;
}

}  // namespace shard8::train
