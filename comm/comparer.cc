#include "comm/comparer.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "device/within.h"

namespace shard8::comm {
namespace {

using Kind = Collective::Kind;

constexpr int64_t kMaxTextBytes = int64_t{1} << 30;
constexpr int64_t kMinBufferBytes = 16 << 10;
constexpr std::string_view kEnd("\0", 1);

struct Digest {
  uint64_t hash = 0;
  int64_t shown_rank = 0;
};

std::string Encode(absl::Span<const Fact> facts) {
  std::string text;
  for (const Fact& fact : facts) absl::StrAppend(&text, fact.name, kEnd, fact.value, kEnd);
  return text;
}

std::vector<Fact> Decode(std::string_view text) {
  const std::vector<std::string> parts = absl::StrSplit(text, '\0');
  std::vector<Fact> facts;
  for (size_t i = 0; i + 1 < parts.size(); i += 2) facts.push_back({parts[i], parts[i + 1]});
  return facts;
}

Difference FirstDifference(absl::Span<const Fact> first, absl::Span<const Fact> other) {
  std::map<std::string_view, Difference> by_name;
  for (const Fact& fact : first) by_name[fact.name].first_value = fact.value;
  for (const Fact& fact : other) by_name[fact.name].other_value = fact.value;
  for (const bool in_both : {true, false}) {
    for (const absl::Span<const Fact> facts : {first, other}) {
      for (const Fact& fact : facts) {
        Difference& found = by_name[fact.name];
        if (found.first_value == found.other_value) continue;
        if (in_both && !(found.first_value && found.other_value)) continue;
        found.name = fact.name;
        return found;
      }
    }
  }
  return {.name = "the order of what they compare"};
}

}  // namespace

absl::Status Difference::AsError(std::string_view verb) const {
  return Tagged(kMismatchTag, absl::FailedPreconditionError(absl::StrCat(
                                  "ranks disagree on ", name, ": rank ", first_rank, " ", verb, " ",
                                  first_value.value_or("none"), ", but rank ", other_rank, " ",
                                  verb, " ", other_value.value_or("none"))));
}

int64_t Communicator::TextBufferBytes(int ranks) {
  return ranks == 1 ? 0 : std::max<int64_t>(kMinBufferBytes, sizeof(Digest) * ranks);
}

absl::StatusOr<View> Comparer::HostMemory(int64_t bytes) {
  Device& device = transport_.device();
  if (stream_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(stream_, device.CreateStream());
  }
  auto& [capacity, on_host, on_device] = *memory_;
  if (on_device.view().empty()) {
    ABSL_ASSIGN_OR_RETURN(on_host, device.AllocateHost(DType::kU8, capacity));
    ABSL_ASSIGN_OR_RETURN(on_device, device.Allocate(DType::kU8, capacity, Purpose::kWorkspace));
  }
  return on_host.view().First(std::min(bytes, capacity));
}

absl::Status Comparer::Share(View host, Kind kind, Rank root, std::string_view label) {
  const View whole = memory_->on_device.view().First(host.count);
  const int64_t piece = whole.count / transport_.size();
  const Collective call = {.kind = kind,
                           .send = kind == Kind::kAllGather
                                       ? whole.Slice(piece * transport_.rank().value(), piece)
                                       : whole,
                           .receive = whole,
                           .root = root};
  ABSL_RETURN_IF_ERROR(stream_->Copy(host, whole));
  ABSL_ASSIGN_OR_RETURN(
      const auto work,
      transport_.Start(*stream_, call, std::make_shared<Record>(OperationOf(call, label))));
  ABSL_RETURN_IF_ERROR(work->Wait(*stream_));
  ABSL_RETURN_IF_ERROR(stream_->Copy(whole, host));
  return transport_.Await(*stream_);
}

absl::StatusOr<std::string> Comparer::Broadcast(std::string_view text, Rank root,
                                                std::string_view label) {
  if (transport_.size() == 1) return std::string(text);
  ABSL_ASSIGN_OR_RETURN(View host, HostMemory(sizeof(int64_t)));
  *host.as<int64_t>() = std::ssize(text);
  ABSL_RETURN_IF_ERROR(Share(host, Kind::kBroadcast, root, label));
  const int64_t bytes = *host.as<int64_t>();
  if (bytes < 0 || bytes > kMaxTextBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a text for other ranks has at most 1 GiB, not ", bytes, " bytes"));
  }
  std::string result;
  while (std::ssize(result) < bytes) {
    ABSL_ASSIGN_OR_RETURN(host, HostMemory(bytes - std::ssize(result)));
    if (transport_.rank() == root) text.copy(host.as<char>(), host.count, result.size());
    ABSL_RETURN_IF_ERROR(Share(host, Kind::kBroadcast, root, label));
    result.append(host.as<char>(), host.count);
  }
  return result;
}

absl::StatusOr<std::optional<Difference>> Comparer::Compare(absl::Span<const Fact> facts,
                                                            std::string_view label) {
  if (transport_.size() == 1) return std::nullopt;
  const std::string text = Encode(facts);
  ABSL_ASSIGN_OR_RETURN(const View host, HostMemory(sizeof(Digest) * transport_.size()));
  const absl::Span<Digest> digests(host.as<Digest>(), transport_.size());
  digests[transport_.rank().value()] = {HashText(0, text), shown_rank_.value()};
  ABSL_RETURN_IF_ERROR(Share(host, Kind::kAllGather, Rank(0), label));
  const auto other = std::ranges::find_if(
      digests, [&](const Digest& digest) { return digest.hash != digests.front().hash; });
  if (other == digests.end()) return std::nullopt;

  const Rank other_rank(static_cast<int>(other - digests.begin()));
  const std::pair shown(Rank(digests.front().shown_rank), Rank(other->shown_rank));
  ABSL_ASSIGN_OR_RETURN(const std::string first_text, Broadcast(text, Rank(0), label));
  ABSL_ASSIGN_OR_RETURN(const std::string other_text, Broadcast(text, other_rank, label));
  Difference difference = FirstDifference(Decode(first_text), Decode(other_text));
  std::tie(difference.first_rank, difference.other_rank) = shown;
  return difference;
}

}  // namespace shard8::comm
