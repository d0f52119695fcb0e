#ifndef SHARD8_MODELS_ARENA_H_
#define SHARD8_MODELS_ARENA_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "device/device.h"

namespace shard8::models {

// Owns a model's activations. It keeps the first error, so that a list of allocations needs one
// check, at its end.
class Arena {
 public:
  // With no device, it only counts.
  explicit Arena(Device* device) : device_(device) {}

  View New(DType dtype, int64_t count) {
    bytes_ += RoundUp(count * SizeOf(dtype), kAlignment);
    if (device_ == nullptr || !status_.ok()) return {};
    absl::StatusOr<Buffer> buffer = device_->Allocate(dtype, count, Purpose::kActivations);
    status_ = buffer.status();
    return buffer.ok() ? buffers_.emplace_back(*std::move(buffer)).view() : View{};
  }

  const absl::Status& status() const { return status_; }
  int64_t bytes() const { return bytes_; }

 private:
  Device* device_;
  int64_t bytes_ = 0;
  std::vector<Buffer> buffers_;
  absl::Status status_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_ARENA_H_
