// The only file that includes cuDNN's frontend, which takes a minute to compile.

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <exception>
#include <memory>
#include <unordered_map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/cuda/check.h"
#include "models/cudnn/plan.h"

namespace shard8::models::cudnn {
namespace {

namespace fe = cudnn_frontend;

absl::Status Check(cudnnStatus_t result) {
  if (result == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuDNN: ", cudnnGetErrorString(result)));
}

// The frontend returns some errors, and throws others.
template <typename Call>
absl::Status Try(const Call& call) try {
  fe::error_t result = call();
  if (result.is_good()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuDNN: ", result.get_message()));
} catch (const std::exception& error) {
  return absl::InternalError(absl::StrCat("cuDNN: ", error.what()));
}

int64_t UidOf(int operand) { return operand + 1; }

fe::graph::Tensor_attributes& Place(fe::graph::Tensor_attributes& tensor, Operand operand,
                                    const Layout& layout) {
  return tensor.set_uid(UidOf(operand))
      .set_dim({layout.sizes.begin(), layout.sizes.end()})
      .set_stride({layout.strides.begin(), layout.strides.end()})
      .set_data_type(layout.dtype == DType::kF32 ? fe::DataType_t::FLOAT
                                                 : fe::DataType_t::BFLOAT16);
}

void AddAttention(fe::graph::Graph& graph, const Description& of) {
  const auto input = [&](Operand operand, const Layout& layout) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(Place(tensor, operand, layout));
  };
  const auto output = [](const auto& tensor, Operand operand, const Layout& layout) {
    Place(*tensor, operand, layout).set_output(true);
  };
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto q = input(kQ, of.q), k = input(kK, of.k), v = input(kV, of.v);
  if (!of.backward) {
    const auto [y, log_sums] = graph.sdpa(
        q, k, v,
        fe::graph::SDPA_attributes().set_generate_stats(true).set_causal_mask(true).set_attn_scale(
            of.scale));
    output(y, kY, of.y);
    output(log_sums, kLogSums, of.log_sums);
    return;
  }
  const auto y = input(kY, of.y), dy = input(kDy, of.y), log_sums = input(kLogSums, of.log_sums);
  const auto [dq, dk, dv] = graph.sdpa_backward(q, k, v, y, dy, log_sums,
                                                fe::graph::SDPA_backward_attributes()
                                                    .set_causal_mask(true)
                                                    .set_attn_scale(of.scale)
                                                    .set_deterministic_algorithm(of.deterministic));
  output(dq, kDq, of.q);
  output(dk, kDk, of.k);
  output(dv, kDv, of.v);
}

class GraphPlan final : public Plan {
 public:
  explicit GraphPlan(const Description& description) : description_(description) {}

  absl::Status Build(Device& device) {
    ABSL_RETURN_IF_ERROR(cuda::Activate(device.ordinal()));
    cudnnHandle_t handle = nullptr;
    ABSL_RETURN_IF_ERROR(Check(cudnnCreate(&handle)));
    handle_.reset(handle);
    AddAttention(graph_, description_);
    return Try([&] { return graph_.build(handle, {fe::HeurMode_t::A}); });
  }

  absl::Status BuildFor(int capability, std::string_view json) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    ABSL_RETURN_IF_ERROR(Try([&] { return properties->deserialize({json.begin(), json.end()}); }));
    graph_.set_device_properties(properties).set_sm_version(capability);
    AddAttention(graph_, description_);  // Its nodes copy the capability.
    return Try([&] { return graph_.build({fe::HeurMode_t::A}); });
  }

  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  absl::Status Run(Stream& stream, const Pointers& pointers, void* workspace) override {
    ABSL_RETURN_IF_ERROR(cuda::Activate(stream.device().ordinal()));
    ABSL_RETURN_IF_ERROR(
        Check(cudnnSetStream(handle_.get(), static_cast<cudaStream_t>(stream.native_handle()))));
    std::unordered_map<int64_t, void*> by_uid;
    for (int operand = 0; operand < (description_.backward ? kOperands : kDy); ++operand) {
      by_uid[UidOf(operand)] = pointers[operand];
    }
    return Try([&] { return graph_.execute(handle_.get(), by_uid, workspace); });
  }

 private:
  const Description description_;
  std::unique_ptr<cudnnContext, cudnnStatus_t (*)(cudnnHandle_t)> handle_ = {nullptr, cudnnDestroy};
  fe::graph::Graph graph_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Plan>> Build(const Description& description, Device& device) {
  auto plan = std::make_unique<GraphPlan>(description);
  ABSL_RETURN_IF_ERROR(plan->Build(device));
  return plan;
}

absl::StatusOr<std::unique_ptr<Plan>> BuildFor(const Description& description, int capability,
                                               std::string_view properties) {
  auto plan = std::make_unique<GraphPlan>(description);
  ABSL_RETURN_IF_ERROR(plan->BuildFor(capability, properties));
  return plan;
}

}  // namespace shard8::models::cudnn
