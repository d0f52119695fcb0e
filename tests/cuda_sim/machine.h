// What the stand-ins share. Everything here needs the lock.

#ifndef SHARD8_TESTS_CUDA_SIM_MACHINE_H_
#define SHARD8_TESTS_CUDA_SIM_MACHINE_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "tests/cuda_sim/sim.h"

namespace shard8::sim {

// What `Reset` forgets.
struct Machine {
  int gpus = 4;
  std::pair<int, int> capability = {9, 0};
  bool process_per_gpu = false;
  bool peers_hidden = false;
  CudnnFault cudnn_fault = CudnnFault::kNone;
  int cudnn_faulty_gpu = 0;
  size_t most_free_bytes = SIZE_MAX;
  std::set<std::pair<int, std::string>> loaded_kernels;  // With their GPUs.
};
inline Machine machine;

// Work in a stream. It is tried until it returns true.
using Work = std::function<bool()>;

// Releasing it wakes the threads that wait for the GPU.
class Lock {
 public:
  Lock();
  ~Lock();

  // Runs the streams of all GPUs until `done`, and waits for other threads when they are stuck.
  void RunUntil(const std::function<bool()>& done);

 private:
  std::unique_lock<std::mutex> lock_;
};

uint32_t Random();
void Fault(const std::string& message);
int CurrentGpu();

// Refuses a stream that does not exist, or is not on the current GPU.
cudaError_t Enqueue(cudaStream_t stream, Work work);
// The same for a kernel, a copy or a library's call, which `Counts::launches` counts.
cudaError_t EnqueueLaunch(cudaStream_t stream, Work work);

inline thread_local Counts counts;

// Whether the range lies within one live allocation of this GPU.
bool OnGpu(const void* data, size_t bytes, int gpu);

// For a call that the driver holds up until the NCCL kernels now queued in this process have ended.
void WaitForNccl(Lock& lock, std::string_view call);
// The first launch of a kernel on a GPU is such a call.
void LoadKernel(Lock& lock, std::string name);

// Called when no stream can move. Returns true if that changed something.
bool ReportNcclDeadlock();

void* AllocateOnGpu(size_t bytes, int gpu);
bool FreeOnGpu(void* data);
// Free and total bytes, which all GPUs share.
std::pair<size_t, size_t> GpuMemory();
void SetGpuMemoryAccessible(bool accessible);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_MACHINE_H_
