#include "fsdp/shard_access.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {
namespace {

// The part of the wanted elements that one rank of the shard group owns.
struct OwnedPart {
  comm::Rank owner;
  View in_whole;  // Only on a rank that has the whole.
  View in_shard;  // Only on the owner.
};

absl::StatusOr<std::vector<OwnedPart>> FindParts(Runtime& runtime, const WholeParam& what,
                                                 View whole, bool changes_frozen) {
  const Layout& layout = runtime.layout();
  const comm::Mesh& mesh = runtime.mesh();
  if (what.param < 0 || what.param >= layout.param_count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no parameter ", what.param, "; the model has ", layout.param_count));
  }
  const UnitLayout& unit =
      *--std::ranges::upper_bound(layout.units, what.param, {}, &UnitLayout::first_param);
  const ParamLayout& param = unit.params[what.param - unit.first_param];
  const ParamShard& shard = runtime.store().params()[what.param];
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("parameter \"", shard.spec->name, "\": ", problem...));
  };
  if (!shard.spec->trainable && (what.gradient || changes_frozen)) {
    return invalid(
        "it is frozen, so it has no gradient, and only ShardManager::Write can change it");
  }
  const int root = what.root.value_or(comm::Rank(mesh.data_rank())).value();
  if (root < 0 || root >= mesh.data_size()) return invalid("there is no rank ", root);
  const int64_t count = what.count.value_or(param.count - std::max<int64_t>(what.offset, 0));
  if (what.offset < 0 || count < 0 || count > param.count - what.offset) {
    return invalid("the range is not within its ", param.count, " elements");
  }
  const bool has_whole = root == mesh.data_rank();
  if (has_whole && (whole.dtype != DType::kF32 || whole.count != count || !IsValid(whole))) {
    return invalid("the view must hold ", count, " fp32 values, not ", whole.count, " ",
                   Name(whole.dtype));
  }
  std::vector<OwnedPart> parts;
  for (int owner = 0; owner < mesh.shard->size(); ++owner) {
    const LocalSlice slice = SliceOf(unit.flats[param.flat], param, owner);
    const int64_t begin = std::max(what.offset, slice.param_offset);
    const int64_t length = std::min(what.offset + count, slice.param_offset + slice.count) - begin;
    if (length <= 0) continue;
    OwnedPart& part = parts.emplace_back(comm::Rank(owner));
    if (has_whole) part.in_whole = whole.Slice(begin - what.offset, length);
    if (part.owner != mesh.shard->rank()) continue;
    part.in_shard =
        (what.gradient ? shard.gradients : shard.weights).Slice(begin - shard.offset, length);
  }
  return parts;
}

absl::Status WaitOn(Stream& stream, absl::StatusOr<comm::Future> future) {
  return future.ok() ? future->Wait(stream) : future.status();
}

// Moves the parts between the root and their owners in the root's replica.
absl::Status ExchangeWithRoot(Stream& stream, const comm::Mesh& mesh,
                              absl::Span<const OwnedPart> parts, int root, bool scatter,
                              comm::Label label) {
  using enum comm::Message::Direction;
  const int shards = mesh.shard->size();
  if (root / shards != mesh.data_rank() / shards) return absl::OkStatus();
  std::vector<comm::Message> messages;
  for (const auto& [owner, in_whole, in_shard] : parts) {
    if (in_whole.empty() == in_shard.empty()) continue;
    messages.push_back(in_shard.empty()
                           ? comm::Message{scatter ? kSend : kReceive, in_whole, owner, label}
                           : comm::Message{scatter ? kReceive : kSend, in_shard,
                                           comm::Rank(root % shards), label});
  }
  return messages.empty() ? absl::OkStatus()
                          : WaitOn(stream, mesh.shard->Exchange(stream, messages));
}

}  // namespace

ShardReader::ShardReader(ShardReader&& other) noexcept
    : runtime_(std::exchange(other.runtime_, nullptr)),
      stream_(other.stream_),
      written_(other.written_) {}

ShardReader::~ShardReader() { Close().IgnoreError(); }

absl::Status ShardReader::Close() {
  if (runtime_ == nullptr) return absl::OkStatus();
  return std::exchange(runtime_, nullptr)->EndAccess(*stream_, written_);
}

absl::Status ShardReader::Cancel() {
  if (runtime_ == nullptr) return absl::OkStatus();
  return std::exchange(runtime_, nullptr)->EndAccess(*stream_, std::nullopt);
}

absl::Status ShardReader::Move(const WholeParam& what, View whole, bool scatter) {
  Stream& stream = *stream_;
  const comm::Mesh& mesh = runtime_->mesh();
  ABSL_ASSIGN_OR_RETURN(const auto parts,
                        FindParts(*runtime_, what, whole, scatter && written_ != Written::kAll));
  const comm::Label label = runtime_->store().params()[what.param].spec->name;
  View own;
  for (const auto& [owner, in_whole, in_shard] : parts) {
    if (!in_shard.empty()) own = in_shard;
    if (!in_whole.empty() && !in_shard.empty()) {
      ABSL_RETURN_IF_ERROR(scatter ? stream.Copy(in_whole, in_shard)
                                   : stream.Copy(in_shard, in_whole));
    }
    if (scatter || what.root.has_value()) continue;
    ABSL_RETURN_IF_ERROR(WaitOn(stream, mesh.shard->Broadcast(stream, in_whole, owner, label)));
  }
  if (!what.root.has_value()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ExchangeWithRoot(stream, mesh, parts, what.root->value(), scatter, label));
  if (!scatter || mesh.replicate == nullptr || own.empty()) return absl::OkStatus();
  const comm::Rank replica(what.root->value() / mesh.shard->size());
  return WaitOn(stream, mesh.replicate->Broadcast(stream, own, replica, label));
}

absl::Status ShardReader::Gather(const WholeParam& what, View whole) {
  if (runtime_ == nullptr) return absl::FailedPreconditionError("the reader or writer is closed");
  return runtime_->AbortIfError(Move(what, whole, /*scatter=*/false));
}

absl::Status ShardWriter::Scatter(const WholeParam& what, View whole) {
  if (runtime_ == nullptr) return absl::FailedPreconditionError("the writer is closed");
  return runtime_->AbortIfError(Move(what, whole, /*scatter=*/true));
}

}  // namespace shard8::fsdp
