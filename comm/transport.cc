#include "comm/transport.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "device/split_mix.h"

namespace shard8::comm {
namespace {

std::string NameOf(const Collective& collective) {
  const std::string_view op = collective.op == ReduceOp::kSum ? " (sum)" : " (max)";
  switch (collective.kind) {
    case Collective::Kind::kAllGather:
      return "all-gather";
    case Collective::Kind::kReduceScatter:
      return absl::StrCat("reduce-scatter", op);
    case Collective::Kind::kAllReduce:
      return absl::StrCat("all-reduce", op);
    case Collective::Kind::kBroadcast:
      return absl::StrCat("broadcast from rank ", collective.root);
    case Collective::Kind::kAllToAll:
      break;
  }
  return "all-to-all";
}

}  // namespace

Operation OperationOf(const Collective& collective, const Label& label) {
  return {.name = NameOf(collective),
          .label = std::string(label.text),
          .microbatch = label.microbatch,
          .dtype = collective.send.dtype,
          .count = collective.send.count};
}

Operation OperationOf(const Message& message) {
  const bool sends = message.direction == Message::Direction::kSend;
  return {.is_transfer = true,
          .name = absl::StrCat(sends ? "send to rank " : "receive from rank ", message.peer),
          .label = std::string(message.label.text),
          .microbatch = message.label.microbatch,
          .dtype = message.view.dtype,
          .count = message.view.count};
}

std::string Signature(const Message& message) {
  Operation operation = OperationOf(message);
  operation.name = "transfer";
  return operation.Signature();
}

uint64_t HashText(uint64_t seed, std::string_view text) {
  uint64_t hash = SplitMix(seed, text.size());
  for (size_t at = 0; at < text.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, text.data() + at, std::min(sizeof(word), text.size() - at));
    hash = SplitMix(hash, word);
  }
  return hash;
}

absl::Status CheckOptions(const Options& options) {
  if (options.timeout > absl::ZeroDuration() && options.timeout <= absl::Hours(24 * 365)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the timeout must be positive and at most a year, not ", options.timeout));
}

absl::Status AbortedBy(Rank rank, const absl::Status& cause) {
  return absl::AbortedError(absl::StrCat("rank ", rank, " failed: ", cause.message()));
}

}  // namespace shard8::comm
