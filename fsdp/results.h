// What an optimizer reads, as plain values. Their views belong to the manager and its thread.

#ifndef SHARD8_FSDP_RESULTS_H_
#define SHARD8_FSDP_RESULTS_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "device/view.h"
#include "fp8/scaler.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

// This rank's slice of a parameter, without padding. It may be empty, as it is for an expert of
// other ranks.
struct ParamShard {
  const ParamSpec* spec = nullptr;
  // Of its first element in the whole parameter. The elements of one that is cut are counted part
  // by part, which is row-major order if `tensor_dim` is 0.
  int64_t offset = 0;
  // Of `Options::master_dtype`, and in host memory under `Offload::kOptimizer`. Change them only
  // while a `ShardWriter` is open.
  View weights;
  View gradients;  // FP32, reduced, from the last finished step. Empty unless trainable.
  const UnitSpec* unit = nullptr;
};

// What a finished step found. It is the same on all ranks. In a pipeline, `contributions`, `used`
// and `fp8` are those of the ranks that hold the same stages.
struct StepResult {
  int64_t number = 0;   // Counts finished steps, from 1.
  float grad_norm = 0;  // Over all ranks and parameters.
  // False if a gradient or an amax was infinite or NaN, or if `divisor` is not a positive number.
  // The weights should then stay as they are.
  bool finite = true;
  int contributions = 0;    // Microbatches that ran a backward pass on these units.
  std::vector<bool> used;   // Whether any rank produced a gradient, for each `ParamShard`.
  std::vector<float> sums;  // The values given to `Finish`, added over all ranks.
  std::vector<fp8::SlotReport> fp8;
  int64_t finite_steps = 0;  // How many of the finished steps were `finite`.
  float divisor = 1;         // What the sum of the gradients was divided by.

  // What to multiply the gradients by so that their norm is at most `max_norm`, as PyTorch does.
  float ClipFactor(float max_norm) const { return std::min(1.0F, max_norm / (grad_norm + 1e-6F)); }
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_RESULTS_H_
