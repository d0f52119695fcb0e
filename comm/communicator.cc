#include "comm/communicator.h"

#include <cstdint>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/arguments.h"
#include "comm/comparer.h"
#include "comm/history.h"
#include "comm/transport.h"
#include "device/split_mix.h"

namespace shard8::comm {
namespace {

using Kind = Collective::Kind;

void Count(const Collective& call, Rank rank, int size, Traffic& traffic) {
  const int64_t others = call.receive.bytes() * (size - 1);
  if (call.kind == Kind::kAllGather) {
    ++traffic.all_gathers;
    traffic.bytes_sent += others / size;
  } else if (call.kind == Kind::kReduceScatter) {
    ++traffic.reduce_scatters;
    traffic.bytes_sent += others;
  } else if (call.kind == Kind::kAllReduce) {
    ++traffic.all_reduces;
    traffic.bytes_sent += 2 * others / size;
  } else if (call.kind == Kind::kAllToAll) {
    ++traffic.all_to_alls;
    traffic.bytes_sent += others / size;
  } else if (call.kind == Kind::kAllToAllV) {
    ++traffic.all_to_alls;
    traffic.bytes_sent += call.send.bytes() - call.pieces->send[rank.value()].bytes();
  }
}

}  // namespace

// Reusing a result only on the stream that last used it needs no event.
struct Communicator::Result {
  const Stream* stream = nullptr;
  Buffer buffer;
};

Communicator::Communicator(std::unique_ptr<Transport> transport, const Options& options)
    : Communicator(std::move(transport), options, nullptr, "world") {}

Communicator::Communicator(std::unique_ptr<Transport> transport, const Options& options,
                           const Communicator* parent, std::string group)
    : options_(options),
      history_(parent ? parent->history_ : std::make_shared<History>(transport->rank())),
      group_(std::move(group)),
      hash_(HashText(0, group_)),
      transport_(std::move(transport)),
      comparer_(std::make_unique<Comparer>(*transport_, history_->rank(),
                                           parent ? parent->comparer_.get() : nullptr)) {}

Communicator::~Communicator() = default;

Device& Communicator::device() const { return transport_->device(); }
Rank Communicator::rank() const { return transport_->rank(); }
int Communicator::size() const { return transport_->size(); }

std::string Communicator::NameOf(int64_t sequence) const {
  return absl::StrCat("operation ", sequence, " of group \"", group_, "\"");
}

std::shared_ptr<Record> Communicator::Note(Operation&& operation) {
  operation.group = group_;
  operation.sequence = collectives_++;
  std::shared_ptr<Record> record = history_->Add(std::move(operation));
  hash_ = SplitMix(hash_, record->digest);
  return record;
}

absl::StatusOr<std::shared_ptr<Record>> Communicator::Announce(Operation&& operation) {
  std::shared_ptr<Record> record = Note(std::move(operation));
  if (!options_.check_collectives) return record;

  ABSL_ASSIGN_OR_RETURN(
      const std::optional<Difference> difference,
      comparer_->Compare({{NameOf(record->operation.sequence), record->operation.Signature()}},
                         "checking a collective"));
  if (!difference.has_value()) return record;
  absl::Status error = difference->AsError("issued");
  Abort(error);
  return error;
}

absl::StatusOr<Future> Communicator::Start(Stream& stream, const Collective& collective,
                                           const Label& label) {
  ABSL_RETURN_IF_ERROR(CheckCall(stream, *transport_, collective, label));
  ABSL_ASSIGN_OR_RETURN(auto record, Announce(OperationOf(collective, label)));
  if (options_.check_collectives && collective.kind == Kind::kAllToAllV) {
    const absl::Status alike = comparer_->ComparePieces(collective, record->operation);
    if (!alike.ok()) Abort(alike);
    ABSL_RETURN_IF_ERROR(alike);
  }
  ABSL_ASSIGN_OR_RETURN(auto work, transport_->Start(stream, collective, std::move(record)));
  Count(collective, rank(), size(), traffic_);
  return Future(std::move(work), stream, collective.receive);
}

absl::StatusOr<Future> Communicator::AllGather(Stream& stream, View send, View receive,
                                               Label label) {
  return Start(stream, {.kind = Kind::kAllGather, .send = send, .receive = receive}, label);
}

absl::StatusOr<Future> Communicator::ReduceScatter(Stream& stream, View send, View receive,
                                                   ReduceOp op, Label label) {
  return Start(stream, {.kind = Kind::kReduceScatter, .op = op, .send = send, .receive = receive},
               label);
}

absl::StatusOr<Future> Communicator::DivideAndReduceScatter(Stream& stream, View send, View receive,
                                                            float divisor, Label label) {
  return Start(stream,
               {.kind = Kind::kReduceScatter, .send = send, .receive = receive, .divisor = divisor},
               label);
}

absl::StatusOr<Future> Communicator::AllReduceInPlace(Stream& stream, View data, ReduceOp op,
                                                      Label label) {
  return Start(stream, {.kind = Kind::kAllReduce, .op = op, .send = data, .receive = data}, label);
}

absl::StatusOr<std::shared_ptr<Communicator::Result>> Communicator::TakeResult(Stream& stream,
                                                                               View like) {
  const auto is_free = [&](const std::shared_ptr<Result>& result) {
    return result.use_count() == 1 && result->stream == &stream;
  };
  for (const auto& result : results_) {
    if (is_free(result) && result->buffer.view().bytes() >= like.bytes()) return result;
  }
  std::erase_if(results_, is_free);  // All too small, and the new one will serve in their place.
  ABSL_ASSIGN_OR_RETURN(Buffer buffer,
                        device().Allocate(like.dtype, like.count, Purpose::kWorkspace));
  return results_.emplace_back(std::make_shared<Result>(&stream, std::move(buffer)));
}

absl::StatusOr<Future> Communicator::AllReduce(Stream& stream, View input, ReduceOp op,
                                               Label label) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Result> result, TakeResult(stream, input));
  const View output = {result->buffer.view().data, input.dtype, input.count};
  ABSL_ASSIGN_OR_RETURN(
      Future future,
      Start(stream, {.kind = Kind::kAllReduce, .op = op, .send = input, .receive = output}, label));
  future.result_owner_ = std::move(result);
  return future;
}

absl::StatusOr<Future> Communicator::Broadcast(Stream& stream, View data, Rank root, Label label) {
  return Start(stream, {.kind = Kind::kBroadcast, .send = data, .receive = data, .root = root},
               label);
}

absl::StatusOr<Future> Communicator::AllToAll(Stream& stream, View send, View receive,
                                              Label label) {
  return Start(stream, {.kind = Kind::kAllToAll, .send = send, .receive = receive}, label);
}

absl::StatusOr<Future> Communicator::AllToAllV(Stream& stream, View send,
                                               absl::Span<const int64_t> send_counts, View receive,
                                               absl::Span<const int64_t> receive_counts,
                                               Label label) {
  ABSL_ASSIGN_OR_RETURN(const Collective call, CutIntoPieces(*transport_, send, send_counts,
                                                             receive, receive_counts, label));
  return Start(stream, call, label);
}

absl::StatusOr<Future> Communicator::Send(Stream& stream, View data, Rank peer, Label label) {
  return Exchange(stream, {Message{Message::Direction::kSend, data, peer, label}});
}

absl::StatusOr<Future> Communicator::Receive(Stream& stream, View data, Rank peer, Label label) {
  ABSL_ASSIGN_OR_RETURN(
      Future future, Exchange(stream, {Message{Message::Direction::kReceive, data, peer, label}}));
  future.result_ = data;
  return future;
}

absl::StatusOr<Future> Communicator::Exchange(Stream& stream, absl::Span<const Message> messages) {
  for (const Message& message : messages) {
    ABSL_RETURN_IF_ERROR(CheckCall(stream, *transport_, message));
  }
  std::vector<std::shared_ptr<Record>> records;
  for (const Message& message : messages) {
    Operation operation = OperationOf(message);
    operation.group = group_;
    operation.sequence = transfers_++;
    records.push_back(history_->Add(std::move(operation)));
  }
  ABSL_ASSIGN_OR_RETURN(auto work, transport_->Exchange(stream, messages, records));
  return Future(std::move(work), stream, {});
}

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Split(std::optional<int> color, int key,
                                                                  std::string_view name) {
  if (color.value_or(0) < 0 || color.value_or(0) > kMaxColor) {
    return absl::InvalidArgumentError("a color cannot be negative, or above 2^30");
  }
  ABSL_ASSIGN_OR_RETURN(const auto record, Announce({.name = "split"}));
  ABSL_ASSIGN_OR_RETURN(auto child, transport_->Split(color.value_or(-1), key));
  record->complete = true;
  if (child == nullptr) return nullptr;
  // The sequence number tells apart splits of one name.
  std::string group = absl::StrCat(group_, ".", record->operation.sequence, "/", name, " ", *color);
  return absl::WrapUnique(new Communicator(std::move(child), options_, this, std::move(group)));
}

absl::StatusOr<std::string> Communicator::BroadcastText(std::string_view text, Rank root,
                                                        Label label) {
  if (root.value() < 0 || root.value() >= size()) {
    return absl::InvalidArgumentError(absl::StrCat("there is no rank ", root, " among ", size()));
  }
  ABSL_ASSIGN_OR_RETURN(const auto record, Announce({.name = absl::StrCat("text from rank ", root),
                                                     .label = std::string(label.text)}));
  absl::StatusOr<std::string> result = comparer_->Broadcast(text, root, label.text);
  record->complete = result.ok();
  return result;
}

// It is not announced, since whether to check may be among the facts.
absl::Status Communicator::CheckAgreement(absl::Span<const Fact> facts) {
  const auto record = Note({.name = "comparison"});
  ABSL_ASSIGN_OR_RETURN(const auto difference, comparer_->Compare(facts, "comparing the ranks"));
  record->complete = true;
  return difference.has_value() ? difference->AsError("has") : absl::OkStatus();
}

absl::Status Communicator::FindMismatch() {
  std::vector<Fact> facts;
  for (const Operation& operation : RecentOperations()) {
    if (operation.group != group_ || operation.is_transfer) continue;
    facts.push_back({NameOf(operation.sequence), operation.Signature()});
  }
  ABSL_ASSIGN_OR_RETURN(const auto difference, comparer_->Compare(facts, "finding a mismatch"));
  // One that only one side still remembers is no mismatch.
  const bool found = difference.has_value() && difference->first_value && difference->other_value;
  return found ? difference->AsError("issued") : absl::OkStatus();
}

std::vector<Operation> Communicator::RecentOperations() const { return history_->Recent(); }

absl::Status Communicator::status() const { return transport_->status(); }

void Communicator::JoinFailures(absl::Span<Communicator* const> groups) {
  for (const Communicator* group : groups) {
    for (const Communicator* other : groups) {
      Alarm* const own = group->transport_->alarm();
      const Alarm* const followed = other->transport_->alarm();
      if (own != nullptr && followed != nullptr) own->Follow(*followed);
    }
  }
}

absl::Status Communicator::ReserveWorkspaces(absl::Span<const int64_t> bytes) {
  return transport_->ReserveWorkspaces(bytes);
}

absl::Status Communicator::Await(Stream& stream) { return transport_->Await(stream); }

void Communicator::Abort(const absl::Status& cause) { transport_->Abort(cause); }

}  // namespace shard8::comm
