#include "fsdp/checkpoint/load.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "fsdp/checkpoint/contents.h"
#include "fsdp/checkpoint/folder.h"
#include "fsdp/checkpoint/fp8_state.h"
#include "fsdp/checkpoint/reader.h"
#include "io/json.h"
#include "io/safetensors.h"

namespace shard8::fsdp {
namespace {

template <typename... Parts>
absl::Status OtherModel(const CheckpointReader& reader, std::string_view key,
                        const Parts&... problem) {
  return absl::FailedPreconditionError(
      absl::StrCat(reader.folder().string(), " is of a different model: parameter ",
                   io::Quoted(key.substr(kWeightsPrefix.size())), " ", problem...));
}

// Tells shard8's own optimizers apart, by their step counts.
absl::Status CheckSameOptimizer(const CheckpointReader& reader, std::string_view key) {
  const std::string_view param = key.substr(key.find('/') + 1);
  for (const auto& [saved, wanted] : {std::pair("adamw", "muon"), {"muon", "adamw"}}) {
    if (!key.starts_with(absl::StrCat(wanted, ".")) ||
        !reader.manifest().tensors.contains(absl::StrCat(saved, ".step/", param)) ||
        reader.manifest().tensors.contains(absl::StrCat(wanted, ".step/", param))) {
      continue;
    }
    return absl::FailedPreconditionError(
        absl::StrCat(reader.folder().string(), " was saved with another optimizer: ", saved,
                     " trained ", io::Quoted(param), " there, and ", wanted,
                     " does here. Resume with ", saved, ", or start a new run from the weights"));
  }
  return absl::OkStatus();
}

absl::Status CheckFits(const CheckpointReader& reader, const LiveSlice& live) {
  const auto& tensors = reader.manifest().tensors;
  const auto saved = tensors.find(live.key);
  std::string problem = "is not in it";
  if (saved != tensors.end()) {
    const Manifest::Tensor& tensor = saved->second;
    if (tensor.dtype == live.slice.dtype && tensor.shape == live.slice.shape) {
      return absl::OkStatus();
    }
    problem = absl::StrCat("is ", io::Describe(tensor.dtype, tensor.shape), " there and ",
                           io::Describe(live.slice.dtype, live.slice.shape), " here");
  }
  if (live.key.starts_with(kWeightsPrefix)) return OtherModel(reader, live.key, problem);
  ABSL_RETURN_IF_ERROR(CheckSameOptimizer(reader, live.key));
  return absl::FailedPreconditionError(absl::StrCat(
      reader.folder().string(), " was saved with another optimizer or other frozen parameters: ",
      io::Quoted(live.key), " ", problem));
}

// Collective, since a parameter may be on any rank.
absl::Status CheckNoneLeftOver(Stream& stream, io::Consensus& consensus,
                               const CheckpointReader& reader, const OpenParts& open) {
  std::set<std::string_view> here;
  for (const LiveSlice& live : open.slices) here.insert(live.key);
  std::vector<std::string_view> keys;
  std::vector<uint64_t> held;
  for (const auto& [key, tensor] : reader.manifest().tensors) {
    if (!key.starts_with(kWeightsPrefix)) continue;
    keys.push_back(key);
    held.push_back(here.count(key));
  }
  ABSL_RETURN_IF_ERROR(consensus.Largest(stream, absl::MakeSpan(held)));
  const auto unheld = std::ranges::find(held, 0);
  if (unheld == held.end()) return absl::OkStatus();
  return OtherModel(reader, keys[unheld - held.begin()], "is in it, but not in this model");
}

absl::StatusOr<CheckpointReader> OpenIfFits(const std::filesystem::path& folder, int64_t step,
                                            const OpenParts& open) {
  ABSL_ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  if (reader.manifest().step != step) {
    return absl::DataLossError(absl::StrCat((folder / kManifestName).string(), " is of step ",
                                            reader.manifest().step, ", unlike its folder's name"));
  }
  for (const LiveSlice& live : open.slices) {
    ABSL_RETURN_IF_ERROR(CheckFits(reader, live));
  }
  return reader;
}

// What is small enough to keep from the first reading.
struct HostState {
  std::string caller_state;
  std::vector<std::pair<fp8::Scaler*, fp8::ScalerState>> scalers;
};

absl::StatusOr<HostState> Verify(CheckpointReader& reader, const comm::Communicator& ranks,
                                 absl::Span<const ModelPart> parts, const OpenParts& open) {
  // Some rank looks at each file, even at one that holds nothing.
  for (int64_t file = ranks.rank().value(); file < std::ssize(reader.manifest().files);
       file += ranks.size()) {
    ABSL_RETURN_IF_ERROR(reader.File(file).status());
  }
  for (const LiveSlice& live : open.slices) {
    const auto check = [&](std::string_view bytes) {
      return Within(reader.folder().string(),
                    CheckFinite(live, bytes, absl::StatusCode::kDataLoss));
    };
    ABSL_RETURN_IF_ERROR(
        reader.Read(live.key, live.slice.cut, live.slice.offset, live.slice.count, check));
  }
  HostState state;
  ABSL_ASSIGN_OR_RETURN(state.caller_state, reader.ReadWhole(std::string(kCallerKey), "U8"));
  for (const ModelPart& part : parts) {
    fp8::Scaler* scaler = part.shards->fp8_scaler();
    if (scaler == nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(fp8::ScalerState saved,
                          ReadFp8State(reader, *scaler, reader.manifest().step));
    state.scalers.emplace_back(scaler, std::move(saved));
  }
  return state;
}

absl::Status LoadPlain(Stream& stream, View staging, CheckpointReader& reader,
                       const LiveSlice& live) {
  int64_t done = 0;
  const auto put = [&](std::string_view bytes) -> absl::Status {
    const View to = live.memory.values.Reinterpret(DType::kU8).Slice(done, std::ssize(bytes));
    done += to.count;
    std::ranges::copy(bytes, (live.on_host() ? to : staging).as<char>());
    if (live.on_host()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(stream.Copy(staging.First(to.count), to));
    return stream.Synchronize();
  };
  return reader.Read(live.key, live.slice.cut, live.slice.offset, live.slice.count, put);
}

// The saved slices may end within a block, whose start then waits for its rest.
absl::Status LoadNarrow(Stream& stream, View staging, CheckpointReader& reader,
                        const LiveSlice& live) {
  int64_t done = 0;
  std::vector<float> floats;
  const auto put = [&](std::string_view bytes) -> absl::Status {
    const size_t waiting = floats.size();
    floats.resize(waiting + bytes.size() / sizeof(float));
    std::memcpy(floats.data() + waiting, bytes.data(), bytes.size());
    int64_t count = std::ssize(floats);
    if (done + count < live.slice.count) count -= count % kMomentBlock;
    const Stored to = live.memory.Slice(std::exchange(done, done + count), count);
    const Stored staged = to.At(staging.data);
    NarrowToStored(live.kind, absl::MakeSpan(floats).first(count), staged);
    floats.erase(floats.begin(), floats.begin() + count);
    ABSL_RETURN_IF_ERROR(staged.CopyTo(stream, to));
    return stream.Synchronize();
  };
  return reader.Read(live.key, live.slice.cut, live.slice.offset, live.slice.count, put);
}

absl::Status Apply(Stream& stream, View staging, CheckpointReader& reader, const HostState& state,
                   OpenParts& open) {
  for (const LiveSlice& live : open.slices) {
    ABSL_RETURN_IF_ERROR(
        (IsNarrow(live.kind) ? LoadNarrow : LoadPlain)(stream, staging, reader, live));
  }
  for (const auto& [scaler, saved] : state.scalers) {
    ABSL_RETURN_IF_ERROR(scaler->LoadState(stream, saved));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Progress> LoadStep(Stream& stream, io::Consensus& consensus, View staging,
                                  const std::filesystem::path& root, int64_t step,
                                  absl::Span<const ModelPart> parts) {
  OpenParts open;
  ABSL_RETURN_IF_ERROR(open.Open(stream, consensus, parts, /*for_writing=*/true));
  absl::StatusOr<CheckpointReader> reader = OpenIfFits(StepFolder(root, step), step, open);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, reader.status()));
  ABSL_RETURN_IF_ERROR(CheckNoneLeftOver(stream, consensus, *reader, open));
  absl::StatusOr<HostState> state = Verify(*reader, consensus.ranks(), parts, open);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, state.status()));

  absl::Status applied = consensus.Agree(stream, Apply(stream, staging, *reader, *state, open));
  if (applied.ok()) applied = open.Close();
  if (applied.ok()) return Progress{step, std::move(state->caller_state)};
  absl::Status error = absl::InternalError(
      absl::StrCat("loading broke off after the checkpoint was checked: ", applied.message()));
  consensus.ranks().Abort(error);
  return error;
}

}  // namespace shard8::fsdp
