// What the examples share: a small model with its data, a plain step, and ranks to run them on.
// It computes in host memory, so it is for CPU devices only.

#ifndef SHARD8_EXAMPLES_MLP_H_
#define SHARD8_EXAMPLES_MLP_H_

#include <cstdint>
#include <valarray>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "device/stream.h"
#include "device/view.h"
#include "fsdp/results.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::examples {

inline constexpr int kLayers = 4;
inline constexpr int kRows = 16;  // In a microbatch.
inline constexpr int kWidth = 12;
inline constexpr int kCount = kRows * kWidth;
inline constexpr int kMicrobatches = 7;  // In a step, over all ranks.
inline constexpr int kSteps = 50;
inline constexpr double kAdamWRate = 0.02;

// A unit for each layer.
std::vector<fsdp::UnitSpec> MlpUnits();

// Layers of y = tanh(x w) that learn y = sin(x) / 2. It holds the activations of one microbatch, so
// keep one for each that is in flight. Every step trains on the same microbatches.
class Mlp {
 public:
  // The whole model.
  Mlp();
  // Consecutive layers of it.
  explicit Mlp(std::vector<fsdp::UnitId> units);

  // Without `input`, starts from the microbatch's data. Without `output`, ends in the loss. Returns
  // what the microbatch adds to the step's mean loss, which is 0 if there is an `output`.
  absl::StatusOr<float> Forward(fsdp::Step& step, Stream& stream, fsdp::MicrobatchId microbatch,
                                View input = {}, View output = {});

  // Without `output_gradient`, starts from the loss.
  absl::Status Backward(fsdp::Step& step, Stream& stream, fsdp::MicrobatchId microbatch,
                        View output_gradient = {}, View input_gradient = {});

 private:
  std::vector<fsdp::UnitId> units_;
  std::vector<std::valarray<float>> activations_;  // Each layer's input, then the last's output.
  std::valarray<float> gradient_;                  // Of the activation that `Backward` has reached.
};

// Runs all passes of a step in the plain order, and returns this rank's part of the loss.
absl::StatusOr<float> RunPlainPasses(fsdp::Step& step, Stream& stream);

// Finishes a step, adding `sums` over the ranks. Rank 0 prints the first, the loss of step `n`.
absl::StatusOr<fsdp::StepResult> FinishAndPrint(comm::Communicator& ranks, fsdp::Step& step,
                                                Stream& stream, int64_t n, std::vector<float> sums);

// Runs `train` on ranks that are threads, each with a CPU device. Prints any error, and returns the
// exit code.
int RunExample(int count, absl::FunctionRef<absl::Status(comm::Communicator&, Stream&)> train);

}  // namespace shard8::examples

#endif  // SHARD8_EXAMPLES_MLP_H_
