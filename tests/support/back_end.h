// The back end that a suite runs on. Each test binary links one implementation.

#ifndef SHARD8_TESTS_SUPPORT_BACK_END_H_
#define SHARD8_TESTS_SUPPORT_BACK_END_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "device/device.h"

namespace shard8::testing::back_end {

// The value of the training binary's --device.
std::string_view DeviceFlag();

// Whether ranks are MPI processes.
bool IsMpi();

// Whether this is the simulated GPU or a sanitizer's build. Tests that train give those the least
// that shows each thing.
bool IsSlow();

// The error that summing `k` FP8 products may add, as a share of the largest result.
double Fp8SumTolerance(int64_t k);

// Whether those sums are as precise as FP32's. On Hopper they are not.
bool HasExactFp8Sums();

// A timeout for tests that wait it out. It is long enough to set the communicators up.
absl::Duration ShortTimeout();

// Whether this many ranks would notice that their calls differ.
bool ComparesCalls(int ranks);

// Makes Catch2 run the calling test again for each form of the kernels, such as instruction sets.
void RepeatForEachVariant();

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int rank, int ranks);

absl::StatusOr<std::vector<std::unique_ptr<comm::Communicator>>> Connect(
    absl::Span<Device* const> devices, const comm::Options& options);

}  // namespace shard8::testing::back_end

#endif  // SHARD8_TESTS_SUPPORT_BACK_END_H_
