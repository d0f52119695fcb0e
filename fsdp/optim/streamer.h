#ifndef SHARD8_FSDP_OPTIM_STREAMER_H_
#define SHARD8_FSDP_OPTIM_STREAMER_H_

#include <array>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/arena.h"
#include "fsdp/optim/kernels.h"

namespace shard8::fsdp {

// Brings offloaded tensors to the device in pieces, and takes them back. While the caller's stream
// updates one piece, a stream of this uploads the next, and another downloads the previous one.
class Streamer {
 public:
  // Gets the tensors' elements from `first` on, in device memory.
  using Update = absl::FunctionRef<absl::Status(int64_t first, absl::Span<const Stored> pieces)>;

  // For up to as many tensors at a time as there are `types`, each of up to `longest` elements.
  Streamer(absl::Span<const DType> types, int64_t longest, BufferArena& arena);
  absl::Status Start(Device& device);

  // Calls of `Pass` lie between these two, and no two of them take the same memory. The host's
  // memory is read after the work on `stream` so far, and is complete for what follows `End`.
  absl::Status Begin(Stream& stream);
  absl::Status End(Stream& stream);

  // The tensors are equally long. Empty ones make one piece.
  absl::Status Pass(Stream& stream, absl::Span<const Stored> tensors, Update update);

 private:
  struct Slot {
    View memory;
    std::unique_ptr<Event> reached;  // The end of the slot's latest copy or update.
  };

  const int64_t piece_;
  std::array<Slot, 3> slots_;
  int64_t turn_ = 0;
  std::unique_ptr<Event> boundary_;
  std::unique_ptr<Stream> uploads_, downloads_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_STREAMER_H_
