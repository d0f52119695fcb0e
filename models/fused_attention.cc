#include "models/fused_attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/arena.h"
#include "fsdp/spec.h"
#include "models/shared_rows.h"

namespace shard8::models {
namespace {

// Of the norm of a result. Rounding to BF16 in other places gives about a quarter of this.
constexpr double kMostDifference = 0.02;

cudnn::Layout LayoutOf(const AttentionShape& shape, const Rows& rows) {
  return {rows.dtype,
          {shape.sequences, rows.width / shape.head_dim, shape.length, shape.head_dim},
          {shape.length * rows.stride, shape.head_dim, rows.stride, 1}};
}

// cuDNN would take any other layout without a word, and compute something else.
absl::Status CheckLayouts(const cudnn::Description& of) {
  for (const cudnn::Layout& layout : {of.q, of.k, of.v, of.y}) {
    if (layout.dtype != DType::kBF16 || layout.strides[1] % 8 != 0 || layout.strides[2] % 8 != 0) {
      return absl::InvalidArgumentError(
          "cuDNN needs BF16, and a head size that is a multiple of 8");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> DownloadRows(Stream& stream, const Rows& rows) {
  std::vector<uint16_t> halves((rows.count - 1) * rows.stride + rows.width);
  ABSL_RETURN_IF_ERROR(stream.Download({rows.data, rows.dtype, std::ssize(halves)}, halves.data()));
  std::vector<float> values;
  for (int64_t i = 0; i < std::ssize(halves); ++i) {
    if (i % rows.stride < rows.width) {
      values.push_back(std::bit_cast<float>(uint32_t{halves[i]} << 16));
    }
  }
  return values;
}

double RelativeDifference(const std::vector<float>& values, const std::vector<float>& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    errors += std::pow(values[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

}  // namespace

absl::Status FillAtRandom(Stream& stream, std::string_view name, View to) {
  std::vector<float> values(to.count);
  ABSL_RETURN_IF_ERROR(fsdp::Normal(0, name, 1)(0, absl::MakeSpan(values)));
  std::vector<uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(),
                         [](float value) { return std::bit_cast<uint32_t>(value) >> 16; });
  return stream.Upload(halves.data(), to);
}

cudnn::Description DescribeAttention(const AttentionShape& shape, const Qkv& in, bool backward,
                                     bool deterministic) {
  Rows y = in.q;
  y.stride = y.width;
  return {.q = LayoutOf(shape, in.q),
          .k = LayoutOf(shape, in.k),
          .v = LayoutOf(shape, in.v),
          .y = LayoutOf(shape, y),
          .log_sums = {DType::kF32,
                       {shape.sequences, shape.heads, shape.length, 1},
                       {shape.heads * shape.length, shape.length, 1, 1}},
          .scale = 1 / std::sqrt(static_cast<float>(shape.head_dim)),
          .backward = backward,
          .deterministic = backward && deterministic};
}

absl::StatusOr<cudnn::Plan*> FusedAttention::PlanFor(const cudnn::Description& description) {
  std::unique_ptr<cudnn::Plan>& plan = plans_[description];
  if (plan != nullptr) return plan.get();
  if (cudnn::Build == nullptr) {
    return absl::FailedPreconditionError("this build has no cuDNN; build with --config=cudnn");
  }
  ABSL_RETURN_IF_ERROR(CheckLayouts(description));
  ABSL_ASSIGN_OR_RETURN(plan, cudnn::Build(description, device_));
  return plan.get();
}

absl::StatusOr<int64_t> FusedAttention::Prepare(const AttentionShape& shape, bool joined) {
  const Qkv in =
      QkvRows(shape, joined).AsQkv({.dtype = DType::kBF16}, shape.sequences * shape.length);
  int64_t bytes = 0;
  for (const bool backward : {false, true}) {
    ABSL_ASSIGN_OR_RETURN(const cudnn::Plan* plan,
                          PlanFor(DescribeAttention(shape, in, backward, deterministic_)));
    bytes = std::max(bytes, plan->workspace_bytes());
  }
  return bytes;
}

absl::Status FusedAttention::Run(Stream& stream, const AttentionTensors& tensors, View dy,
                                 const Qkv& gradients) {
  const auto& [shape, in, y, log_sums] = tensors;
  const cudnn::Pointers pointers = {in.q.data,        in.k.data,        in.v.data,
                                    y.data,           log_sums.data,    dy.data,
                                    gradients.q.data, gradients.k.data, gradients.v.data};
  if (std::ranges::any_of(pointers,
                          [](void* data) { return reinterpret_cast<uintptr_t>(data) % 16 != 0; })) {
    return absl::InvalidArgumentError("cuDNN needs tensors that are aligned to 16 bytes");
  }
  ABSL_ASSIGN_OR_RETURN(cudnn::Plan* const plan,
                        PlanFor(DescribeAttention(shape, in, !dy.empty(), deterministic_)));
  ABSL_ASSIGN_OR_RETURN(const View workspace, stream.Scratch(DType::kU8, plan->workspace_bytes()));
  return plan->Run(stream, pointers, workspace.data);
}

absl::Status FusedAttention::Forward(Stream& stream, const AttentionTensors& tensors) {
  return Run(stream, tensors, {}, {});
}

absl::Status FusedAttention::Backward(Stream& stream, const AttentionTensors& tensors, View dy,
                                      const Qkv& gradients) {
  return Run(stream, tensors, dy, gradients);
}

absl::Status FusedAttention::CompareWithTiles(Stream& stream, const AttentionShape& shape,
                                              bool joined) {
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(device_));
  const SharedRows rows = QkvRows(shape, joined);
  const int64_t tokens = shape.sequences * shape.length, width = shape.heads * shape.head_dim;
  BufferArena arena(&device_);
  const auto take = [&](int64_t count, DType dtype = DType::kBF16) {
    return arena.New(dtype, count, Purpose::kWorkspace);
  };
  const View qkv = take(rows.count()), dqkv = take(rows.count());
  const View y = take(tokens * width), dy = take(tokens * width);
  const AttentionTensors tensors = {shape, rows.AsQkv(qkv, tokens), y,
                                    take(tokens * shape.heads, DType::kF32)};
  const Qkv gradients = rows.AsQkv(dqkv, tokens);
  ABSL_RETURN_IF_ERROR(arena.status());
  ABSL_RETURN_IF_ERROR(FillAtRandom(stream, "qkv", qkv));
  ABSL_RETURN_IF_ERROR(FillAtRandom(stream, "dy", dy));

  const std::array<std::pair<std::string_view, Rows>, 4> results = {
      {{"output", Rows::Of(y, tokens, width)},
       {"gradient of the queries", gradients.q},
       {"gradient of the keys", gradients.k},
       {"gradient of the values", gradients.v}}};
  std::array<std::vector<float>, results.size()> expected;
  ABSL_RETURN_IF_ERROR(kernels->Attention(stream, shape, tensors.in, y));
  ABSL_RETURN_IF_ERROR(kernels->AttentionBackward(stream, shape, tensors.in, dy, gradients));
  for (size_t i = 0; i < results.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(expected[i], DownloadRows(stream, results[i].second));
  }
  for (const View result : {y, dqkv}) ABSL_RETURN_IF_ERROR(stream.Zero(result));
  ABSL_RETURN_IF_ERROR(Forward(stream, tensors));
  ABSL_RETURN_IF_ERROR(Backward(stream, tensors, dy, gradients));
  for (size_t i = 0; i < results.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, DownloadRows(stream, results[i].second));
    const double difference = RelativeDifference(values, expected[i]);
    if (difference <= kMostDifference) continue;
    return absl::InternalError(absl::StrFormat(
        "cuDNN's %s differs from that of the tiles by %.3g%%", results[i].first, 100 * difference));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
