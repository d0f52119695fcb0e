#ifndef SHARD8_FSDP_CHECKPOINT_SHARED_STATE_H_
#define SHARD8_FSDP_CHECKPOINT_SHARED_STATE_H_

#include "absl/status/status.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/checkpoint/contents.h"
#include "io/consensus.h"

namespace shard8::fsdp {

// Collective. One rank writes the host state that several hold, and all load its copy. This refuses
// a `caller_state` that differs between ranks, and whole state that differs within a part which all
// ranks hold.
absl::Status CheckSharedState(Stream& stream, io::Consensus& consensus, const Progress& progress,
                              const OpenParts& open);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_SHARED_STATE_H_
