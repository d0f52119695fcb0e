// A bias is a weight with one input, which is always 1. So all of this is matrix products.

#include "models/added_terms.h"

#include "absl/status/status_macros.h"

namespace shard8::models {
namespace {

absl::Status WeightGradient(const Call& call, int param, const Matrix& dy, const Matrix& x) {
  const fsdp::Gradient dw = call.GradientOf(param);
  if (dw.view.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(
      call.stream.Matmul({.a = dy.T(), .b = x, .out = dw.view, .addend = dw.addend()}));
  return call.Report(param);
}

}  // namespace

bool AddedTerms::Exist(const fsdp::UnitSpec& unit, std::string_view layer) {
  return FindParam(unit, layer, kBias) != kNoParam || FindParam(unit, layer, kLoraA) != kNoParam;
}

AddedTerms::AddedTerms(Workspace& space, const fsdp::UnitSpec& unit, std::string_view layer)
    : space_(space),
      bias_(FindParam(unit, layer, kBias)),
      a_(FindParam(unit, layer, kLoraA)),
      b_(FindParam(unit, layer, kLoraB)),
      rank_(has_adapter() ? unit.params[a_].shape[0] : 0),
      between_(space.NewRows(rank_)) {}

Matrix AddedTerms::A(const Call& call) const {
  const View a = call.pass->param(a_);
  return {a, rank_, a.count / rank_};
}

Matrix AddedTerms::B(const Call& call) const {
  const View b = call.pass->param(b_);
  return {b, b.count / rank_, rank_};
}

absl::Status AddedTerms::ScaledProduct(const Call& call, const Matrix& left, const Matrix& right,
                                       View out) const {
  ABSL_RETURN_IF_ERROR(call.stream.Matmul({.a = left, .b = right, .out = out}));
  const float scale = space_.options.lora_scale;
  return scale == 1 ? absl::OkStatus()
                    : space_.kernels->Scale(call.stream, out.First(call.tokens() * rank_), scale);
}

absl::Status AddedTerms::Forward(const Call& call, const Matrix& x, View y) const {
  const auto add = [&](const Matrix& input, const Matrix& weight) {
    if (y.empty()) return absl::OkStatus();
    return call.stream.Matmul({.a = input, .b = weight.T(), .out = y, .addend = y});
  };
  if (bias_ != kNoParam) {
    const View bias = call.pass->param(bias_);
    ABSL_RETURN_IF_ERROR(add({space_.ones, x.rows, 1}, {bias, bias.count, 1}));
  }
  if (!has_adapter()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ScaledProduct(call, x, A(call).T(), between_));
  return add({between_, x.rows, rank_}, B(call));
}

absl::Status AddedTerms::Backward(const Call& call, const Matrix& x, const Matrix& dy,
                                  View dx) const {
  if (bias_ != kNoParam) {
    ABSL_RETURN_IF_ERROR(WeightGradient(call, bias_, dy, {space_.ones, x.rows, 1}));
  }
  if (!has_adapter()) return absl::OkStatus();
  const Matrix of_a = {space_.adapter_gradient, x.rows, rank_};
  ABSL_RETURN_IF_ERROR(ScaledProduct(call, dy, B(call), of_a.view));
  ABSL_RETURN_IF_ERROR(WeightGradient(call, b_, dy, {between_, x.rows, rank_}));
  ABSL_RETURN_IF_ERROR(WeightGradient(call, a_, of_a, x));
  if (dx.empty()) return absl::OkStatus();
  return call.stream.Matmul({.a = of_a, .b = A(call), .out = dx, .addend = dx});
}

}  // namespace shard8::models
