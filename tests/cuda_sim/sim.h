// A simulated GPU, for tests only: stand-ins for the CUDA runtime, cuBLASLt, cuDNN and NCCL calls
// that shard8 makes, linked in place of the real libraries.
//
// Streams are queues that run only when the host waits, in a seeded random order that only events
// constrain. Device memory is poisoned when allocated and freed, and is inaccessible to the host.
// A GPU runs one NCCL operation at a time, and the driver holds up allocations and first launches
// while a process has any queued. Nothing here says anything about speed.

#ifndef SHARD8_TESTS_CUDA_SIM_SIM_H_
#define SHARD8_TESTS_CUDA_SIM_SIM_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>
#include <vector>

namespace shard8::sim {

void Reset(uint32_t seed, int gpus = 4);

// These five last until the next `Reset`, which gives one process with GPUs of capability 9.0.
void SetCapability(int major, int minor);
// The threads that use different GPUs play different processes, which share no driver.
void SetProcessPerGpu();
// As Slurm's cgroups do under --gpus-per-task.
void HidePeerGpus();
// No GPU reports more free memory than this.
void LimitFreeMemory(size_t bytes);

enum class CudnnFault : uint8_t { kNone, kRefusal, kWrongOutput, kWrongGradient };
// On this GPU, cuDNN builds no plan, or gets the last position's results wrong.
void SetCudnnFault(CudnnFault fault, int gpu = 0);

// What went wrong since the last call, other than calls that returned an error.
std::vector<std::string> TakeFaults();

// Of the calling thread.
struct Counts {
  int64_t allocations = 0;
  int64_t host_waits = 0;
  int64_t streams_and_events = 0;  // Created.
  int64_t high_priority_streams = 0;
  int64_t launches = 0;     // Kernels, copies, fills and calls of cuBLASLt or cuDNN.
  int64_t atomic_sums = 0;  // Launches whose bits a real GPU would not repeat.
};
Counts ThreadCounts();

// After skipping this many, the GPU's next NCCL operation never ends, and its communicator reports
// that a peer is gone.
void FailNcclOperation(int gpu, int skipped);

// A paused stream runs nothing, as if one kernel took very long.
void SetPaused(cudaStream_t stream, bool paused);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_SIM_H_
