#include "tests/support/bench.h"

#include <cstring>
#include <utility>

#include "absl/time/clock.h"
#include "catch2/catch_test_macros.hpp"
#include "comm/run_ranks.h"
#include "tests/support/back_end.h"
#include "tests/support/reference.h"

namespace shard8::testing {

Bench::Bench() {
  back_end::RepeatForEachVariant();
  own_device_ = Must(back_end::CreateDevice(0, 1));
  stream_ = Must(own_device_->CreateStream());
}

Bench::Bench(Device& device) : stream_(Must(device.CreateStream())) {}

View Bench::New(DType dtype, int64_t count) {
  const View view =
      buffers_.emplace_back(Must(device().Allocate(dtype, count, Purpose::kActivations))).view();
  Must(stream().Upload(std::vector<uint8_t>(view.bytes(), 0xFF).data(), view));
  return view;
}

View Bench::Put(const Floats& values, DType dtype) {
  const View view = New(dtype, std::ssize(values));
  Set(view, values);
  return view;
}

void Bench::Set(View view, const Floats& values) const {
  Expect(view.count == std::ssize(values));
  const bool is_float = IsFp8(view.dtype) || IsWideFloat(view.dtype);
  std::vector<uint8_t> bytes(view.bytes());
  for (int64_t i = 0; i < view.count; ++i) {
    const uint64_t code =
        is_float ? Encode(view.dtype, values[i]) : static_cast<uint64_t>(values[i]);
    std::memcpy(&bytes[i * SizeOf(view.dtype)], &code, SizeOf(view.dtype));
  }
  Must(stream().Upload(bytes.data(), view));
}

Floats Bench::Get(View view) const {
  const bool is_float = IsFp8(view.dtype) || IsWideFloat(view.dtype);
  const std::vector<uint8_t> bytes = GetRaw<uint8_t>(view);
  Floats values(view.count);
  for (int64_t i = 0; i < view.count; ++i) {
    uint64_t code = 0;
    std::memcpy(&code, &bytes[i * SizeOf(view.dtype)], SizeOf(view.dtype));
    values[i] = is_float ? Decode(view.dtype, code) : static_cast<float>(code);
  }
  return values;
}

absl::Status Rank::Complete(absl::StatusOr<comm::Future> future) const {
  if (!future.ok()) return future.status();
  const absl::Status status = future->Wait(stream());
  return status.ok() ? ranks_.Await(stream()) : status;
}

void Rank::AwaitFailure() const {
  Await([&] { return !ranks_.Await(stream()).ok() || !ranks_.status().ok(); });
}

void Await(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + kLongTimeout;
  for (; !condition(); absl::SleepFor(absl::Milliseconds(1))) Expect(absl::Now() < deadline);
}

void OnRanks(int count, const std::function<void(Rank&)>& body, const comm::Options& options) {
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<Device*> pointers;
  pointers.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    pointers.push_back(devices.emplace_back(Must(back_end::CreateDevice(rank, count))).get());
  }
  const absl::Status status =
      comm::RunRanks(Must(back_end::Connect(pointers, options)), [&](comm::Communicator& ranks) {
        Rank rank(ranks);
        body(rank);
        return absl::OkStatus();
      });
  INFO(count << " ranks: " << status.message());
  REQUIRE(status.ok());
}

}  // namespace shard8::testing
