#include "fsdp/libtorch/fp8_linear.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ATen/ops/empty.h"
#include "fp8/linear.h"
#include "fsdp/libtorch/driver.h"
#include "fsdp/libtorch/errors.h"
#include "fsdp/libtorch/loan.h"
#include "torch/csrc/autograd/functions/utils.h"

namespace shard8::fsdp::libtorch {
namespace internal {
namespace {

using fp8::Role;

// An activation or a gradient in FP8. Its memory is libtorch's, like that of all activations.
struct Fp8Cast {
  Fp8Cast(Stream& stream, const Fp8Weight& weight, Role role, const at::Tensor& matrix,
          bool with_transpose) {
    const ScaleMode mode = weight.recipe().scale_mode(role);
    const DType format = weight.recipe().format(role);
    const int64_t bytes = fp8::Tensor::BytesIn(format, matrix.size(0), matrix.size(1), mode);
    memory = at::empty({bytes + kAlignment}, at::kByte);
    void* start = memory.data_ptr();
    size_t room = memory.nbytes();
    tensor = fp8::Tensor::Place(std::align(kAlignment, bytes, start, room), format, matrix.size(0),
                                matrix.size(1), mode);
    if (!with_transpose || weight.recipe().bf16.weight_gradient) tensor.transposed = {};
    OrThrow(weight.scaler->Cast(stream, {weight.product, role}, ViewOf(matrix.contiguous()), tensor,
                                weight.microbatch));
  }

  at::Tensor memory;
  fp8::Tensor tensor;
};

// What the backward pass needs of the input.
struct SavedInput {
  std::optional<Fp8Cast> cast;  // Unless all products are in BF16.
  at::Tensor wide;              // If the weight gradient is.
};

at::Tensor InBf16(const at::Tensor& matrix) {
  return matrix.detach().to(at::kBFloat16).contiguous();
}

Matrix MatrixOf(const at::Tensor& matrix) {
  return {ViewOf(matrix), matrix.size(0), matrix.size(1)};
}

std::shared_ptr<Driver> DriverOf(const Link& link) {
  std::shared_ptr<Driver> driver = link.driver.lock();
  TORCH_CHECK(driver != nullptr, "Fp8Linear runs only in a ShardedModel, which may have one rank");
  return driver;
}

// Its edges lead to the input and to the weight.
class Fp8LinearBackward final : public torch::autograd::Node {
 public:
  Fp8LinearBackward(torch::autograd::edge_list edges, Link link, SavedInput input)
      : Node(std::move(edges)), link_(std::move(link)), input_(std::move(input)) {}

  std::string name() const override { return "shard8::Fp8LinearBackward"; }
  void release_variables() override { input_.reset(); }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    const at::Tensor given = std::move(gradients[0]);
    torch::autograd::variable_list results(2);
    if (!given.defined()) return results;
    TORCH_CHECK(input_.has_value(), "the backward pass of this Fp8Linear call has already run");
    const std::shared_ptr<Driver> driver = DriverOf(link_);
    Stream& stream = driver->stream();
    const Pass& pass = driver->PassWithFp8Weight(link_.unit, link_.param);
    const Fp8Weight weight = pass.fp8_weight(link_.param);
    const fp8::Recipe& recipe = weight.recipe();
    const int64_t out = weight.tensor.rows, in = weight.tensor.cols;
    std::optional<Fp8Cast> dy;
    if (recipe.casts(Role::kGradOutput)) {
      dy.emplace(stream, weight, Role::kGradOutput, given, should_compute_output(1));
      OrThrow(weight.scaler->Record(stream, {weight.product, Role::kGradOutput}, dy->tensor));
    }
    const std::optional<Fp8Cast>& x = input_->cast;
    if (x) OrThrow(weight.scaler->Record(stream, {weight.product, Role::kInput}, x->tensor));
    const bool reads_wide = recipe.bf16.input_gradient || recipe.bf16.weight_gradient;
    const at::Tensor wide = reads_wide ? InBf16(given) : at::Tensor();
    if (should_compute_output(0)) {
      results[0] = at::empty({given.size(0), in}, given.options());
      const View dx = ViewOf(results[0]);
      OrThrow(recipe.bf16.input_gradient
                  ? stream.Matmul({MatrixOf(wide), {pass.param(link_.param), out, in}, dx})
                  : fp8::LinearInputGradient(stream, dy->tensor, weight.tensor, dx, {}, recipe));
    }
    if (should_compute_output(1)) {
      results[1] = at::empty({out, in}, at::kFloat);
      const View dw = ViewOf(results[1]);
      OrThrow(recipe.bf16.weight_gradient
                  ? stream.Matmul({MatrixOf(wide).T(), MatrixOf(input_->wide), dw})
                  : fp8::LinearWeightGradient(stream, dy->tensor, x->tensor, dw, {}, recipe));
    }
    return results;
  }

  const Link link_;
  std::optional<SavedInput> input_;
};

at::Tensor Fp8Product(const Link& link, const at::Tensor& matrix, const at::Tensor& param) {
  const std::shared_ptr<Driver> driver = DriverOf(link);
  Stream& stream = driver->stream();
  const Pass& pass = driver->PassWithFp8Weight(link.unit, link.param);
  const Fp8Weight weight = pass.fp8_weight(link.param);
  const fp8::Recipe& recipe = weight.recipe();
  const bool trains = torch::autograd::compute_requires_grad(param);
  SavedInput x;
  if (recipe.quantizes()) {
    x.cast.emplace(stream, weight, Role::kInput, matrix, trains);
  }
  // A copy, since autograd does not watch this one for changes in place.
  if (trains && recipe.bf16.weight_gradient) x.wide = InBf16(matrix).clone();
  at::Tensor y = at::empty({matrix.size(0), param.size(0)}, matrix.options());
  const Matrix wide_weight = {pass.param(link.param), param.size(0), param.size(1)};
  OrThrow(recipe.bf16.forward
              ? stream.Matmul({MatrixOf(InBf16(matrix)), wide_weight.T(), ViewOf(y)})
              : fp8::LinearForward(stream, x.cast->tensor, weight.tensor, ViewOf(y), {}, recipe));
  if (torch::autograd::compute_requires_grad(matrix, param)) {
    torch::autograd::set_history(
        y, c10::make_intrusive<Fp8LinearBackward>(
               torch::autograd::collect_next_edges(matrix, param), link, std::move(x)));
  }
  return y;
}

}  // namespace
}  // namespace internal

Fp8LinearImpl::Fp8LinearImpl(int64_t in_features, int64_t out_features, fp8::Recipe recipe)
    : Fp8LinearImpl(torch::nn::LinearOptions(in_features, out_features), std::move(recipe)) {}

Fp8LinearImpl::Fp8LinearImpl(const torch::nn::LinearOptions& linear_options, fp8::Recipe recipe)
    : LinearImpl(linear_options), recipe_(std::move(recipe)) {
  TORCH_CHECK(fp8::SupportsWeight(options.out_features(), options.in_features()),
              "Fp8Linear needs feature counts that are multiples of 16, not ",
              options.in_features(), " and ", options.out_features(), "; use torch::nn::Linear");
}

// NOLINTNEXTLINE(google-default-arguments)
std::shared_ptr<torch::nn::Module> Fp8LinearImpl::clone(
    const std::optional<at::Device>& device) const {
  auto copy = std::make_shared<Fp8LinearImpl>(*this);
  copy->LinearImpl::operator=(dynamic_cast<LinearImpl&>(*LinearImpl::clone(device)));
  return copy;
}

at::Tensor Fp8LinearImpl::forward(const at::Tensor& input) {
  const int64_t features = options.in_features();
  TORCH_CHECK(
      input.is_cpu() && input.dim() > 0 && input.size(-1) == features && input.numel() > 0 &&
          (input.scalar_type() == at::kFloat || input.scalar_type() == at::kBFloat16),
      "Fp8Linear needs at least one row of ", features,
      " Float or BFloat16 features on the CPU, not a ", input.toString(), " ", input.sizes());
  at::Tensor output = internal::Fp8Product(link_, input.reshape({-1, features}), weight);
  if (bias.defined()) output.add_(bias);
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = options.out_features();
  return output.view(sizes);
}

}  // namespace shard8::fsdp::libtorch
