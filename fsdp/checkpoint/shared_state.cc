#include "fsdp/checkpoint/shared_state.h"

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/json.h"

namespace shard8::fsdp {

absl::Status CheckSharedState(Stream& stream, io::Consensus& consensus, const Progress& progress,
                              const OpenParts& open) {
  std::map<std::string_view, std::string_view> shared = {{kCallerKey, progress.caller_state}};
  for (const LiveSlice& live : open.slices) {
    if (!live.on_host() || live.holders != consensus.ranks().size()) continue;
    shared[live.key] = std::string_view(live.memory.values.as<char>(), live.memory.values.bytes());
  }
  uint64_t most = shared.size();
  ABSL_RETURN_IF_ERROR(consensus.Largest(stream, {&most, 1}));

  // The largest of a checksum and of its complement are complements only if all ranks have the
  // same.
  std::vector<uint64_t> checksums;
  for (const auto& [key, bytes] : shared) {
    const uint64_t checksum = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
    const bool abstains = bytes.empty() && !consensus.is_first();
    checksums.insert(checksums.end(), {abstains ? 0 : checksum, abstains ? 0 : ~checksum});
  }
  checksums.resize(2 * most);
  ABSL_RETURN_IF_ERROR(consensus.Largest(stream, absl::MakeSpan(checksums)));
  absl::Status status;
  const uint64_t* pair = checksums.data();
  for (auto state = shared.begin(); state != shared.end() && status.ok(); ++state, pair += 2) {
    if (pair[0] == ~pair[1]) continue;
    status = absl::FailedPreconditionError(
        absl::StrCat("cannot save a checkpoint: the ranks have different values for ",
                     io::Quoted(state->first), ", of which it holds only one"));
  }
  return consensus.Agree(stream, status);
}

}  // namespace shard8::fsdp
