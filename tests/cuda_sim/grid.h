#ifndef SHARD8_TESTS_CUDA_SIM_GRID_H_
#define SHARD8_TESTS_CUDA_SIM_GRID_H_

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>

// Of the GPU thread that is running.
extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

namespace shard8::sim {

// Queues a one-dimensional grid. Its blocks run one by one, their threads as fibers, and each warp
// runs as far as it can before the next starts.
cudaError_t LaunchGrid(const cudaLaunchConfig_t& config, std::function<void()> kernel);

void SyncBlock();

// Waits for all lanes, and returns the value of each.
const std::array<uint64_t, 32>& ShareInWarp(unsigned mask, uint64_t value);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_GRID_H_
