#ifndef SHARD8_FSDP_PASS_H_
#define SHARD8_FSDP_PASS_H_

#include <memory>

#include "absl/status/status.h"
#include "device/view.h"
#include "fp8/scaler.h"
#include "fp8/tensor.h"

namespace shard8::fsdp {

struct PassState;

// A gathered weight of type E4M3.
struct Fp8Weight {
  // It has a transpose in backward passes only. It has no bytes unless its recipe `casts` it, nor
  // in a backward pass without `BackwardOptions::recomputes`.
  fp8::Tensor tensor;
  // Cast and record the layer's input and gradient here. The manager looks after the weight.
  fp8::Scaler* scaler = nullptr;
  fp8::ProductId product;
  int microbatch = 0;  // For `Scaler::Cast`.

  // The default one for an empty weight.
  const fp8::Recipe& recipe() const;
};

// Where a backward pass puts a parameter's gradient: FP32, with the shape of `Pass::param`.
struct Gradient {
  View view;
  bool accumulate = false;  // Whether to add to it. If not, it holds garbage: write all of it.

  // For `MatmulArgs::addend` and the FP8 products.
  View addend() const { return accumulate ? view : View{}; }
};

// Not thread-safe.
//
// A hold on one unit's gathered weights. They are ready on the stream that the pass was opened
// with, and everything reported here is ordered on that stream, which must outlive the pass.
//
// `index` counts the unit's parameters as declared. The accessors return empty views for an index
// that they do not apply to, and once the trigger has fired or the pass is closed.
class Pass {
 public:
  Pass(Pass&& other) noexcept = default;
  Pass& operator=(Pass&& other) noexcept;
  // Closes the pass. An error goes to the step's `Finish`.
  ~Pass();

  // The whole parameter, or this rank's part of one that is cut, in its declared type. A quantised
  // weight comes in BF16 if its recipe `offers_bf16`, and else as `fp8_weight`'s bytes. Do not
  // write to it.
  View param(int index) const;
  Fp8Weight fp8_weight(int index) const;
  Gradient grad(int index) const;

  // Gives a pass that was opened paused its gradient buffer. It is then an open pass like any
  // other.
  absl::Status Resume();

  // Report that the work which produces a gradient is queued. The last one that is expected fires
  // the trigger, which drops the hold. An unknown or surplus report is an error and is not counted.
  absl::Status GradReady(int index);
  absl::Status InputGradReady(int input);

  // Collective. Drops the hold, reshards as the unit's policy says, and for a backward pass starts
  // the reduction. Missing gradients are an error unless `Options::allow_unused`. Closing again
  // does nothing.
  absl::Status Close();

 private:
  friend class ShardManager;
  friend class Step;

  explicit Pass(std::shared_ptr<PassState> state);

  bool IsOpen() const;
  bool CanRead(int index) const;
  absl::Status CheckBackward() const;

  std::shared_ptr<PassState> state_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_PASS_H_
