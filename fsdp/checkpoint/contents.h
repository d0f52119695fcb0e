// Which tensors a rank's parts of a model have, and which of them it writes.

#ifndef SHARD8_FSDP_CHECKPOINT_CONTENTS_H_
#define SHARD8_FSDP_CHECKPOINT_CONTENTS_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/checkpoint/narrow.h"
#include "fsdp/checkpoint/rank_file.h"
#include "io/consensus.h"

namespace shard8::fsdp {

// A key is one of these or a state's name, a slash, and a parameter's name.
inline constexpr std::string_view kWeightsPrefix = "weights/";
inline constexpr std::string_view kFp8Prefix = "fp8.";
inline constexpr std::string_view kCallerKey = "caller/state";

// A slice in this rank's memory. It may be empty.
struct LiveSlice {
  std::string key;
  Slice slice;
  Stored memory;
  StateTensor::Kind kind = StateTensor::Kind::kSharded;
  bool writes = false;  // Whether this rank saves it, of all in its mesh that hold it.
  bool trains = false;  // Whether it is a trainable weight.
  int holders = 0;      // Of one on the host: how many ranks its stage has.

  bool on_host() const { return kind == StateTensor::Kind::kWholeOnHost; }
};

// An error with this code if the bytes are of a weight that trains, and not all finite. A frozen
// weight may hold infinities on purpose, as a mask does.
absl::Status CheckFinite(const LiveSlice& live, std::string_view bytes, absl::StatusCode code);

// Open parts: nothing else reads or writes them while this lives, and `stream` is ordered after all
// that did.
struct OpenParts {
  // Collective. If any rank cannot open its parts, all get that error and none has a part open.
  absl::Status Open(Stream& stream, io::Consensus& consensus, absl::Span<const ModelPart> parts,
                    bool for_writing);
  absl::Status Close();

  std::vector<ShardReader> holds;
  std::vector<LiveSlice> slices;  // Weights and optimizer state.
};

// What one rank writes. Each slice is in one of the two other maps.
struct Contents {
  static absl::StatusOr<Contents> Collect(Stream& stream, absl::Span<const ModelPart> parts,
                                          const OpenParts& open);

  // Adds a vector, unless it is empty.
  void AddWhole(const std::string& key, std::string dtype, const void* data, size_t bytes);

  std::map<std::string, Slice> slices;
  std::map<std::string, LiveSlice> live;  // In device memory, or a snapshot of it.
  std::map<std::string, std::string> copies;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_CONTENTS_H_
