#include "fsdp/optim/streamer.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"

namespace shard8::fsdp {
namespace {

// Long enough that a copy should take much longer than the calls that queue it.
constexpr int64_t kLongestPiece = 1 << 22;
// A small model's slots stay smaller than what they save.
constexpr int64_t kFewestPieces = 4;

// Orders `later` after all that is on `earlier`.
absl::Status HandOver(Stream& earlier, Event& event, Stream& later) {
  ABSL_RETURN_IF_ERROR(earlier.Record(event));
  return later.WaitFor(event);
}

}  // namespace

Streamer::Streamer(absl::Span<const DType> types, int64_t longest, BufferArena& arena)
    : piece_(std::min(kLongestPiece, RoundUp(CeilDiv(longest, kFewestPieces), kMomentBlock))) {
  int64_t bytes = 0;
  for (const DType type : types) {
    bytes += piece_ * SizeOf(type);
    if (type == DType::kU8) bytes += RoundUp(Stored::BaseBytes(piece_), kAlignment);
  }
  for (Slot& slot : slots_) slot.memory = arena.New(DType::kU8, bytes, Purpose::kWorkspace);
}

absl::Status Streamer::Start(Device& device) {
  ABSL_ASSIGN_OR_RETURN(uploads_, device.CreateStream());
  ABSL_ASSIGN_OR_RETURN(downloads_, device.CreateStream());
  ABSL_ASSIGN_OR_RETURN(boundary_, device.CreateEvent());
  for (Slot& slot : slots_) {
    ABSL_ASSIGN_OR_RETURN(slot.reached, device.CreateEvent());
  }
  return absl::OkStatus();
}

absl::Status Streamer::Begin(Stream& stream) { return HandOver(stream, *boundary_, *uploads_); }

absl::Status Streamer::End(Stream& stream) { return HandOver(*downloads_, *boundary_, stream); }

absl::Status Streamer::Pass(Stream& stream, absl::Span<const Stored> tensors, Update update) {
  const int64_t count = tensors.front().values.count;
  if (count == 0) return update(0, tensors);
  for (int64_t first = 0; first < count; first += piece_) {
    const Slot& slot = slots_[turn_++ % slots_.size()];
    ABSL_RETURN_IF_ERROR(uploads_->WaitFor(*slot.reached));
    absl::InlinedVector<Stored, 3> on_host, on_device;
    std::byte* free = slot.memory.as<std::byte>();
    for (const Stored& tensor : tensors) {
      const Stored& part =
          on_host.emplace_back(tensor.Slice(first, std::min(piece_, count - first)));
      on_device.push_back(part.At(std::exchange(free, free + part.CopyBytes())));
      ABSL_RETURN_IF_ERROR(part.CopyTo(*uploads_, on_device.back()));
    }
    ABSL_RETURN_IF_ERROR(HandOver(*uploads_, *slot.reached, stream));
    ABSL_RETURN_IF_ERROR(update(first, on_device));
    ABSL_RETURN_IF_ERROR(HandOver(stream, *slot.reached, *downloads_));
    for (size_t i = 0; i < tensors.size(); ++i) {
      ABSL_RETURN_IF_ERROR(on_device[i].CopyTo(*downloads_, on_host[i]));
    }
    ABSL_RETURN_IF_ERROR(downloads_->Record(*slot.reached));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
