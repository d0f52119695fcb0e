// The CUDA runtime: streams, events and the scheduler.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <tuple>
#include <utility>

#include "tests/cuda_sim/machine.h"
#include "tests/cuda_sim/sim.h"

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int gpu = 0;
  std::deque<shard8::sim::Work> queue;
  bool paused = false;
};

using Moment = std::optional<std::chrono::steady_clock::time_point>;

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  int gpu = 0;
  bool timed = false;
  // When the latest record was reached.
  std::shared_ptr<Moment> reached = std::make_shared<Moment>(Moment::value_type());
};

namespace shard8::sim {
namespace {

std::mutex mutex;
std::condition_variable changed;
std::mt19937 generator;
std::vector<cudaStream_t> streams;  // The first that can move always does.
std::map<const char*, size_t> pinned;
std::vector<std::string> faults;
thread_local int current_gpu = -1;  // So that a thread which never sets it is caught.

bool Advance() {
  // Keeping one order for a while lets a stream fall far behind, or run far ahead.
  if (Random() % 32 == 0) std::ranges::shuffle(streams, generator);
  for (cudaStream_t stream : streams) {
    if (stream->paused || stream->queue.empty() || !stream->queue.front()()) continue;
    stream->queue.pop_front();
    return true;
  }
  return false;
}

bool IsPinned(const void* data, size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  const auto next = pinned.upper_bound(begin);
  return next != pinned.begin() &&
         begin + bytes <= std::prev(next)->first + std::prev(next)->second;
}

bool IsReachable(const void* data, size_t bytes) {
  return OnGpu(data, bytes, current_gpu) || IsPinned(data, bytes);
}

cudaError_t HostWait(const std::function<bool()>& done) {
  Lock lock;
  ++counts.host_waits;
  lock.RunUntil(done);
  return cudaSuccess;
}

}  // namespace

Lock::Lock() : lock_(mutex) {}

Lock::~Lock() { changed.notify_all(); }

void Lock::RunUntil(const std::function<bool()>& done) {
  while (!done()) {
    SetGpuMemoryAccessible(true);
    bool moved = false;
    // A try that moves nothing can still start an NCCL operation, so it takes two to be stuck.
    for (int vain_tries = 0; vain_tries < 2 && !done();) {
      vain_tries = Advance() ? 0 : vain_tries + 1;
      moved = moved || vain_tries == 0;
    }
    SetGpuMemoryAccessible(false);
    if (done()) return;
    // A host can still resume a paused stream, so that is no deadlock.
    const bool paused = std::ranges::any_of(streams, &CUstream_st::paused);
    if ((!paused && ReportNcclDeadlock()) || moved) changed.notify_all();
    changed.wait(lock_);
  }
}

uint32_t Random() { return generator(); }
void Fault(const std::string& message) { faults.push_back(message); }
int CurrentGpu() { return current_gpu; }

void LoadKernel(Lock& lock, std::string name) {
  if (machine.loaded_kernels.emplace(current_gpu, std::move(name)).second) {
    WaitForNccl(lock, "a kernel's first launch");
  }
}

cudaError_t Enqueue(cudaStream_t stream, Work work) {
  if (std::ranges::count(streams, stream) == 0 || stream->gpu != current_gpu) {
    return cudaErrorInvalidResourceHandle;
  }
  stream->queue.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t EnqueueLaunch(cudaStream_t stream, Work work) {
  ++counts.launches;
  return Enqueue(stream, std::move(work));
}

void Reset(uint32_t seed, int gpus) {
  const Lock lock;
  generator.seed(seed);
  machine = {.gpus = gpus};
}

void SetCapability(int major, int minor) {
  const Lock lock;
  machine.capability = {major, minor};
}

void SetProcessPerGpu() {
  const Lock lock;
  machine.process_per_gpu = true;
}

void HidePeerGpus() {
  const Lock lock;
  machine.peers_hidden = true;
}

void LimitFreeMemory(size_t bytes) {
  const Lock lock;
  machine.most_free_bytes = bytes;
}

void SetCudnnFault(CudnnFault fault, int gpu) {
  const Lock lock;
  machine.cudnn_fault = fault;
  machine.cudnn_faulty_gpu = gpu;
}

std::vector<std::string> TakeFaults() {
  const Lock lock;
  return std::exchange(faults, {});
}

Counts ThreadCounts() { return counts; }

void SetPaused(cudaStream_t stream, bool paused) {
  const Lock lock;
  stream->paused = paused;
}

}  // namespace shard8::sim

using namespace shard8::sim;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return error == cudaErrorInvalidResourceHandle ? "invalid resource handle" : "invalid argument";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Lock lock;
  *count = machine.gpus;
  return machine.gpus == 0 ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {.name = "Simulated GPU"};
  const Lock lock;
  std::tie(properties->major, properties->minor) = machine.capability;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  current_gpu = gpu;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  Lock lock;
  WaitForNccl(lock, "cudaMalloc");
  ++counts.allocations;
  *data = AllocateOnGpu(bytes, current_gpu);
  return *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock;
  std::tie(*free, *total) = GpuMemory();
  *free = std::min(*free, machine.most_free_bytes);
  return cudaSuccess;
}

// Unlike the real one, this waits for nothing but NCCL, so freeing memory in use shows.
cudaError_t cudaFree(void* data) {
  Lock lock;
  WaitForNccl(lock, "cudaFree");
  return FreeOnGpu(data) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  Lock lock;
  WaitForNccl(lock, "cudaMallocHost");
  ++counts.allocations;
  *data = std::memset(std::aligned_alloc(256, bytes), 0xFF, bytes);
  pinned[static_cast<char*>(*data)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  Lock lock;
  WaitForNccl(lock, "cudaFreeHost");
  if (pinned.erase(static_cast<char*>(data)) == 0) return cudaErrorInvalidValue;
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const Lock lock;
  if (flags != cudaStreamNonBlocking) return cudaErrorInvalidValue;
  ++counts.streams_and_events;
  *stream = new CUstream_st{current_gpu};
  streams.insert(streams.begin() + Random() % (streams.size() + 1), *stream);
  return cudaSuccess;
}

// A priority changes only when work runs, and the simulator tries any order.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  counts.high_priority_streams += priority < 0 ? 1 : 0;
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Lock lock;
  lock.RunUntil([&] { return stream->queue.empty(); });
  std::erase(streams, stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return HostWait([&] { return stream->queue.empty(); });
}

cudaError_t cudaDeviceSynchronize() {
  {
    Lock lock;
    WaitForNccl(lock, "cudaDeviceSynchronize");
  }
  return HostWait([] {
    return std::ranges::all_of(streams, [](cudaStream_t stream) {
      return stream->gpu != current_gpu || stream->queue.empty();
    });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ++counts.streams_and_events;
  *event = new CUevent_st{current_gpu, (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock;
  if (event->gpu != current_gpu) return cudaErrorInvalidResourceHandle;
  event->reached = std::make_shared<Moment>();
  return Enqueue(stream, [reached = event->reached] {
    *reached = std::chrono::steady_clock::now();
    return true;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock;
  return Enqueue(stream, [reached = event->reached] { return reached->has_value(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(mutex);
  return event->reached->has_value() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return HostWait([&] { return event->reached->has_value(); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock;
  if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
  if (!start->reached->has_value() || !end->reached->has_value()) return cudaErrorNotReady;
  *milliseconds =
      std::chrono::duration<float, std::milli>(**end->reached - **start->reached).count();
  return cudaSuccess;
}

// Ordinary host memory is refused, since a real copy of it would block.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Lock lock;
  if (!IsReachable(to, bytes) || !IsReachable(from, bytes)) return cudaErrorInvalidValue;
  return EnqueueLaunch(stream, [=] { return std::memcpy(to, from, bytes) != nullptr; });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const Lock lock;
  if (!IsReachable(data, bytes)) return cudaErrorInvalidValue;
  return EnqueueLaunch(stream, [=] { return std::memset(data, value, bytes) != nullptr; });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
