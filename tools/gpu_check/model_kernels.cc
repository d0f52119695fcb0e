// The model's kernels, one by one, at the shapes of the benchmark's Llama.

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "device/cuda/cuda_device.h"
#include "fp8/scaler.h"
#include "models/fused_attention.h"
#include "models/shared_rows.h"
#include "models/workspace.h"
#include "tools/gpu_check/benchmarks.h"
#include "tools/gpu_check/timing.h"

namespace shard8::gpu_check {
namespace {

using models::Output;
using models::Rows;

// A GPU, and tensors on it with a row for each token.
class Tensors {
 public:
  explicit Tensors(int64_t tokens) : tokens_(tokens) {
    const fp8::Recipe recipe = {.input = {.start_at_one = true}};
    scaler_ = Must(fp8::Scaler::Create(*stream_, {{"layer", recipe}}));
  }

  Stream& stream() const { return *stream_; }
  const models::Kernels& kernels() const { return *Must(models::KernelsFor(*device_)); }

  View Random(int64_t count) { return buffers_.emplace_back(RandomBf16(*stream_, count)).view(); }
  Rows RandomRows(int64_t width) { return Rows::Of(Random(tokens_ * width), tokens_, width); }

  View Zeros(DType dtype, int64_t count) {
    buffers_.push_back(Must(device_->Allocate(dtype, count, Purpose::kActivations)));
    Must(stream_->Zero(buffers_.back().view()));
    return buffers_.back().view();
  }

  // A result that is written only as FP8, with its transpose.
  Output Fp8(int64_t width) {
    casts_.push_back(Must(fp8::TensorBuffer::Create(*device_, DType::kE4M3, tokens_, width)));
    const fp8::Slot slot = {fp8::ProductId(0), fp8::Role::kInput};
    return {Rows::Of({.dtype = DType::kBF16}, tokens_, width),
            Must(scaler_->PrepareCast(*stream_, slot, casts_.back().tensor(), {{}, {slot}}))};
  }

 private:
  const int64_t tokens_;
  const std::unique_ptr<Device> device_ = Must(cuda::CreateDevice());
  std::deque<Buffer> buffers_;
  std::deque<fp8::TensorBuffer> casts_;
  std::unique_ptr<fp8::Scaler> scaler_;
  const std::unique_ptr<Stream> stream_ = Must(device_->CreateStream());
};

void MeasureAttentionAt(const models::AttentionShape& shape, const std::string& name, int repeats,
                        Report report) {
  const int64_t tokens = shape.sequences * shape.length;
  Tensors on(tokens);
  Stream& stream = on.stream();
  const models::SharedRows rows = QkvRows(shape, /*joined=*/false);
  const models::Qkv gradients = rows.AsQkv(on.Random(rows.count()), tokens);
  const View dy = on.RandomRows(shape.heads * shape.head_dim).view();
  const models::AttentionTensors tensors = {shape, rows.AsQkv(on.Random(rows.count()), tokens),
                                            on.Random(dy.count),
                                            on.Zeros(DType::kF32, tokens * shape.heads)};
  const double tiles =
      1e3 * SecondsPerCall(stream, repeats, [&] {
        Must(on.kernels().Attention(stream, shape, tensors.in, tensors.y));
        Must(on.kernels().AttentionBackward(stream, shape, tensors.in, dy, gradients));
      });
  report(absl::StrFormat("Attention of %d x %d tokens and %d heads, forward and backward: tiles "
                         "%.2f ms",
                         shape.sequences, shape.length, shape.heads, tiles),
         {{name + "_tiles_ms", tiles}});
  for (const bool deterministic : {false, true}) {
    const std::string kind = deterministic ? "deterministic_cudnn" : "cudnn";
    models::FusedAttention attention(stream.device(), deterministic);
    absl::Status usable = attention.Prepare(shape, rows.joined()).status();
    if (usable.ok()) usable = attention.CompareWithTiles(stream, shape, rows.joined());
    if (!usable.ok()) {
      report(absl::StrFormat("  %s was not timed: %s", kind, usable.message()),
             {{absl::StrFormat("%s_%s_error", name, kind), usable.message()}});
      continue;
    }
    const double time = 1e3 * SecondsPerCall(stream, repeats, [&] {
                          Must(attention.Forward(stream, tensors));
                          Must(attention.Backward(stream, tensors, dy, gradients));
                        });
    report(absl::StrFormat("  %s: %.2f ms, %.1f times as fast", kind, time, tiles / time),
           {{absl::StrFormat("%s_%s_ms", name, kind), time},
            {absl::StrFormat("%s_%s_over_tiles", name, kind), tiles / time}});
  }
}

}  // namespace

void MeasureAttention(const Sizes& sizes, Report report) {
  const int repeats = CeilDiv(sizes.repeats, 5);
  MeasureAttentionAt(AttentionShapeOf(sizes.llama, sizes.microbatch_size, sizes.seq_len),
                     "attention", repeats, report);
  MeasureAttentionAt(sizes.long_attention, "long_attention", repeats, report);
}

void MeasureFusedKernels(const Sizes& sizes, Report report) {
  const models::LlamaConfig& llama = sizes.llama;
  const int64_t tokens = sizes.microbatch_size * sizes.seq_len;
  Tensors on(tokens);
  Stream& stream = on.stream();
  const models::Kernels& kernels = on.kernels();
  // `bytes` is what the kernel has to read and write. The copy moves as many.
  const auto measure = [&](const std::string& name, int64_t bytes,
                           absl::FunctionRef<absl::Status()> call) {
    const Buffer from = RandomBf16(stream, bytes / 4), to = RandomBf16(stream, bytes / 4);
    const auto rate = [&](absl::FunctionRef<absl::Status()> timed) {
      return 1e-9 * static_cast<double>(bytes) /
             SecondsPerCall(stream, sizes.repeats, [&] { Must(timed()); });
    };
    const double own = rate(call), copy = rate([&] { return stream.Copy(from.view(), to.view()); });
    report(absl::StrFormat("%-16s %5.0f GB/s; device copy: %.0f GB/s; ratio %s", name, own, copy,
                           Verdict(own / copy, 0.8)),
           {{name + "_gb_per_s", own}, {name + "_over_copy", own / copy}});
  };

  const Rows x = on.RandomRows(llama.hidden_size);
  const View weight = on.Random(x.width);
  const Output y = on.Fp8(x.width);
  measure("norm", 4 * tokens * x.width,
          [&] { return kernels.RmsNorm(stream, x.view(), weight, 1e-6F, y); });
  const models::RmsNormGradientArgs norm = {.x = x.view(),
                                            .weight = weight,
                                            .epsilon = 1e-6F,
                                            .dy = on.RandomRows(x.width).view(),
                                            .dx = on.RandomRows(x.width).view(),
                                            .add_to_dx = true,
                                            .weight_gradient = on.Zeros(DType::kF32, x.width),
                                            .dx_cast = y.cast};
  measure("norm_backward", 10 * tokens * x.width,
          [&] { return kernels.RmsNormBackward(stream, norm); });

  const int64_t inner = llama.intermediate_size;
  const Rows gate = on.RandomRows(inner), up = on.RandomRows(inner), dy = on.RandomRows(inner);
  const Output first = on.Fp8(inner), second = on.Fp8(inner);
  measure("swiglu", 6 * tokens * inner, [&] { return kernels.SwiGlu(stream, gate, up, first); });
  measure("swiglu_backward", 10 * tokens * inner,
          [&] { return kernels.SwiGluBackward(stream, dy.view(), gate, up, first, second); });

  const models::AttentionShape shape =
      AttentionShapeOf(llama, sizes.microbatch_size, sizes.seq_len);
  const models::SharedRows rows = QkvRows(shape, /*joined=*/false);
  const models::Qkv qkv = rows.AsQkv(on.Random(rows.count()), tokens);
  const View table = on.Zeros(DType::kF32, shape.length * shape.head_dim);
  const std::array casts = {on.Fp8(qkv.q.width).cast, on.Fp8(qkv.k.width).cast,
                            on.Fp8(qkv.v.width).cast};
  measure("rope_backward", 4 * tokens * rows.width(),
          [&] { return kernels.Rope(stream, shape, table.as<float>(), true, qkv, casts); });

  const int64_t chunk = std::min(tokens, models::LlamaOptions().head_chunk);
  const models::CrossEntropyArgs loss = {
      on.Random(chunk * llama.vocab_size), on.Zeros(DType::kU32, chunk),
      on.Zeros(DType::kF32, 1).as<float>(), static_cast<double>(tokens)};
  measure("loss", 2 * loss.logits.bytes(), [&] { return kernels.CrossEntropy(stream, loss); });
}

}  // namespace shard8::gpu_check
