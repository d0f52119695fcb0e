#include "fsdp/tracer.h"

#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::fsdp {

absl::Status CollectiveTracer::Attach(Trace* trace, Stream& stream, std::string_view track) {
  if (trace == nullptr) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(witness_, stream.device().CreateStream());
  trace_ = trace;
  stream_ = &stream;
  trace->NameTrack(stream, track);
  return absl::OkStatus();
}

CollectiveTracer::Span CollectiveTracer::Begin(std::string_view category, std::string_view unit,
                                               std::optional<int> microbatch) {
  if (trace_ == nullptr) return std::nullopt;
  return trace_->Begin(*stream_,
                       {std::string(category), absl::StrCat(category, " ", unit), microbatch});
}

void CollectiveTracer::Follow(const Span& span, comm::Future& future) {
  // The runtime's own wait reports a failure.
  if (span.has_value()) future.Wait(*witness_).IgnoreError();
}

absl::Status CollectiveTracer::End(Span& span, Stream& waiter) {
  if (!span.has_value()) return absl::OkStatus();
  trace_->End(*witness_, *std::exchange(span, std::nullopt));
  ABSL_RETURN_IF_ERROR(witnessed_.Mark(*witness_));
  return witnessed_.Guard(waiter);
}

}  // namespace shard8::fsdp
