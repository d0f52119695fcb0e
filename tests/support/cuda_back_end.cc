// For real GPUs and simulated ones. Ranks use NCCL if each can have a GPU, and else share the
// first. Setting SHARD8_TEST_SHARE_GPU makes them share it in any case.

#include <cstdlib>

#include "comm/nccl/nccl_communicator.h"
#include "comm/threads/threads.h"
#include "device/cuda/cuda_device.h"
#include "tests/support/back_end.h"

namespace shard8::testing::back_end {
namespace {

bool UsesNccl(int ranks) {
  return std::getenv("SHARD8_TEST_SHARE_GPU") == nullptr &&
         ranks <= cuda::CountDevices().value_or(0);
}

}  // namespace

std::string_view DeviceFlag() { return "cuda"; }

bool IsMpi() { return false; }

bool IsSlow() {
  const auto device = cuda::CreateDevice();
  return device.ok() && (*device)->description().starts_with("Simulated");
}

// Hopper's tensor cores keep about 14 bits of their partial sums.
double Fp8SumTolerance(int64_t k) { return static_cast<double>(k) * 0x1p-15; }

bool HasExactFp8Sums() { return std::getenv("SHARD8_SIM_EXACT_SUMS") != nullptr; }

// A real NCCL takes seconds to connect.
absl::Duration ShortTimeout() { return absl::Seconds(IsSlow() || !UsesNccl(2) ? 2 : 20); }

bool ComparesCalls(int ranks) { return !UsesNccl(ranks); }

void RepeatForEachVariant() {}

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int rank, int ranks) {
  return cuda::CreateDevice({.ordinal = UsesNccl(ranks) ? rank : 0});
}

absl::StatusOr<std::vector<std::unique_ptr<comm::Communicator>>> Connect(
    absl::Span<Device* const> devices, const comm::Options& options) {
  return UsesNccl(static_cast<int>(devices.size()))
             ? comm::nccl::CreateCommunicators(devices, options)
             : comm::threads::CreateCommunicators(devices, options);
}

}  // namespace shard8::testing::back_end
