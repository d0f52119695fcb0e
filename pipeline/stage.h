// How a model describes and computes its pipeline stages.

#ifndef SHARD8_PIPELINE_STAGE_H_
#define SHARD8_PIPELINE_STAGE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "device/stream.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::pipeline {

// One of the tensors that a stage hands to the next.
struct TensorSpec {
  std::string name;  // Optional, for errors and records.
  DType dtype = DType::kF32;
  // The most elements that it has in any microbatch. `Runner::RunSized` may pass fewer, or none.
  int64_t max_count = 0;
  // Whether a gradient of the same type and size comes back. Positions and masks have none.
  bool has_gradient = true;
};

struct StageSpec {
  // A unit that several stages use, such as tied embeddings, is in each of them with one name and
  // `tied` set. It cannot be in FP8.
  std::vector<fsdp::UnitSpec> units;
  // What it hands to the next stage for each microbatch. The gradient has the same type and size.
  DType output_dtype = DType::kF32;
  int64_t output_count = 0;
  // For several tensors, in place of the two fields above, which are short for a list of one.
  std::vector<TensorSpec> outputs = {};
  // Reduces a unit's gradients whenever a backward pass closes, and not once per step, so that no
  // rank holds a stage's whole gradient. All stages must agree on this.
  //
  // The weights are then also resharded between actions where that saves memory, unless none of
  // the rank's units has `reshard_after_forward`. Where a rank has one stage and never splits its
  // backward, passes gather its units as they do without a pipeline, within `fsdp::Options`' pool.
  bool reduce_every_microbatch = false;
  // Whether its `Stage` obeys `Work::idle`. If not, `reduce_every_microbatch` and an expert group
  // need steps whose microbatches divide evenly among the pipelines.
  bool joins_idle_rounds = false;
};

// One stage's turn with one microbatch. The views are ready on the stream. One that does not apply,
// as the first stage's `input`, is empty.
struct Work {
  fsdp::MicrobatchId microbatch;  // For passes.
  int round = 0;                  // Its number in the schedule, and in `Step::local_microbatches`.
  // Where to keep its activations: below `LocalStage::slots`, and its own until its last call.
  int slot = 0;
  View input;            // In all calls. Do not write to it.
  View output;           // For `Forward` to write.
  View output_gradient;  // In the other calls.
  // For `Backward` or `InputGradients` to write. Empty if no earlier stage trains.
  View input_gradient;
  // Each list has a view for every tensor of `StageSpec::outputs`, with this microbatch's count,
  // and the view above is its first. The gradient of a tensor that has none is an empty view. A
  // list that does not apply is empty.
  std::vector<View> inputs = {};
  std::vector<View> outputs = {};
  std::vector<View> output_gradients = {};
  std::vector<View> input_gradients = {};
  // Only under `StageSpec::reduce_every_microbatch`, or with an expert group of several ranks: this
  // rank has no microbatch in the round, but others that hold the stage do. Open, resume and close
  // the same passes as they do. Compute and report nothing, except that experts still serve the
  // tokens of other ranks. There are no views.
  bool idle = false;
};

// `Runner::Run` calls it on the rank's own thread, one call at a time.
//
// Its calls open and close passes on the stage's units, which are gathered. Those passes issue no
// collective, so their order is the stage's own affair. Under `StageSpec::reduce_every_microbatch`
// they do, so all ranks that hold the stage must open and close the same ones in the same order.
//
// A call must not wait for another stage, which may run only after it returns, nor use
// `Mesh::pipeline`, which carries the runner's transfers.
class Stage {
 public:
  virtual ~Stage() = default;

  virtual absl::Status Forward(fsdp::Step& step, Stream& stream, const Work& work) = 0;
  virtual absl::Status Backward(fsdp::Step& step, Stream& stream, const Work& work) = 0;

  // The two halves of `Backward`, which zero-bubble schedules run apart. The first opens its passes
  // paused and keeps them; the second resumes and closes them. A stage need not split its work.
  virtual absl::Status InputGradients(fsdp::Step& step, Stream& stream, const Work& work) {
    return Backward(step, stream, work);
  }
  virtual absl::Status WeightGradients(fsdp::Step& /*step*/, Stream& /*stream*/,
                                       const Work& /*work*/) {
    return absl::OkStatus();
  }
};

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_STAGE_H_
