#include "comm/transport.h"

#include "absl/strings/str_cat.h"

namespace shard8::comm {
namespace {

std::string Payload(View view, std::string_view label) {
  std::string text = absl::StrCat(view.count, " ", Name(view.dtype));
  if (!label.empty()) absl::StrAppend(&text, " for \"", label, "\"");
  return text;
}

std::string Operation(const Collective& collective) {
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

std::string Signature(const Collective& collective) {
  return absl::StrCat(Operation(collective), " of ", Payload(collective.send, collective.label));
}

std::string Signature(const Message& message) {
  return absl::StrCat("transfer of ", Payload(message.view, message.label));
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
