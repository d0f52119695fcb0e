// Trains on all GPUs of this machine, connected by NCCL.

#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/nccl/nccl_communicator.h"
#include "comm/run_ranks.h"
#include "device/cuda/cuda_device.h"
#include "fp8_layer.h"

namespace {

absl::Status Run() {
  ABSL_ASSIGN_OR_RETURN(const int count, shard8::cuda::CountDevices());
  std::vector<std::unique_ptr<shard8::Device>> gpus(count);
  std::vector<shard8::Device*> devices;
  for (int i = 0; i < count; ++i) {
    ABSL_ASSIGN_OR_RETURN(gpus[i], shard8::cuda::CreateDevice({.ordinal = i}));
    devices.push_back(gpus[i].get());
  }
  ABSL_ASSIGN_OR_RETURN(auto communicators, shard8::comm::nccl::CreateCommunicators(devices));
  return shard8::comm::RunRanks(std::move(communicators),
                                [](auto& ranks) { return TrainFp8Layer(ranks, std::cout); });
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
