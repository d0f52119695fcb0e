#include "comm/transport.h"

#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "device/split_mix.h"
#include "device/within.h"

namespace shard8::comm {
namespace {

std::string NameOf(const Collective& collective) {
  const bool sums = collective.op == ReduceOp::kSum;
  switch (collective.kind) {
    case Collective::Kind::kAllGather:
      return "all-gather";
    case Collective::Kind::kReduceScatter:
      return sums ? "reduce-scatter (sum)" : "reduce-scatter (max)";
    case Collective::Kind::kAllReduce:
      return sums ? "all-reduce (sum)" : "all-reduce (max)";
    case Collective::Kind::kBroadcast:
      return absl::StrCat("broadcast from rank ", collective.root);
    case Collective::Kind::kAllToAllV:
      return "all-to-all-v";
    case Collective::Kind::kAllToAll:
      break;
  }
  return "all-to-all";
}

uint64_t DigestOf(const Operation& operation) {
  const bool sized = operation.dtype.has_value() && !operation.size_varies;
  const uint64_t type = sized ? 1 + static_cast<uint64_t>(*operation.dtype) : 0;
  const int64_t count = sized ? operation.count : 0;
  const uint64_t name = operation.is_transfer ? 0 : HashText(0, operation.name);
  const uint64_t divisor = std::bit_cast<uint32_t>(operation.divisor);
  return SplitMix(name, HashText(SplitMix(divisor << 32 | type, count), operation.label));
}

}  // namespace

Operation OperationOf(const Collective& collective, const Label& label) {
  return {.name = NameOf(collective),
          .label = std::string(label.text),
          .microbatch = label.microbatch,
          .dtype = collective.send.dtype,
          .count = collective.send.count,
          .divisor = collective.divisor,
          .size_varies = collective.kind == Collective::Kind::kAllToAllV};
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

std::string SharedSignature(Operation operation) {
  if (operation.is_transfer) operation.name = "transfer";
  return operation.Signature();
}

uint64_t HashText(uint64_t seed, std::string_view text) {
  uint64_t hash = SplitMix(seed, text.size());
  for (; text.size() >= sizeof(uint64_t); text.remove_prefix(sizeof(uint64_t))) {
    uint64_t word = 0;
    std::memcpy(&word, text.data(), sizeof(word));
    hash = SplitMix(hash, word);
  }
  uint64_t rest = 0;
  for (const char letter : text) rest = rest << 8 | static_cast<uint8_t>(letter);
  return SplitMix(hash, rest);
}

Record::Record(Operation&& issued) : operation(std::move(issued)), digest(DigestOf(operation)) {}

absl::Status CheckOptions(const Options& options) {
  if (options.timeout > absl::ZeroDuration() && options.timeout <= absl::Hours(24 * 365)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the timeout must be positive and at most a year, not ", options.timeout));
}

absl::Status AbortedBy(Rank rank, const absl::Status& cause) {
  return Tagged(TagOf(cause),
                absl::AbortedError(absl::StrCat("rank ", rank, " failed: ", cause.message())));
}

}  // namespace shard8::comm
