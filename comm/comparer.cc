#include "comm/comparer.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "comm/piece_size.h"
#include "device/split_mix.h"
#include "device/within.h"

namespace shard8::comm {
namespace {

using Kind = Collective::Kind;

constexpr int64_t kMaxTextBytes = int64_t{1} << 30;
constexpr int64_t kMinBufferBytes = 16 << 10;
constexpr std::string_view kEnd("\0", 1);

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

uint64_t HashPiece(int sender, int receiver, PieceSize size) {
  uint64_t hash = 0;
  for (const int64_t part : {int64_t{sender}, int64_t{receiver}, size.count, size.dtype}) {
    hash = SplitMix(hash, part);
  }
  return hash;
}

}  // namespace

absl::Status Difference::AsError(std::string_view verb) const {
  return Tagged(kMismatchTag, absl::FailedPreconditionError(absl::StrCat(
                                  "ranks disagree on ", name, ": rank ", first_rank, " ", verb, " ",
                                  first_value.value_or("none"), ", but rank ", other_rank, " ",
                                  verb, " ", other_value.value_or("none"))));
}

int64_t Communicator::TextBufferBytes(int ranks) {
  return ranks == 1 ? 0 : std::max<int64_t>(kMinBufferBytes, sizeof(Comparer::Digest) * ranks);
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

absl::StatusOr<absl::Span<const Comparer::Digest>> Comparer::GatherDigests(uint64_t hash,
                                                                           std::string_view label) {
  ABSL_ASSIGN_OR_RETURN(const View host, HostMemory(sizeof(Digest) * transport_.size()));
  const absl::Span<Digest> digests(host.as<Digest>(), transport_.size());
  digests[transport_.rank().value()] = {hash, shown_rank_.value()};
  ABSL_RETURN_IF_ERROR(Share(host, Kind::kAllGather, Rank(0), label));
  return digests;
}

absl::StatusOr<std::optional<Difference>> Comparer::Compare(absl::Span<const Fact> facts,
                                                            std::string_view label) {
  if (transport_.size() == 1) return std::nullopt;
  const std::string text = Encode(facts);
  ABSL_ASSIGN_OR_RETURN(const auto digests, GatherDigests(HashText(0, text), label));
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

// The sender of a piece adds its hash and the receiver subtracts it, so one all-gather shows
// whether all agree. The sizes themselves travel only if they do not.
absl::Status Comparer::ComparePieces(const Collective& call, const Operation& operation) {
  constexpr std::string_view kLabel = "checking the sizes of an all-to-all-v";
  const int size = transport_.size();
  const int rank = transport_.rank().value();
  if (size == 1) return absl::OkStatus();
  std::vector<PeerSizes> own(size);
  uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    own[peer] = {PieceSize(call.pieces->send[peer]), PieceSize(call.pieces->receive[peer])};
    balance += HashPiece(rank, peer, own[peer].sent) - HashPiece(peer, rank, own[peer].expected);
  }
  ABSL_ASSIGN_OR_RETURN(const auto digests, GatherDigests(balance, kLabel));
  uint64_t total = 0;
  for (const Digest& digest : digests) total += digest.hash;
  if (total == 0) return absl::OkStatus();

  const std::string_view bytes(reinterpret_cast<const char*>(own.data()), size * sizeof(PeerSizes));
  std::vector<std::vector<PeerSizes>> all(size, own);
  for (int root = 0; root < size; ++root) {
    ABSL_ASSIGN_OR_RETURN(const std::string theirs, Broadcast(bytes, Rank(root), kLabel));
    theirs.copy(reinterpret_cast<char*>(all[root].data()), bytes.size());
  }
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      ABSL_RETURN_IF_ERROR(
          CheckPiece(operation, from, all[from][to].sent, to, all[to][from].expected));
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::comm
