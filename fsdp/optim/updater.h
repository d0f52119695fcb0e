#ifndef SHARD8_FSDP_OPTIM_UPDATER_H_
#define SHARD8_FSDP_OPTIM_UPDATER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "device/arena.h"
#include "fsdp/muon.h"
#include "fsdp/optim/kernels.h"
#include "fsdp/optim/orthogonalizer.h"
#include "fsdp/optim/streamer.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {

// Holds an optimizer's moments, and applies AdamW's or Muon's rule to each parameter. AdamW alone
// is the case with no `matrix_groups`.
class Updater {
 public:
  // Takes its memory from the arena, and uses no device or group yet. So the planner makes one too.
  Updater(Runtime& runtime, MuonOptions options, BufferArena& arena);
  absl::Status Start(BufferArena arena);

  const Orthogonalizer& orthogonalizer() const { return orthogonalizer_; }

  // With a writer open, after a finite step.
  absl::Status Step(Stream& stream, double lr);

  std::vector<StateTensor> State();

 private:
  enum Tensor : uint8_t { kWeights, kMeans, kSquares };

  struct ParamState {
    bool muon = false;
    int64_t first_mean = 0;
    int64_t first_square = 0;  // Muon has none.
    int64_t steps = 0;
  };

  // What the moments fall short by, for starting at zero.
  struct Corrections {
    int64_t steps = 0;
    double mean = 0;
    double root_square = 0;
  };

  Stored NewMoments(int64_t count, BufferArena& arena) const;
  // This rank's slice of a tensor, with the random numbers of the parameter's current step.
  Stored TensorOf(int param, Tensor tensor) const;
  // Calls `update` with those slices in device memory: once, or if they are offloaded, for each
  // piece. Weights, if they are among the tensors, come first.
  template <Tensor kFirst, Tensor... kOthers, typename Update>
  absl::Status Visit(Stream& stream, int param, const Update& update);

  absl::Status StepAdamW(Stream& stream, int param, double lr, float clip);
  absl::Status StepMomentum(Stream& stream, int param, float clip, View update);
  absl::Status Descend(Stream& stream, int param, double lr, View update);

  Runtime& runtime_;
  const MuonOptions options_;
  std::vector<Buffer> buffers_;
  Orthogonalizer orthogonalizer_;
  std::optional<Streamer> streamer_;
  Stored means_, squares_;
  const OptimizerKernels* kernels_ = nullptr;
  std::vector<ParamState> states_;
  Corrections corrections_;  // The latest, since parameters mostly share their number of steps.
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_UPDATER_H_
