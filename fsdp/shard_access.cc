#include "fsdp/shard_access.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "fsdp/runtime.h"
#include "fsdp/whole_transfer.h"

namespace shard8::fsdp {
namespace {

// All of it but `own`.
absl::StatusOr<WholeTransfer> CheckedTransfer(Runtime& runtime, const WholeParam& what, View whole,
                                              bool changes_frozen) {
  const Layout& layout = runtime.layout();
  const comm::Mesh& mesh = runtime.mesh();
  if (what.param < 0 || what.param >= layout.param_count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no parameter ", what.param, "; the model has ", layout.param_count));
  }
  const ParamPlace place = layout.PlaceOf(what.param);
  const ParamLayout& param = place.param;
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("parameter \"", place.spec.name, "\": ", problem...));
  };
  if (!place.spec.trainable && (what.gradient || changes_frozen)) {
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
  return WholeTransfer{place, {what.offset, count}, root, has_whole ? whole : View{}};
}

absl::Status MovePiece(Stream& stream, const comm::Mesh& mesh, const WholeTransfer& piece,
                       bool has_root, bool scatter) {
  if (has_root) {
    return scatter ? ScatterFromRoots(stream, mesh, {piece}) : GatherToRoots(stream, mesh, {piece});
  }
  return scatter ? stream.Copy(piece.InWhole(mesh.shard->rank().value()), piece.own)
                 : GatherToAll(stream, mesh, piece);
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
  const ShardStore& store = runtime_->store();
  ABSL_ASSIGN_OR_RETURN(
      const WholeTransfer all,
      CheckedTransfer(*runtime_, what, whole, scatter && written_ != Written::kAll));
  const ParamShard& shard = store.params()[what.param];
  const View slice = what.gradient ? shard.gradients : shard.weights;
  const View staging = what.gradient ? View{} : store.staging();
  const int64_t longest = staging.empty() ? all.range.count : staging.count;
  for (int64_t done = 0; done < all.range.count; done += longest) {
    WholeTransfer piece = all;
    piece.range = {all.range.offset + done, std::min(longest, all.range.count - done)};
    if (!all.whole.empty()) piece.whole = all.whole.Slice(done, piece.range.count);
    const Interval part = piece.PartOf(mesh.shard->rank().value());
    const View own = part.count == 0 ? View{} : slice.Slice(part.offset - shard.offset, part.count);
    piece.own = staging.empty() ? own : staging.First(own.count);
    if (!staging.empty() && !scatter) {
      ABSL_RETURN_IF_ERROR(store.kernels().Convert(stream, own, piece.own));
    }
    ABSL_RETURN_IF_ERROR(MovePiece(stream, mesh, piece, what.root.has_value(), scatter));
    if (!staging.empty() && scatter) {
      ABSL_RETURN_IF_ERROR(store.kernels().Convert(stream, piece.own, own));
    }
  }
  return absl::OkStatus();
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
