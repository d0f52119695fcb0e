#ifndef SHARD8_DEVICE_CPU_WORKERS_H_
#define SHARD8_DEVICE_CPU_WORKERS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "device/stream.h"

namespace shard8::cpu {

// Elements of simple work below which waking another thread costs more than it saves.
inline constexpr int64_t kGrain = 1 << 14;

// One thread's share of a loop.
struct Range {
  int part = 0;  // Below `Workers::size()`, and unique among the ranges of one loop.
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Thread-safe: a caller that finds the threads busy does all of its parts itself.
//
// The threads of one CPU device. How a loop is cut depends only on its size and on `size()`, so
// sums over the parts have the same bits in every run.
class Workers {
 public:
  static absl::StatusOr<std::unique_ptr<Workers>> Create(int threads);
  ~Workers();

  // The workers behind a stream of a CPU device.
  static Workers& Of(Stream& stream) { return *static_cast<Workers*>(stream.native_handle()); }

  int size() const { return static_cast<int>(threads_.size()) + 1; }

  // Calls `work` for every part below `parts`, and returns when all are done.
  void Run(int parts, absl::FunctionRef<void(int)> work);

  // Cuts [0, count) at multiples of `grain` into at most `size()` ranges, and runs them.
  void For(int64_t count, int64_t grain, absl::FunctionRef<void(Range)> work);

  // `For` over the rows of a matrix.
  void ForRows(int64_t rows, int64_t cols, absl::FunctionRef<void(Range)> work) {
    For(rows, CeilDiv(kGrain, cols), work);
  }

 private:
  Workers() = default;
  void Serve(int thread);
  void RunShare(int thread) const;

  std::vector<std::thread> threads_;
  std::atomic<bool> busy_ = false;
  std::atomic<uint32_t> round_ = 0;  // Advancing it publishes the two fields below.
  const absl::FunctionRef<void(int)>* work_ = nullptr;  // Null asks the threads to end.
  int parts_ = 0;
  std::atomic<int> running_ = 0;
};

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_WORKERS_H_
