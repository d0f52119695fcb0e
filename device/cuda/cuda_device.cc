#include "device/cuda/cuda_device.h"

#include <nvtx3/nvToolsExt.h>

#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/cuda/attachment.h"
#include "device/cuda/check.h"
#include "device/cuda/decode.h"
#include "device/cuda/memory_pool.h"
#include "device/cuda/products.h"
#include "device/scratch.h"

namespace shard8::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaEvent_t event) : event_(event) {}
  ~CudaEvent() override { cudaEventDestroy(event_); }

  void* native_handle() const override { return event_; }

 private:
  cudaEvent_t event_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, cudaStream_t stream, bool owned, bool tunes)
      : Stream(device), ordinal_(device.ordinal()), stream_(stream), owned_(owned), tunes_(tunes) {}

  ~CudaStream() override {
    CudaStream::Synchronize().IgnoreError();
    if (owned_) cudaStreamDestroy(stream_);
  }

  absl::Status Record(Event& event) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    return Check(cudaEventRecord(NativeEvent(event), stream_), "cudaEventRecord");
  }

  absl::Status WaitFor(const Event& event) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    return Check(cudaStreamWaitEvent(stream_, NativeEvent(event), 0), "cudaStreamWaitEvent");
  }

  absl::Status Synchronize() override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    return Check(cudaStreamSynchronize(stream_), "work on the GPU failed");
  }

  void* native_handle() const override { return stream_; }

 private:
  absl::Status DoCopy(const void* from, void* to, int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
  }

  absl::Status DoZero(void* data, int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    return Check(cudaMemsetAsync(data, 0, bytes, stream_), "cudaMemsetAsync");
  }

  absl::Status DoMatmul(const MatmulArgs& args) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    // Streams that only copy and communicate are spared the workspace.
    if (products_ == nullptr) {
      ABSL_ASSIGN_OR_RETURN(products_, Products::Create(device(), tunes_));
    }
    const bool has_part_blocks =
        args.a_scale.mode == ScaleMode::kVector32 && !HasWholeMxBlocks(args.k());
    if (has_part_blocks && args.out.dtype == DType::kF16) {
      return absl::UnimplementedError("on a GPU, blocks of 32 write fp16 only if all are whole");
    }
    if (args.emulate || has_part_blocks) return RunDecoded(args);
    const bool by_128 =
        args.a_scale.mode == ScaleMode::kVector128 || args.a_scale.mode == ScaleMode::kBlock128;
    return by_128 && args.m() % kFp8Multiple != 0 ? RunPadded(args)
                                                  : products_->Run(stream_, {args});
  }

  absl::Status RunDecoded(const MatmulArgs& args) {
    const int64_t a_count = RoundUp(args.m() * args.k(), kAlignment);
    ABSL_ASSIGN_OR_RETURN(View scratch,
                          Scratch(DType::kU8, DecodedBytes(args.m(), args.n(), args.k())));
    ProductArgs decoded = {{.a = args.a, .b = args.b, .out = args.out, .addend = args.addend}};
    if (args.a_scale.mode == ScaleMode::kVector16) {
      decoded.factors = scratch.as<float>();
      ABSL_RETURN_IF_ERROR(WriteFactors(*this, args, scratch.as<float>()));
    }
    scratch = scratch.Slice(kAlignment, scratch.count - kAlignment).Reinterpret(DType::kBF16);
    decoded.a.view = scratch.First(a_count);
    decoded.b.view = scratch.Slice(a_count, scratch.count - a_count);
    ABSL_RETURN_IF_ERROR(Decode(*this, args.a, args.a_scale, decoded.a.view));
    ABSL_RETURN_IF_ERROR(Decode(*this, args.b, args.b_scale, decoded.b.view));
    return products_->Run(stream_, decoded);
  }

  // Blocks of 128 need whole groups of rows, which their scales already have. Whatever is in the
  // rows that are added reaches only results that are dropped.
  absl::Status RunPadded(const MatmulArgs& args) {
    MatmulArgs padded = args;
    padded.a.rows = RoundUp(args.m(), kFp8Multiple);
    const int64_t a_bytes = padded.m() * args.k();
    const int64_t bytes = PaddedBytes(padded.m(), args.n(), args.k(), args.out.dtype);
    ABSL_ASSIGN_OR_RETURN(const View scratch, Scratch(args.a.view.dtype, bytes));
    padded.a.view = scratch.First(a_bytes);
    padded.out = scratch.Slice(a_bytes, bytes - a_bytes).Reinterpret(args.out.dtype);
    const auto copy = [&](View from, View to, int64_t cols) {
      return Copy(from.First(args.m() * cols), to.First(args.m() * cols));
    };
    ABSL_RETURN_IF_ERROR(copy(args.a.view, padded.a.view, args.k()));
    if (!args.addend.empty()) {
      padded.addend = padded.out;
      ABSL_RETURN_IF_ERROR(copy(args.addend, padded.out, args.n()));
    }
    ABSL_RETURN_IF_ERROR(products_->Run(stream_, {padded}));
    return copy(padded.out, args.out, args.n());
  }

  const int ordinal_;
  cudaStream_t stream_;
  const bool owned_;
  const bool tunes_;
  std::unique_ptr<Products> products_;
};

MemoryAccount Pooled(int ordinal, std::shared_ptr<Allocator> source) {
  return {std::make_shared<MemoryPool>(ordinal, std::move(source)), /*limit=*/0};
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::shared_ptr<Allocator> allocator, std::string description, int major,
             bool tunes_products)
      : Device(Pooled(ordinal, std::move(allocator)), Pooled(ordinal, PinnedAllocator(ordinal))),
        ordinal_(ordinal),
        description_(std::move(description)),
        major_(major),
        tunes_products_(tunes_products) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  int ordinal() const override { return ordinal_; }
  std::string description() const override { return description_; }

  // Blackwell has FP4 products too, but those are emulated here.
  bool HasScaleMode(ScaleMode mode) const override {
    if (mode == ScaleMode::kVector32) return major_ >= 10;
    return mode == ScaleMode::kTensor || (major_ == 9 && mode != ScaleMode::kVector16);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return NewStream(0); }

  // CUDA clamps a priority to the GPU's range, in which lower numbers go first.
  absl::StatusOr<std::unique_ptr<Stream>> CreateHighPriorityStream() override {
    return NewStream(-100);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return NewEvent(cudaEventDisableTiming);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateTimedEvent() override {
    return NewEvent(cudaEventDefault);
  }

  absl::StatusOr<absl::Duration> TimeBetween(const Event& start, const Event& end) override {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    for (const Event* event : {&start, &end}) {
      ABSL_RETURN_IF_ERROR(
          Check(cudaEventSynchronize(NativeEvent(*event)), "work on the GPU failed"));
    }
    float milliseconds = 0;
    ABSL_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&milliseconds, NativeEvent(start), NativeEvent(end)),
              "cudaEventElapsedTime"));
    return absl::Milliseconds(double{milliseconds});
  }

  uint64_t BeginRange(const char* name) override { return nvtxRangeStartA(name); }
  void EndRange(uint64_t range) override { nvtxRangeEnd(range); }

  std::shared_ptr<void> Attach(std::shared_ptr<void> fresh) {
    const std::lock_guard lock(mutex_);
    if (std::shared_ptr<void> held = attached_.lock()) return held;
    attached_ = fresh;
    return fresh;
  }

  bool tunes_products() const { return tunes_products_; }

 private:
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int priority) {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    cudaStream_t stream = nullptr;
    ABSL_RETURN_IF_ERROR(
        Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
              "cudaStreamCreate"));
    return std::make_unique<CudaStream>(*this, stream, /*owned=*/true, tunes_products_);
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent(unsigned flags) const {
    ABSL_RETURN_IF_ERROR(Activate(ordinal_));
    cudaEvent_t event = nullptr;
    ABSL_RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate"));
    return std::make_unique<CudaEvent>(event);
  }

  const int ordinal_;
  const std::string description_;
  const int major_;  // Of the compute capability.
  const bool tunes_products_;
  std::mutex mutex_;
  std::weak_ptr<void> attached_;
};

}  // namespace

std::shared_ptr<void> Attach(Device& device, std::shared_ptr<void> fresh) {
  return static_cast<CudaDevice&>(device).Attach(std::move(fresh));
}

absl::StatusOr<int> CountDevices() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return count;
  // A machine with no driver reports one that is too old.
  return absl::FailedPreconditionError(absl::StrFormat(
      "no GPU was found: %s",
      result == cudaErrorInsufficientDriver
          ? absl::StrFormat("there is no NVIDIA driver, or it is too old for CUDA %d",
                            CUDART_VERSION / 1000)
          : cudaGetErrorString(result == cudaSuccess ? cudaErrorNoDevice : result)));
}

absl::StatusOr<int64_t> FreeMemoryBytes(int ordinal) {
  ABSL_RETURN_IF_ERROR(Activate(ordinal));
  size_t free = 0;
  size_t total = 0;
  ABSL_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo"));
  return static_cast<int64_t>(free);
}

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(const DeviceOptions& options) {
  const int ordinal = options.ordinal;
  ABSL_ASSIGN_OR_RETURN(const int count, CountDevices());
  if (ordinal < 0 || ordinal >= count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no GPU %d; this process sees %d", ordinal, count));
  }
  cudaDeviceProp gpu = {};
  ABSL_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&gpu, ordinal), "cudaGetDeviceProperties"));
  std::string description = absl::StrFormat("%s (sm_%d%d)", gpu.name, gpu.major, gpu.minor);
  if (std::pair(gpu.major, gpu.minor) < std::pair(8, 9)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "GPU %d is a %s, but shard8 needs compute capability 8.9 or later", ordinal, description));
  }
  return std::make_unique<CudaDevice>(
      ordinal, options.allocator ? options.allocator : DeviceAllocator(ordinal),
      std::move(description), gpu.major, options.tune_products);
}

absl::StatusOr<std::unique_ptr<Stream>> BorrowStream(Device& device, cudaStream_t stream) {
  if (device.kind() != DeviceKind::kCuda) {
    return absl::InvalidArgumentError("a CUDA stream needs a CUDA device");
  }
  return std::make_unique<CudaStream>(device, stream, /*owned=*/false,
                                      static_cast<CudaDevice&>(device).tunes_products());
}

}  // namespace shard8::cuda
