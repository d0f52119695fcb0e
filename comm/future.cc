#include "comm/future.h"

#include <utility>

#include "comm/transport.h"

namespace shard8::comm {

Future::Future(View result) : result_(result) {}

Future::Future(std::unique_ptr<Work> work, Stream& stream, View result)
    : work_(std::move(work)), stream_(&stream), result_(result) {}

Future::Future(Future&& other) noexcept { *this = std::move(other); }

Future& Future::operator=(Future&& other) noexcept {
  if (this == &other) return *this;
  Finish();
  work_ = std::move(other.work_);
  stream_ = other.stream_;
  result_ = std::exchange(other.result_, {});
  result_owner_ = std::move(other.result_owner_);
  return *this;
}

Future::~Future() { Finish(); }

absl::Status Future::Wait(Stream& stream) {
  return work_ == nullptr ? absl::OkStatus() : work_->Wait(stream);
}

void Future::Finish() {
  // A failure stays with the communicator, so its next operation reports it.
  if (work_ != nullptr) work_->Wait(*stream_).IgnoreError();
}

}  // namespace shard8::comm
