#ifndef SHARD8_TOOLS_GPU_CHECK_TIMING_H_
#define SHARD8_TOOLS_GPU_CHECK_TIMING_H_

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "device/device.h"
#include "models/fused_attention.h"
#include "tests/support/expect.h"

namespace shard8::gpu_check {

using testing::Must;

// The median of five timings of `repeats` calls, after one that warms up.
inline double SecondsPerCall(Stream& stream, int repeats, absl::FunctionRef<void()> call) {
  std::array<double, 6> seconds = {};
  for (double& time : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) call();
    Must(stream.Synchronize());
    time =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  }
  std::sort(seconds.begin() + 1, seconds.end());
  return seconds[3];
}

inline std::string Verdict(double ratio, double target) {
  return absl::StrFormat("%.2f (H100 target %.2f: %s)", ratio, target,
                         ratio >= target ? "met" : "MISSED");
}

// A GPU multiplies zeros faster. The values repeat, since drawing them all would take too long.
inline Buffer RandomBf16(Stream& stream, int64_t count) {
  Buffer buffer = Must(stream.device().Allocate(DType::kBF16, count, Purpose::kActivations));
  const View all = buffer.view();
  int64_t filled = std::min<int64_t>(count, 100003);
  Must(models::FillAtRandom(stream, "values", all.First(filled)));
  for (; filled < count; filled *= 2) {
    const int64_t more = std::min(filled, count - filled);
    Must(stream.Copy(all.First(more), all.Slice(filled, more)));
  }
  return buffer;
}

}  // namespace shard8::gpu_check

#endif  // SHARD8_TOOLS_GPU_CHECK_TIMING_H_
