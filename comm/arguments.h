// The checks that a rank can make alone, before a call reaches its back end.

#ifndef SHARD8_COMM_ARGUMENTS_H_
#define SHARD8_COMM_ARGUMENTS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/transport.h"

namespace shard8::comm {

absl::Status CheckCall(const Stream& stream, const Transport& transport, const Collective& call,
                       const Label& label);
absl::Status CheckCall(const Stream& stream, const Transport& transport, const Message& message);

// An all-to-all-v of the fronts of these views, if they hold the counts. It still needs
// `CheckCall`.
absl::StatusOr<Collective> CutIntoPieces(const Transport& transport, View send,
                                         absl::Span<const int64_t> send_counts, View receive,
                                         absl::Span<const int64_t> receive_counts,
                                         const Label& label);

}  // namespace shard8::comm

#endif  // SHARD8_COMM_ARGUMENTS_H_
