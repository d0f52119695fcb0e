#include "fsdp/checkpoint/contents.h"

#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "fsdp/checkpoint/fp8_state.h"
#include "io/json.h"
#include "io/safetensors.h"

namespace shard8::fsdp {
namespace {

absl::Status Check(const StateTensor& tensor, absl::Span<const ParamShard> params) {
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state ", io::Quoted(tensor.name), " of parameter ", tensor.param, " ", problem...));
  };
  if (tensor.param < 0 || tensor.param >= std::ssize(params)) {
    return invalid("has no parameter; there are ", params.size());
  }
  if (tensor.name.empty() || absl::StrContains(tensor.name, '/') || tensor.name == "weights" ||
      tensor.name == "caller" || tensor.name.starts_with(kFp8Prefix)) {
    return invalid("needs a name that has no slash and is not reserved");
  }
  const View view = tensor.view;
  if (view.count != 0 && view.data == nullptr) return invalid("is null");
  if (tensor.kind == StateTensor::Kind::kWholeOnHost) {
    return view.count > 0 ? absl::OkStatus() : invalid("is empty");
  }
  const int64_t count = params[tensor.param].weights.count;
  const bool coded = IsNarrow(tensor.kind) && tensor.kind != StateTensor::Kind::kNarrowBF16;
  if (IsNarrow(tensor.kind) &&
      (view.dtype != (coded ? DType::kU8 : DType::kBF16) ||
       tensor.block_bases.bytes() != (coded ? Stored::BaseBytes(count) : 0))) {
    return invalid("has a kind that is only for the moments of shard8's own optimizers");
  }
  if (view.count == count) return absl::OkStatus();
  return invalid("has ", view.count, " elements, but this rank's weights have ", count);
}

bool IsFirst(const comm::Mesh& mesh) { return mesh.data_rank() == 0 && mesh.tensor_rank() == 0; }

// The ranks that hold the same slices take turns.
bool Writes(const comm::Mesh& mesh, const ParamShard& param, int turn) {
  const auto has_turn = [&](const comm::Communicator* copies) {
    return copies == nullptr || turn % copies->size() == copies->rank().value();
  };
  const bool is_expert = mesh.expert != nullptr && param.unit->expert_rank.has_value();
  return has_turn(is_expert ? mesh.expert_replicate : mesh.replicate) &&
         (param.spec->tensor_dim.has_value() || has_turn(mesh.tensor));
}

absl::Status AddSlices(const ModelPart& part, std::vector<LiveSlice>& slices) {
  const absl::Span<const ParamShard> params = part.shards->params();
  const comm::Mesh& mesh = part.shards->mesh();
  const auto key_of = [&](const StateTensor& tensor) {
    return absl::StrCat(tensor.name, "/", params[tensor.param].spec->name);
  };
  const auto add_sharded = [&](const StateTensor& tensor) {
    const ParamShard& param = params[tensor.param];
    const bool narrow = IsNarrow(tensor.kind);
    const ParamSpec& spec = *param.spec;
    slices.push_back({.key = key_of(tensor),
                      .slice = {io::StoredName(narrow ? DType::kF32 : tensor.view.dtype),
                                spec.shape, param.offset, tensor.view.count,
                                Cut::Of(spec.shape, spec.tensor_dim, mesh.tensor_size())},
                      .memory = {tensor.view, narrow ? tensor.block_bases : View{}},
                      .kind = tensor.kind,
                      .writes = Writes(mesh, param, tensor.param)});
  };
  const std::set<int> omitted(part.omitted.begin(), part.omitted.end());
  for (const int param : omitted) {
    if (param >= 0 && param < std::ssize(params) && !params[param].spec->trainable) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "a checkpoint can omit only frozen parameters, and number ", param, " is not one"));
  }
  for (int i = 0; i < std::ssize(params); ++i) {
    using enum StateTensor::Kind;
    if (omitted.contains(i)) continue;
    const View weights = params[i].weights;
    add_sharded({i, "weights", weights, weights.dtype == DType::kBF16 ? kNarrowBF16 : kSharded});
    slices.back().trains = params[i].spec->trainable;
  }
  for (const StateTensor& tensor : part.state) {
    ABSL_RETURN_IF_ERROR(Check(tensor, params));
    if (tensor.kind != StateTensor::Kind::kWholeOnHost) {
      add_sharded(tensor);
      continue;
    }
    const View view = tensor.view;
    slices.push_back({.key = key_of(tensor),
                      .slice = {io::StoredName(view.dtype), {view.count}, 0, view.count},
                      .memory = {view},
                      .kind = tensor.kind,
                      .writes = IsFirst(mesh),
                      .holders = mesh.stage->size()});
  }
  return absl::OkStatus();
}

absl::Status OpenOwnParts(Stream& stream, absl::Span<const ModelPart> parts, bool for_writing,
                          OpenParts& open) {
  for (const ModelPart& part : parts) {
    if (part.shards == nullptr) return absl::InvalidArgumentError("a part has no shard manager");
    absl::StatusOr<ShardReader> hold = for_writing
                                           ? absl::StatusOr<ShardReader>(part.shards->Write(stream))
                                           : part.shards->Read(stream);
    if (!hold.ok()) return Within("cannot save or load now", hold.status());
    open.holds.push_back(*std::move(hold));
  }
  for (const ModelPart& part : parts) ABSL_RETURN_IF_ERROR(AddSlices(part, open.slices));
  std::set<std::string_view> keys;
  for (const LiveSlice& live : open.slices) {
    if (keys.insert(live.key).second) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("this rank lists ", io::Quoted(live.key), " twice"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFinite(const LiveSlice& live, std::string_view bytes, absl::StatusCode code) {
  if (!live.trains || io::AreFinite(bytes)) return absl::OkStatus();
  return Tagged(
      kNotFiniteTag,
      {code, absl::StrCat("parameter ", io::Quoted(live.key.substr(kWeightsPrefix.size())),
                          " has a value that is not finite")});
}

absl::Status OpenParts::Open(Stream& stream, io::Consensus& consensus,
                             absl::Span<const ModelPart> parts, bool for_writing) {
  absl::Status status = consensus.Agree(stream, OpenOwnParts(stream, parts, for_writing, *this));
  if (status.ok()) return status;
  // Closing can be collective, and some rank may have nothing to close.
  for (ShardReader& hold : holds) status.Update(hold.Cancel());
  return status;
}

absl::Status OpenParts::Close() {
  absl::Status status;
  for (ShardReader& hold : holds) status.Update(hold.Close());
  return status;
}

absl::StatusOr<Contents> Contents::Collect(Stream& stream, absl::Span<const ModelPart> parts,
                                           const OpenParts& open) {
  Contents contents;
  for (const LiveSlice& live : open.slices) {
    const View values = live.memory.values;
    if (!live.writes || values.empty()) continue;
    if (live.on_host()) {
      contents.AddWhole(live.key, live.slice.dtype, values.data, values.bytes());
    } else {
      contents.slices[live.key] = live.slice;
      contents.live[live.key] = live;
    }
  }
  for (const ModelPart& part : parts) {
    const fp8::Scaler* scaler = part.shards->fp8_scaler();
    if (scaler == nullptr || !IsFirst(part.shards->mesh())) continue;
    ABSL_ASSIGN_OR_RETURN(const fp8::ScalerState state, scaler->SaveState(stream));
    AddFp8State(state, contents);
  }
  return contents;
}

void Contents::AddWhole(const std::string& key, std::string dtype, const void* data, size_t bytes) {
  if (bytes == 0) return;
  const int64_t count = static_cast<int64_t>(bytes) / io::WidthOf(dtype);
  slices[key] = {std::move(dtype), {count}, 0, count};
  copies[key].assign(static_cast<const char*>(data), bytes);
}

}  // namespace shard8::fsdp
