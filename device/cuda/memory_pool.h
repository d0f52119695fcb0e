#ifndef SHARD8_DEVICE_CUDA_MEMORY_POOL_H_
#define SHARD8_DEVICE_CUDA_MEMORY_POOL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "device/memory.h"

namespace shard8::cuda {

std::shared_ptr<Allocator> DeviceAllocator(int ordinal);
std::shared_ptr<Allocator> PinnedAllocator(int ordinal);

// Thread-safe.
//
// Keeps released blocks for reuse. Queued work may still touch one, so it is reused only after the
// device has been idle. Waiting for that is put off until it frees enough memory to be worth it.
class MemoryPool final : public Allocator {
 public:
  MemoryPool(int ordinal, std::shared_ptr<Allocator> source);
  ~MemoryPool() override;

  absl::StatusOr<void*> Allocate(int64_t bytes) override;
  void Free(void* data, int64_t bytes) override;

 private:
  absl::Status AwaitReleased();
  void ReturnIdle();

  const int ordinal_;
  const std::shared_ptr<Allocator> source_;
  std::mutex mutex_;
  std::multimap<int64_t, void*> released_;  // By size.
  std::multimap<int64_t, void*> idle_;
  int64_t released_bytes_ = 0;
};

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_MEMORY_POOL_H_
