// Checkpoints that load at any rank count. docs/checkpoints.md has an example and the format.

#ifndef SHARD8_FSDP_CHECKPOINT_CHECKPOINTER_H_
#define SHARD8_FSDP_CHECKPOINT_CHECKPOINTER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "fsdp/shard_manager.h"
#include "fsdp/state_tensor.h"

namespace shard8::fsdp {

// For `absl::Status::GetPayload`: the error is about a trainable weight that is not finite.
inline constexpr std::string_view kNotFiniteTag = "shard8/not-finite";

// They must be the same on all ranks.
struct CheckpointOptions {
  // On a file system that all ranks share. One job at a time may save there.
  std::filesystem::path folder;
  // How many checkpoints remain once a new one is complete. 0 keeps all. The oldest go first,
  // except that a checkpoint after which every step was skipped goes before them.
  int keep = 2;
};

// A manager's weights and FP8 state, and what its optimizer keeps, as `AdamW::State` lists it.
// All ranks of the manager's mesh list the same state.
struct ModelPart {
  ShardManager* shards = nullptr;
  std::vector<StateTensor> state;
  // Frozen parameters that are neither saved nor loaded, since you can restore them yourself, as
  // with the base under LoRA. They are indices into `ShardManager::params`. A load must omit the
  // same parameters as the save did.
  std::vector<int> omitted = {};
};

// How far a run has come. It is the same on all ranks, but only rank 0 needs to give
// `caller_state`.
struct Progress {
  int64_t step = 0;          // From 0 to 2^62.
  std::string caller_state;  // Any bytes, such as the position in the data.
};

struct LoadResult {
  // Nothing if the folder has no checkpoint, and then nothing was changed.
  std::optional<Progress> progress;
  // What is wrong with each newer checkpoint. The next save renames them, and never deletes them.
  std::vector<absl::Status> damaged;
};

// Not thread-safe: it belongs to the thread that issues this rank's collectives. The communicator
// must outlive it.
//
// Saves and loads the checkpoints of one folder. Tensors are found by parameter name, so ranks may
// hold different parts of a model, and other parts than when it was saved.
//
// Calls that take a stream are collective. They belong between steps, with no pass open, and wait
// for the stream. All ranks get the same error; one that is not the communicator's leaves it usable
// and leaves earlier checkpoints whole.
class Checkpointer {
 public:
  // `ranks` is all that hold a part of the model. This touches no file.
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Create(comm::Communicator& ranks,
                                                              CheckpointOptions options);
  // Abandons a save that is not complete.
  ~Checkpointer();

  // Loads the newest checkpoint that is not damaged. Nothing changes until all ranks have checked
  // all that they need of it. It is an error if all are damaged, or if that one has a newer format,
  // has other parameters, or lacks some of `state`. State that no part lists is ignored.
  absl::StatusOr<LoadResult> Load(Stream& stream, absl::Span<const ModelPart> parts);

  // The same for the checkpoint of this step alone. It is an error if that is absent or damaged.
  absl::StatusOr<Progress> LoadAt(Stream& stream, absl::Span<const ModelPart> parts, int64_t step);

  // Returns once the checkpoint is complete, and needs no copy of the shards. The step must be
  // later than that of any sound checkpoint in the folder. It first completes an earlier save.
  //
  // It refuses trainable weights that are not finite, with `kInvalidArgument` and `kNotFiniteTag`,
  // and ranks that have different values under one name, with `kFailedPrecondition`.
  absl::Status Save(Stream& stream, absl::Span<const ModelPart> parts, const Progress& progress);

  // The same, but returns once this rank's share is in host memory, from which a thread writes it.
  // That memory is kept for the next save. `Poll` or `Wait` completes the checkpoint.
  absl::Status StartSave(Stream& stream, absl::Span<const ModelPart> parts,
                         const Progress& progress);

  // 1 while this rank is writing, else 0. Add it over the ranks, as a sum of `Step::Finish`.
  float writing() const;

  // Given that sum, completes the checkpoint if all ranks have written. Otherwise it does nothing,
  // and neither communicates nor waits.
  absl::Status Poll(Stream& stream, float writing_ranks);

  // Completes the save in progress, if any.
  absl::Status Wait(Stream& stream);

  // Of the latest checkpoint that this completed or loaded.
  std::optional<int64_t> saved_step() const;

 private:
  struct State;

  explicit Checkpointer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// The steps of a folder's checkpoints in rising order, damaged ones included. A folder that does
// not exist has none. Thread-safe, and not collective.
absl::StatusOr<std::vector<int64_t>> ListCheckpoints(const std::filesystem::path& folder);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_CHECKPOINTER_H_
