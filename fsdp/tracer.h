#ifndef SHARD8_FSDP_TRACER_H_
#define SHARD8_FSDP_TRACER_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "comm/future.h"
#include "device/trace.h"
#include "fsdp/fence.h"

namespace shard8::fsdp {

// Puts one stream's collectives on a trace, or does nothing if there is none.
//
// The stream itself is no witness of a collective's end: it may not wait for it, or only behind
// later ones. So a second stream waits for just that.
class CollectiveTracer {
 public:
  using Span = std::optional<Trace::SpanId>;

  absl::Status Attach(Trace* trace, Stream& stream, std::string_view track);

  Span Begin(std::string_view category, std::string_view unit, std::optional<int> microbatch);
  // Call this for each of a span's futures, where the runtime waits for it anyway, and then `End`.
  void Follow(const Span& span, comm::Future& future);
  // `waiter` is the stream that needs the result. It then also waits for the witness, so that the
  // trace never shows it going on too early.
  absl::Status End(Span& span, Stream& waiter);

 private:
  Trace* trace_ = nullptr;
  Stream* stream_ = nullptr;
  std::unique_ptr<Stream> witness_;
  Fence witnessed_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_TRACER_H_
