#include "fsdp/checkpoint/checkpointer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <set>
#include <stop_token>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/within.h"
#include "fsdp/checkpoint/contents.h"
#include "fsdp/checkpoint/folder.h"
#include "fsdp/checkpoint/load.h"
#include "fsdp/checkpoint/shared_state.h"
#include "io/consensus.h"
#include "io/safetensors.h"

namespace shard8::fsdp {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxStep = int64_t{1} << 62;

// `to_host` makes a chunk of a slice readable.
absl::Status WriteContents(const fs::path& path, const Contents& contents,
                           absl::FunctionRef<absl::StatusOr<Stored>(const Stored&)> to_host) {
  std::vector<float> widened;
  return WriteRankFile(
      path, contents.slices,
      [&](const std::string& key, int64_t begin,
          int64_t bytes) -> absl::StatusOr<std::string_view> {
        if (const auto copy = contents.copies.find(key); copy != contents.copies.end()) {
          return std::string_view{copy->second}.substr(begin, bytes);
        }
        const LiveSlice& live = contents.live.at(key);
        const int64_t width = io::WidthOf(live.slice.dtype);
        ABSL_ASSIGN_OR_RETURN(const Stored chunk,
                              to_host(live.memory.Slice(begin / width, bytes / width)));
        const void* data = chunk.values.data;
        if (IsNarrow(live.kind)) {
          widened.resize(chunk.values.count);
          WidenStored(live.kind, chunk, absl::MakeSpan(widened));
          data = widened.data();
        }
        const std::string_view values(static_cast<const char*>(data), bytes);
        ABSL_RETURN_IF_ERROR(Within("cannot save a checkpoint",
                                    CheckFinite(live, values, absl::StatusCode::kInvalidArgument)));
        return values;
      });
}

absl::Status CheckHasStep(const fs::path& folder, int64_t step) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, CompleteSteps(folder));
  if (std::ranges::binary_search(steps, step)) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat(folder.string(), " has no checkpoint of step ", step, "; it has ",
                   steps.empty() ? "none" : "those of " + absl::StrJoin(steps, ", ")));
}

}  // namespace

// The steps that the parts have finished.
struct StepCounts {
  static StepCounts Of(absl::Span<const ModelPart> parts) {
    StepCounts counts;
    for (const ModelPart& part : parts) {
      counts.all += part.shards->last_step().number;
      counts.finite += part.shards->last_step().finite_steps;
    }
    return counts;
  }

  int64_t all = 0;
  int64_t finite = 0;
};

struct Checkpointer::State {
  absl::Status Save(Stream& stream, absl::Span<const ModelPart> parts, const Progress& progress,
                    bool in_background);
  absl::Status Prepare(Stream& stream, const Progress& progress, const OpenParts& open);
  absl::Status WriteNow(Stream& stream, const fs::path& path, const Contents& contents) const;
  absl::Status StartWriting(Stream& stream, fs::path path, Contents contents);
  absl::Status Complete(Stream& stream);
  absl::StatusOr<std::optional<int64_t>> NewestBefore(Stream& stream, int64_t limit);

  io::Consensus consensus;
  const CheckpointOptions options;
  Buffer staging;  // One chunk.
  Buffer snapshot;
  std::set<int64_t> damaged;
  std::optional<int64_t> saved_step;
  std::optional<int64_t> pending_step;
  StepCounts saved_counts, pending_counts;
  absl::Status written;  // The writer's until it is joined.
  std::atomic<bool> writing = false;
  std::jthread writer;  // Last, so that it ends before what it uses.
};

absl::Status Checkpointer::State::Prepare(Stream& stream, const Progress& progress,
                                          const OpenParts& open) {
  const int64_t step = progress.step;
  std::array range = {static_cast<uint64_t>(step), ~static_cast<uint64_t>(step)};
  ABSL_RETURN_IF_ERROR(consensus.Largest(stream, absl::MakeSpan(range)));
  if (range[0] != ~range[1] || range[0] > kMaxStep) {
    return absl::InvalidArgumentError("all ranks must save the same step, from 0 to 2^62");
  }
  ABSL_RETURN_IF_ERROR(CheckSharedState(stream, consensus, progress, open));
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, consensus.is_first()
                                                   ? PrepareStep(options.folder, step, damaged)
                                                   : absl::OkStatus()));
  damaged.clear();
  return absl::OkStatus();
}

absl::Status Checkpointer::State::WriteNow(Stream& stream, const fs::path& path,
                                           const Contents& contents) const {
  return WriteContents(path, contents, [&](const Stored& chunk) -> absl::StatusOr<Stored> {
    const Stored host = chunk.At(staging.view().data);
    ABSL_RETURN_IF_ERROR(chunk.CopyTo(stream, host));
    ABSL_RETURN_IF_ERROR(stream.Synchronize());
    return host;
  });
}

absl::Status Checkpointer::State::StartWriting(Stream& stream, fs::path path, Contents contents) {
  int64_t bytes = 0;
  for (const auto& [key, live] : contents.live) bytes += live.memory.CopyBytes();
  if (snapshot.view().count < bytes) {
    snapshot = {};
    ABSL_ASSIGN_OR_RETURN(snapshot, stream.device().AllocateHost(DType::kU8, bytes));
  }
  int64_t used = 0;
  for (auto& [key, live] : contents.live) {
    const Stored copy = live.memory.At(snapshot.view().Slice(used, 0).data);
    ABSL_RETURN_IF_ERROR(live.memory.CopyTo(stream, copy));
    used += copy.CopyBytes();
    live.memory = copy;
  }
  ABSL_RETURN_IF_ERROR(stream.Synchronize());

  auto write = [this, path = std::move(path),
                contents = std::move(contents)](const std::stop_token& stop) {
    try {
      written = WriteContents(path, contents, [&](const Stored& chunk) -> absl::StatusOr<Stored> {
        if (stop.stop_requested()) return absl::CancelledError("the save was abandoned");
        return chunk;
      });
    } catch (const std::exception& error) {
      written =
          absl::InternalError(absl::StrCat("cannot write ", path.string(), ": ", error.what()));
    }
    writing = false;
  };
  writing = true;
  try {
    writer = std::jthread(std::move(write));
  } catch (const std::system_error& error) {
    writing = false;
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start a thread to write a checkpoint: ", error.what()));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::State::Save(Stream& stream, absl::Span<const ModelPart> parts,
                                       const Progress& progress, bool in_background) {
  ABSL_RETURN_IF_ERROR(Complete(stream));
  OpenParts open;
  // This also keeps a job whose communicator has failed from touching the folder.
  ABSL_RETURN_IF_ERROR(open.Open(stream, consensus, parts, /*for_writing=*/false));
  ABSL_RETURN_IF_ERROR(Prepare(stream, progress, open));

  // From here on an error may be this rank's alone, so it waits for `Complete` to share it.
  pending_step = progress.step;
  pending_counts = StepCounts::Of(parts);
  written = absl::OkStatus();
  const auto write = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Contents contents, Contents::Collect(stream, parts, open));
    if (consensus.is_first()) {
      contents.AddWhole(std::string(kCallerKey), "U8", progress.caller_state.data(),
                        progress.caller_state.size());
    }
    fs::path path =
        StepFolder(options.folder, progress.step) / RankFileName(consensus.ranks().rank().value());
    return in_background ? StartWriting(stream, std::move(path), std::move(contents))
                         : WriteNow(stream, path, contents);
  };
  if (absl::Status status = write(); !status.ok()) written = std::move(status);
  return in_background ? absl::OkStatus() : Complete(stream);
}

absl::Status Checkpointer::State::Complete(Stream& stream) {
  if (!pending_step.has_value()) return absl::OkStatus();
  const int64_t step = *std::exchange(pending_step, std::nullopt);
  if (writer.joinable()) writer.join();
  absl::Status status = consensus.Agree(stream, written);
  if (consensus.is_first()) {
    if (status.ok()) status = CommitStep(options.folder, step, consensus.ranks().size());
    // The next save would remove the rest too, but the disk may be full now.
    if (!status.ok()) RemoveStep(options.folder, step).IgnoreError();
  }
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, status));
  // If every step since the previous checkpoint failed, training cannot go on from that one. It
  // then goes first, or a run of such saves would remove all from which training can.
  const bool stalled =
      pending_counts.all > saved_counts.all && pending_counts.finite == saved_counts.finite;
  const std::optional<int64_t> dead_end = stalled ? saved_step : std::nullopt;
  saved_step = step;
  saved_counts = pending_counts;
  const bool prunes = consensus.is_first() && options.keep > 0;
  return consensus.Agree(stream,
                         prunes ? Prune(options.folder, options.keep, dead_end) : absl::OkStatus());
}

// Only rank 0 looks, since hosts may see a folder's entries at different times.
absl::StatusOr<std::optional<int64_t>> Checkpointer::State::NewestBefore(Stream& stream,
                                                                         int64_t limit) {
  absl::StatusOr<std::vector<int64_t>> steps = std::vector<int64_t>();
  if (consensus.is_first()) steps = CompleteSteps(options.folder);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, steps.status()));
  uint64_t after_newest = 0;
  for (const int64_t step : *steps) {
    if (step < limit) after_newest = step + 1;
  }
  ABSL_RETURN_IF_ERROR(consensus.Largest(stream, {&after_newest, 1}));
  if (after_newest == 0) return std::nullopt;
  return static_cast<int64_t>(after_newest - 1);
}

Checkpointer::Checkpointer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Checkpointer::~Checkpointer() = default;

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Create(comm::Communicator& ranks,
                                                                   CheckpointOptions options) {
  if (options.folder.empty() || options.keep < 0) {
    return absl::InvalidArgumentError("checkpoints need a folder, and `keep` cannot be negative");
  }
  ABSL_ASSIGN_OR_RETURN(io::Consensus consensus, io::Consensus::Create(ranks));
  auto state = std::make_unique<State>(std::move(consensus), std::move(options));
  ABSL_ASSIGN_OR_RETURN(state->staging, ranks.device().AllocateHost(DType::kU8, kChunkBytes));
  return std::unique_ptr<Checkpointer>(new Checkpointer(std::move(state)));
}

absl::StatusOr<LoadResult> Checkpointer::Load(Stream& stream, absl::Span<const ModelPart> parts) {
  State& state = *state_;
  ABSL_RETURN_IF_ERROR(state.Complete(stream));
  LoadResult result;
  std::set<int64_t> damaged;
  for (int64_t limit = kMaxStep + 1; !result.progress.has_value();) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> step, state.NewestBefore(stream, limit));
    if (!step.has_value() && damaged.empty()) return result;
    if (!step.has_value()) {
      return absl::DataLossError(absl::StrCat("every checkpoint in ", state.options.folder.string(),
                                              " is damaged; in the newest, ",
                                              result.damaged.front().message()));
    }
    absl::StatusOr<Progress> progress =
        LoadStep(stream, state.consensus, state.staging.view(), state.options.folder, *step, parts);
    if (absl::IsDataLoss(progress.status())) {
      result.damaged.push_back(progress.status());
      damaged.insert(limit = *step);
    } else {
      ABSL_ASSIGN_OR_RETURN(result.progress, std::move(progress));
    }
  }
  state.damaged = std::move(damaged);
  state.saved_step = result.progress->step;
  state.saved_counts = StepCounts::Of(parts);
  return result;
}

absl::StatusOr<Progress> Checkpointer::LoadAt(Stream& stream, absl::Span<const ModelPart> parts,
                                              int64_t step) {
  State& state = *state_;
  ABSL_RETURN_IF_ERROR(state.Complete(stream));
  const fs::path& folder = state.options.folder;
  ABSL_RETURN_IF_ERROR(state.consensus.Agree(
      stream, state.consensus.is_first() ? CheckHasStep(folder, step) : absl::OkStatus()));
  ABSL_ASSIGN_OR_RETURN(Progress progress, LoadStep(stream, state.consensus, state.staging.view(),
                                                    folder, step, parts));
  state.saved_step = step;
  state.saved_counts = StepCounts::Of(parts);
  return progress;
}

absl::Status Checkpointer::Save(Stream& stream, absl::Span<const ModelPart> parts,
                                const Progress& progress) {
  return state_->Save(stream, parts, progress, /*in_background=*/false);
}

absl::Status Checkpointer::StartSave(Stream& stream, absl::Span<const ModelPart> parts,
                                     const Progress& progress) {
  return state_->Save(stream, parts, progress, /*in_background=*/true);
}

float Checkpointer::writing() const { return state_->writing ? 1 : 0; }

absl::Status Checkpointer::Poll(Stream& stream, float writing_ranks) {
  return writing_ranks == 0 ? Wait(stream) : absl::OkStatus();
}

absl::Status Checkpointer::Wait(Stream& stream) { return state_->Complete(stream); }

std::optional<int64_t> Checkpointer::saved_step() const { return state_->saved_step; }

absl::StatusOr<std::vector<int64_t>> ListCheckpoints(const fs::path& folder) {
  return CompleteSteps(folder);
}

}  // namespace shard8::fsdp
