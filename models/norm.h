#ifndef SHARD8_MODELS_NORM_H_
#define SHARD8_MODELS_NORM_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "models/workspace.h"

namespace shard8::models {

// An RMS norm over each run of as many elements as its weight has.
class Norm {
 public:
  Norm(Workspace& space, const fsdp::UnitSpec& unit, std::string_view name, bool pauses)
      : space_(space),
        weight_(FindParam(unit, name)),
        kept_(space.New(DType::kF32, pauses ? unit.params.at(weight_).shape[0] : 0)) {}

  absl::Status Forward(const Call& call, View x, const Output& y) const {
    return space_.kernels->RmsNorm(call.stream, x.First(y.wide.count * y.wide.width),
                                   call.pass->param(weight_), epsilon(), y);
  }

  // The weight's gradient comes from the same kernel, so a paused pass keeps it for later.
  absl::Status Backward(const Call& call, View x, View dy, View dx, bool add,
                        const fp8::CastTarget& dx_cast = {}) const {
    const fsdp::Gradient gradient = call.paused ? fsdp::Gradient{kept_} : call.GradientOf(weight_);
    ABSL_RETURN_IF_ERROR(
        space_.kernels->RmsNormBackward(call.stream, {.x = x.First(dy.count),
                                                      .weight = call.pass->param(weight_),
                                                      .epsilon = epsilon(),
                                                      .dy = dy,
                                                      .dx = dx.First(dy.count),
                                                      .add_to_dx = add,
                                                      .weight_gradient = gradient.view,
                                                      .accumulate = gradient.accumulate,
                                                      .dx_cast = dx_cast}));
    return call.Report(weight_);
  }

  absl::Status WeightGradient(const Call& call) const {
    const auto [gradient, accumulate] = call.GradientOf(weight_);
    if (gradient.empty()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(accumulate ? space_.kernels->Add(call.stream, kept_, gradient)
                                    : call.stream.Copy(kept_, gradient));
    return call.Report(weight_);
  }

 private:
  float epsilon() const { return static_cast<float>(space_.config.rms_norm_eps); }

  const Workspace& space_;
  const int weight_;
  const View kept_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_NORM_H_
