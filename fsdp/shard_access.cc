#include "fsdp/shard_access.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "fsdp/runtime.h"
#include "fsdp/whole_transfer.h"

namespace shard8::fsdp {
namespace {

// Whether a dense shard group lacks some of its elements.
bool IsSpread(const Layout& layout, const ParamPlace& place) {
  return place.param.parts > 1 || layout.units[place.unit].sharding == kExperts;
}

// Moves such a parameter. Each rank puts its elements among zeros, and the largest bits of each
// element are then its value.
absl::Status MoveSpread(Stream& stream, Runtime& runtime, const WholeTransfer& all, int64_t offset,
                        bool scatter) {
  const Kernels& kernels = runtime.store().kernels();
  const Cut cut = all.place.cut();
  ABSL_RETURN_IF_ERROR(scatter ? absl::OkStatus() : stream.Zero(all.whole));
  ABSL_RETURN_IF_ERROR(cut.ForEachRun(offset, all.own.count, [&](int64_t first, int64_t count) {
    const int64_t start = cut.ToRowMajor(first) - all.range.offset;
    const int64_t begin = std::max<int64_t>(start, 0);
    const int64_t length = std::min(start + count, all.range.count) - begin;
    if (length <= 0) return absl::OkStatus();
    const View own = all.own.Slice(first - offset + begin - start, length);
    const View whole = all.whole.Slice(begin, length);
    return scatter ? kernels.Convert(stream, whole, own) : kernels.Convert(stream, own, whole);
  }));
  if (scatter || all.whole.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(comm::Future future, runtime.mesh().stage->AllReduceInPlace(
                                                 stream, all.whole.Reinterpret(DType::kU32),
                                                 comm::ReduceOp::kMax, all.place.spec.name));
  return future.Wait(stream);
}

absl::Status WriteGradientNorms(Stream& stream, Runtime& runtime, View norms) {
  const Layout& layout = runtime.layout();
  const ShardStore& store = runtime.store();
  if (norms.dtype != DType::kF32 || norms.count != layout.param_count || !IsValid(norms)) {
    return absl::InvalidArgumentError(absl::StrCat("the gradient norms need a view of ",
                                                   layout.param_count, " fp32 values, not ",
                                                   norms.count, " ", Name(norms.dtype)));
  }
  ABSL_RETURN_IF_ERROR(stream.Zero(norms));
  for (int param = 0; param < layout.param_count; ++param) {
    const ParamPlace place = layout.PlaceOf(param);
    const View gradients = store.params()[param].gradients;
    const bool counts = runtime.groups().IsFirstReplica(layout.units[place.unit]) &&
                        place.param.part == layout.mesh.tensor_rank;
    if (!counts || gradients.empty()) continue;
    ABSL_RETURN_IF_ERROR(
        store.kernels().SumSquares(stream, gradients, 1, norms.as<float>() + param));
  }
  ABSL_ASSIGN_OR_RETURN(comm::Future sum,
                        runtime.mesh().stage->AllReduceInPlace(stream, norms, comm::ReduceOp::kSum,
                                                               "gradient norms"));
  ABSL_RETURN_IF_ERROR(sum.Wait(stream));
  return store.kernels().Sqrt(stream, norms);
}

// All of it but `own`.
absl::StatusOr<WholeTransfer> CheckedTransfer(Runtime& runtime, const WholeParam& what, View whole,
                                              bool changes_frozen) {
  const Layout& layout = runtime.layout();
  const comm::Mesh& mesh = runtime.mesh();
  ABSL_RETURN_IF_ERROR(layout.CheckParam(what.param));
  const ParamPlace place = layout.PlaceOf(what.param);
  const int64_t size = place.param.count * place.param.parts;
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("parameter \"", place.spec.name, "\": ", problem...));
  };
  if (!place.spec.trainable && (what.gradient || changes_frozen)) {
    return invalid(
        "it is frozen, so it has no gradient, and only ShardManager::Write can change it");
  }
  if (what.root.has_value() && IsSpread(layout, place)) {
    return invalid("it is cut or an expert's, so all ranks hold the whole; give no root");
  }
  const int root = what.root.value_or(comm::Rank(mesh.data_rank())).value();
  if (root < 0 || root >= mesh.data_size()) return invalid("there is no rank ", root);
  const int64_t count = what.count.value_or(size - std::max<int64_t>(what.offset, 0));
  if (what.offset < 0 || count < 0 || count > size - what.offset) {
    return invalid("the range is not within its ", size, " elements");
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
  ABSL_ASSIGN_OR_RETURN(WholeTransfer all, CheckedTransfer(*runtime_, what, whole,
                                                           scatter && written_ != Written::kAll));
  const ParamShard& shard = store.params()[what.param];
  const View slice = what.gradient ? shard.gradients : shard.weights;
  if (IsSpread(runtime_->layout(), all.place)) {
    all.own = slice;
    return MoveSpread(stream, *runtime_, all, shard.offset, scatter);
  }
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

absl::Status ShardReader::GradientNorms(View norms) {
  if (runtime_ == nullptr) return absl::FailedPreconditionError("the reader or writer is closed");
  return runtime_->AbortIfError(WriteGradientNorms(*stream_, *runtime_, norms));
}

absl::Status ShardWriter::Scatter(const WholeParam& what, View whole) {
  if (runtime_ == nullptr) return absl::FailedPreconditionError("the writer is closed");
  return runtime_->AbortIfError(Move(what, whole, /*scatter=*/true));
}

}  // namespace shard8::fsdp
