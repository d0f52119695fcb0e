#include "device/cpu/cpu_device.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/cpu/copy.h"
#include "device/cpu/instruction_set.h"
#include "device/cpu/matmul.h"
#include "device/cpu/workers.h"

namespace shard8::cpu {
namespace {

constexpr int64_t kCopyGrain = 1 << 18;
// From this size on, little of a copy would still be in a cache when it is read.
constexpr int64_t kLargeCopy = 4 << 20;
constexpr int64_t kHugePage = 2 << 20;

class HeapAllocator final : public Allocator {
 public:
  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, bytes < kHugePage ? kAlignment : kHugePage, bytes) != 0) {
      return absl::ResourceExhaustedError("the system refused it");
    }
    // Only advice. It matters most to MPI, whose copies between processes pin every page.
    if (bytes >= kHugePage) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    return data;
  }

  void Free(void* data, int64_t /*bytes*/) override { std::free(data); }
};

class CpuEvent final : public Event {
 public:
  using Clock = std::chrono::steady_clock;

  explicit CpuEvent(bool timed) : timed_(timed) {}

  void* native_handle() const override { return nullptr; }

  Clock::time_point time() const { return time_; }
  void Reach() {
    if (timed_) time_ = Clock::now();
  }

 private:
  const bool timed_;
  Clock::time_point time_;
};

class CpuStream final : public Stream {
 public:
  CpuStream(Device& device, Workers& workers) : Stream(device), workers_(workers) {}

  absl::Status Record(Event& event) override {
    static_cast<CpuEvent&>(event).Reach();
    return absl::OkStatus();
  }
  absl::Status WaitFor(const Event& /*event*/) override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  void* native_handle() const override { return &workers_; }

 private:
  absl::Status DoCopy(const void* from, void* to, int64_t bytes) override {
    workers_.For(bytes, kCopyGrain, [&](Range range) {
      const std::byte* source = static_cast<const std::byte*>(from) + range.begin;
      std::byte* target = static_cast<std::byte*>(to) + range.begin;
      if (bytes < kLargeCopy) {
        std::memcpy(target, source, range.size());
      } else {
        CopyPastCaches(source, target, range.size());
      }
    });
    return absl::OkStatus();
  }

  absl::Status DoZero(void* data, int64_t bytes) override {
    workers_.For(bytes, kCopyGrain, [&](Range range) {
      std::memset(static_cast<char*>(data) + range.begin, 0, range.size());
    });
    return absl::OkStatus();
  }

  absl::Status DoMatmul(const MatmulArgs& args) override { return RunMatmul(*this, args); }

  Workers& workers_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(const DeviceOptions& options, const std::shared_ptr<Allocator>& heap,
            std::unique_ptr<Workers> workers)
      : Device(MemoryAccount(options.allocator ? options.allocator : heap, options.memory_limit),
               MemoryAccount(heap, options.memory_limit)),
        workers_(std::move(workers)) {}

  DeviceKind kind() const override { return DeviceKind::kCpu; }
  int ordinal() const override { return 0; }

  std::string description() const override {
    return absl::StrFormat("CPU (%s), %d thread%s", InstructionSetName(), workers_->size(),
                           workers_->size() == 1 ? "" : "s");
  }

  bool HasScaleMode(ScaleMode /*mode*/) const override { return true; }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<CpuStream>(*this, *workers_);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<CpuEvent>(/*timed=*/false);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateTimedEvent() override {
    return std::make_unique<CpuEvent>(/*timed=*/true);
  }

  absl::StatusOr<absl::Duration> TimeBetween(const Event& start, const Event& end) override {
    return absl::FromChrono(static_cast<const CpuEvent&>(end).time() -
                            static_cast<const CpuEvent&>(start).time());
  }

  uint64_t BeginRange(const char* /*name*/) override { return 0; }
  void EndRange(uint64_t /*range*/) override {}

 private:
  std::unique_ptr<Workers> workers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(const DeviceOptions& options) {
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrFormat("threads must be from 1 to %d, not %d", kMaxThreads, options.threads));
  }
  ABSL_RETURN_IF_ERROR(ChooseInstructionSet());
  ABSL_ASSIGN_OR_RETURN(auto workers, Workers::Create(options.threads));
  return std::make_unique<CpuDevice>(options, std::make_shared<HeapAllocator>(),
                                     std::move(workers));
}

}  // namespace shard8::cpu
