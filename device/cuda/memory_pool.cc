#include "device/cuda/memory_pool.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "device/cuda/check.h"

namespace shard8::cuda {
namespace {

constexpr int64_t kWorthWaitingFor = 64 << 20;

class CudaAllocator final : public Allocator {
 public:
  CudaAllocator(int ordinal, bool pinned) : ordinal_(ordinal), pinned_(pinned) {}

  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    void* data = nullptr;
    ABSL_RETURN_IF_ERROR(pinned_ ? Check(cudaMallocHost(&data, bytes), "cudaMallocHost")
                                 : Check(cudaMalloc(&data, bytes), "cudaMalloc"));
    return data;
  }

  void Free(void* data, int64_t /*bytes*/) override {
    Check(pinned_ ? cudaFreeHost(data) : cudaFree(data), "cudaFree").IgnoreError();
  }

 private:
  int ordinal_;
  bool pinned_;
};

}  // namespace

std::shared_ptr<Allocator> DeviceAllocator(int ordinal) {
  return std::make_shared<CudaAllocator>(ordinal, /*pinned=*/false);
}

std::shared_ptr<Allocator> PinnedAllocator(int ordinal) {
  return std::make_shared<CudaAllocator>(ordinal, /*pinned=*/true);
}

MemoryPool::MemoryPool(int ordinal, std::shared_ptr<Allocator> source)
    : ordinal_(ordinal), source_(std::move(source)) {}

MemoryPool::~MemoryPool() {
  AwaitReleased().IgnoreError();
  ReturnIdle();
}

absl::Status MemoryPool::AwaitReleased() {
  if (released_.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Activate(ordinal_));
  ABSL_RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"));
  idle_.merge(released_);
  released_bytes_ = 0;
  return absl::OkStatus();
}

void MemoryPool::ReturnIdle() {
  for (const auto& [bytes, data] : std::exchange(idle_, {})) source_->Free(data, bytes);
}

absl::StatusOr<void*> MemoryPool::Allocate(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!idle_.contains(bytes) && released_bytes_ >= kWorthWaitingFor) {
    ABSL_RETURN_IF_ERROR(AwaitReleased());
  }
  if (const auto block = idle_.extract(bytes); !block.empty()) return block.mapped();
  absl::StatusOr<void*> data = source_->Allocate(bytes);
  if (data.ok()) return data;
  ABSL_RETURN_IF_ERROR(AwaitReleased());
  ReturnIdle();
  return source_->Allocate(bytes);
}

void MemoryPool::Free(void* data, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  released_.emplace(bytes, data);
  released_bytes_ += bytes;
}

}  // namespace shard8::cuda
