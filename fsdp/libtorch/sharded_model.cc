#include "fsdp/libtorch/sharded_model.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <string_view>
#include <utility>

#include "ATen/ops/empty.h"
#include "fsdp/libtorch/driver.h"
#include "fsdp/libtorch/errors.h"
#include "fsdp/libtorch/inventory.h"
#include "fsdp/libtorch/loan.h"
#include "fsdp/libtorch/local_shards.h"
#include "fsdp/libtorch/optimizer_state.h"

namespace shard8::fsdp::libtorch {

using internal::OrThrow;
using internal::ViewOf;

namespace {

View BytesOf(const at::Tensor& tensor) {
  return {tensor.data_ptr(), DType::kU8, static_cast<int64_t>(tensor.nbytes())};
}

}  // namespace

struct ShardedModel::State {
  explicit State(const comm::Mesh& groups) : mesh(groups) {}

  void Create(const internal::Inventory& inventory, const Options& options) {
    TORCH_CHECK(mesh.shard != nullptr && mesh.pipeline == nullptr && mesh.tensor == nullptr &&
                    mesh.expert == nullptr,
                "the libtorch adapter needs a mesh with a shard group, and without a pipeline, a "
                "tensor group or an expert group");
    TORCH_CHECK(mesh.shard->device().kind() == DeviceKind::kCpu, "the communicator is on ",
                mesh.shard->device().description(),
                ", but the libtorch adapter supports only CPUs");
    TORCH_CHECK(options.master_dtype == DType::kF32 &&
                    options.optimizer_state == OptimizerState::kF32 &&
                    options.offload == Offload::kNone,
                "master_dtype, optimizer_state and offload are for shard8's own optimizers, and "
                "the libtorch adapter steps libtorch's");
    std::vector<UnitSpec> specs;
    for (const internal::FoundUnit& unit : inventory.units) {
      for (ParamSpec& param : specs.emplace_back(unit.spec).params) {
        if (!param.init) param.init = Constant(0);
      }
    }
    manager = OrThrow(ShardManager::Create(mesh, specs, options));
    stream = OrThrow(manager->device().CreateStream());
    CopyValues(inventory);
    buffers = inventory.buffers;
    BroadcastBuffers();
    driver = std::make_shared<internal::Driver>(*manager, *stream, inventory);
    for (internal::Link* link : inventory.links) link->driver = driver;
    shards.emplace(manager->params());
  }

  // Ranks that are threads share libtorch's generator, so no seed gives them equal modules.
  void CopyValues(const internal::Inventory& inventory) const {
    const bool is_root = manager->mesh().data_rank() == 0;
    ShardWriter writer = OrThrow(manager->Write(*stream));
    int param = 0;
    for (const internal::FoundUnit& unit : inventory.units) {
      for (size_t i = 0; i < unit.params.size(); ++i, ++param) {
        if (unit.spec.params[i].init) continue;
        const at::Tensor whole = is_root ? unit.params[i].detach().to(at::kFloat).contiguous()
                                         : at::empty({0}, at::kFloat);
        OrThrow(writer.Scatter({.param = param, .root = comm::Rank(0)}, ViewOf(whole)));
      }
    }
    OrThrow(writer.Close());
  }

  void BroadcastBuffers() {
    for (auto& buffer : buffers) {
      if (buffer->numel() == 0) continue;
      if (!buffer->is_contiguous()) buffer->set_data(buffer->contiguous());
      comm::Communicator& ranks = *manager->mesh().data;
      OrThrow(OrThrow(ranks.Broadcast(*stream, BytesOf(*buffer), comm::Rank(0), buffer.key()))
                  .Wait(*stream));
      OrThrow(ranks.Await(*stream));
    }
  }

  void CheckReady(std::string_view call, std::optional<bool> in_step) const {
    TORCH_CHECK(!failure.has_value(), call, " after an earlier error: ", *failure);
    TORCH_CHECK(!driver->in_pass(), call, " was called inside a forward or backward pass");
    TORCH_CHECK(in_step.value_or(step.has_value()) == step.has_value(), call, " must be called ",
                *in_step ? "between BeginStep and FinishStep" : "outside a step");
  }

  // After an exception this rank's collectives no longer match the others'.
  template <typename Work>
  auto FailingAllRanks(const Work& work) {
    try {
      return work();
    } catch (const c10::Error& error) {
      Fail(error.what_without_backtrace());
      throw;
    } catch (const std::exception& error) {
      Fail(error.what());
      throw;
    } catch (...) {
      Fail("an exception of an unknown type");
      throw;
    }
  }

  void Fail(const std::string& message) {
    failure = message;
    for (comm::Communicator* group : mesh.groups()) group->Abort(absl::InternalError(message));
    if (driver != nullptr) driver->Reset();
    step.reset();
    writer.reset();
  }

  const comm::Mesh mesh;
  std::unique_ptr<ShardManager> manager;
  std::unique_ptr<Stream> stream;
  std::optional<Step> step;
  std::optional<ShardWriter> writer;  // While an optimizer steps, which may gather parameters.
  std::shared_ptr<internal::Driver> driver;
  std::optional<internal::LocalShards> shards;
  torch::OrderedDict<std::string, at::Tensor> buffers;
  StepResult last_step;  // Its norm follows clipping.
  std::optional<std::string> failure;
};

ShardedModel::ShardedModel(const comm::Mesh& mesh, torch::nn::Module& module,
                           const Options& options,
                           const std::function<void(UnitSpec&)>& adjust_unit)
    : state_(std::make_unique<State>(mesh)) {
  state_->FailingAllRanks(
      [&] { state_->Create(internal::TakeInventory(module, adjust_unit), options); });
}

ShardedModel::~ShardedModel() = default;

std::vector<at::Tensor> ShardedModel::parameters() const { return named_parameters().values(); }

const torch::OrderedDict<std::string, at::Tensor>& ShardedModel::named_parameters() const {
  return state_->shards->named();
}

Stream& ShardedModel::stream() const { return *state_->stream; }

std::vector<MicrobatchId> ShardedModel::BeginStep(const StepOptions& options) {
  state_->CheckReady("BeginStep", /*in_step=*/false);
  state_->step.emplace(OrThrow(state_->manager->BeginStep(options)));
  state_->shards->ClearGradients();
  return state_->step->local_microbatches();
}

at::Tensor ShardedModel::Forward(MicrobatchId microbatch, absl::FunctionRef<at::Tensor()> body) {
  state_->CheckReady("Forward", /*in_step=*/true);
  TORCH_CHECK(std::ranges::binary_search(state_->step->local_microbatches(), microbatch),
              "microbatch ", microbatch.value(), " is not one that BeginStep gave this rank");
  return state_->FailingAllRanks(
      [&] { return state_->driver->Forward(*state_->step, microbatch, body); });
}

void ShardedModel::Backward(const at::Tensor& loss, bool retain_graph) {
  state_->CheckReady("Backward", /*in_step=*/true);
  state_->FailingAllRanks([&] { state_->driver->Backward(*state_->step, loss, retain_graph); });
}

at::Tensor ShardedModel::Evaluate(absl::FunctionRef<at::Tensor()> body) {
  state_->CheckReady("Evaluate", /*in_step=*/std::nullopt);
  return state_->FailingAllRanks([&] { return state_->driver->Evaluate(body); });
}

StepResult ShardedModel::FinishStep(const at::Tensor& sums) {
  State& state = *state_;
  state.CheckReady("FinishStep", /*in_step=*/true);
  state.last_step = state.FailingAllRanks([&] {
    Step& step = *state.step;
    if (step.has_idle_round()) OrThrow(step.Idle(*state.stream));
    if (!sums.defined()) return OrThrow(step.Finish(*state.stream));
    const at::Tensor floats = sums.detach().to(at::kCPU, at::kFloat).contiguous();
    return OrThrow(step.Finish(*state.stream, ViewOf(floats)));
  });
  state.step.reset();
  state.driver->Reset();
  state.shards->SetGradients(state.last_step.used);
  return state.last_step;
}

void ShardedModel::ClipGradients(float max_norm) {
  state_->CheckReady("ClipGradients", /*in_step=*/false);
  TORCH_CHECK(max_norm > 0, "max_norm must be positive, not ", max_norm);
  const float factor = state_->last_step.ClipFactor(max_norm);
  if (!state_->last_step.finite || factor == 1) return;
  state_->shards->ScaleGradients(factor);
  state_->last_step.grad_norm *= factor;
}

void ShardedModel::StepOptimizer(torch::optim::Optimizer& optimizer) {
  State& state = *state_;
  state.CheckReady("StepOptimizer", /*in_step=*/false);
  state.shards->CheckOwns(optimizer);
  state.FailingAllRanks([&] {
    // A skipped step moves the FP8 scales too, so the weights are cast again either way.
    state.writer.emplace(OrThrow(state.manager->WriteTrainable(*state.stream)));
    if (state.last_step.finite) state.shards->Step(optimizer);
    OrThrow(state.writer->Close());
    state.writer.reset();
  });
}

void ShardedModel::SetRecipePhase(int phase) {
  State& state = *state_;
  state.CheckReady("SetRecipePhase", /*in_step=*/false);
  state.FailingAllRanks([&] { OrThrow(state.manager->SetRecipePhase(phase, *state.stream)); });
}

at::Tensor ShardedModel::GatherParameter(const std::string& name) {
  State& state = *state_;
  state.CheckReady("GatherParameter", /*in_step=*/false);
  const absl::Span<const ParamShard> params = state.manager->params();
  const auto shard =
      std::ranges::find(params, name, [](const ParamShard& param) { return param.spec->name; });
  TORCH_CHECK(shard != params.end(), "there is no parameter \"", name,
              "\"; a tied one goes by its first name");
  return state.FailingAllRanks([&] {
    at::Tensor whole = at::empty(shard->spec->shape, at::kFloat);
    const WholeParam what = {.param = static_cast<int>(shard - params.begin())};
    if (state.writer.has_value()) {
      OrThrow(state.writer->Gather(what, ViewOf(whole)));
      return whole;
    }
    ShardReader reader = OrThrow(state.manager->Read(*state.stream));
    OrThrow(reader.Gather(what, ViewOf(whole)));
    OrThrow(reader.Cancel());
    return whole;
  });
}

ModelPart ShardedModel::CheckpointPart(absl::Span<torch::optim::Optimizer* const> optimizers) {
  State& state = *state_;
  state.CheckReady("CheckpointPart", /*in_step=*/false);
  ModelPart part = {state.manager.get()};
  for (torch::optim::Optimizer* optimizer : optimizers) {
    TORCH_CHECK(optimizer != nullptr, "an optimizer is null");
    internal::ListOptimizerState(*optimizer, *state.shards, part.state);
  }
  state.FailingAllRanks([&] { state.BroadcastBuffers(); });
  // All state belongs to a parameter. The first name is one that no choice of units changes.
  const absl::Span<const ParamShard> params = state.manager->params();
  const auto first = std::ranges::min_element(
      params, {}, [](const ParamShard& param) { return param.spec->name; });
  for (const auto& buffer : state.buffers) {
    if (buffer->numel() == 0) continue;
    part.state.push_back({static_cast<int>(first - params.begin()), "buffer." + buffer.key(),
                          BytesOf(*buffer), StateTensor::Kind::kWholeOnHost});
  }
  return part;
}

}  // namespace shard8::fsdp::libtorch
