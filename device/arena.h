#ifndef SHARD8_DEVICE_ARENA_H_
#define SHARD8_DEVICE_ARENA_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "device/device.h"

namespace shard8 {

// Not thread-safe.
//
// A component states its device memory once, as calls of `New`. Its `Create` makes those calls on
// an arena with a device, and the planner makes the same calls on an arena without one, which only
// counts. An arena keeps its first error, so a list of calls needs one check, at its end.
class BufferArena {
 public:
  explicit BufferArena(Device* device = nullptr) : device_(device) {}

  // The view is empty without a device, and after an error.
  View New(DType dtype, int64_t count, Purpose purpose) {
    Count(count * SizeOf(dtype), purpose);
    return allocates() ? Keep(device_->Allocate(dtype, count, purpose), buffers_) : View{};
  }

  // The same in pinned host memory, which is zeroed.
  View NewOnHost(DType dtype, int64_t count, Purpose purpose) {
    host_bytes_[static_cast<int>(purpose)] += RoundUp(count * SizeOf(dtype), kAlignment);
    if (!allocates()) return {};
    const View view = Keep(device_->AllocateHostFor(purpose, dtype, count), host_buffers_);
    if (!view.empty()) std::memset(view.data, 0, view.bytes());
    return view;
  }

  // For a buffer that a stream or a communicator allocates on the component's behalf.
  void Count(int64_t bytes, Purpose purpose = Purpose::kWorkspace) {
    bytes_[static_cast<int>(purpose)] += RoundUp(bytes, kAlignment);
  }

  const absl::Status& status() const { return status_; }
  const std::array<int64_t, kPurposeCount>& bytes() const { return bytes_; }  // By `Purpose`.
  const std::array<int64_t, kPurposeCount>& host_bytes() const { return host_bytes_; }

  // Zeroes the buffers, and hands them over.
  absl::StatusOr<std::vector<Buffer>> TakeZeroed(Stream& stream) && {
    for (const Buffer& buffer : buffers_) status_.Update(stream.Zero(buffer.view()));
    if (!status_.ok()) return status_;
    std::ranges::move(host_buffers_, std::back_inserter(buffers_));
    return std::move(buffers_);
  }

 private:
  bool allocates() const { return device_ != nullptr && status_.ok(); }

  View Keep(absl::StatusOr<Buffer> buffer, std::vector<Buffer>& kept) {
    status_ = buffer.status();
    return buffer.ok() ? kept.emplace_back(*std::move(buffer)).view() : View{};
  }

  Device* device_;
  std::array<int64_t, kPurposeCount> bytes_ = {}, host_bytes_ = {};
  std::vector<Buffer> buffers_, host_buffers_;
  absl::Status status_;
};

}  // namespace shard8

#endif  // SHARD8_DEVICE_ARENA_H_
