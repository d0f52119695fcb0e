#include <array>

#include "absl/strings/str_format.h"
#include "device/cuda/cuda_device.h"
#include "fp8/linear.h"
#include "tests/cuda/bare_product.h"
#include "tools/gpu_check/benchmarks.h"
#include "tools/gpu_check/timing.h"

namespace shard8::gpu_check {
namespace {

// The three matrices of a linear layer.
class Layer {
 public:
  Layer(Stream& stream, int64_t side) : stream_(stream), side_(side) {
    Device& device = stream.device();
    for (int i = 0; i < 3; ++i) {
      wide_[i] = RandomBf16(stream, side * side);
      casts_[i] = Must(
          fp8::TensorBuffer::Create(device, i == kDy ? DType::kE5M2 : DType::kE4M3, side, side));
    }
    out_ = Must(device.Allocate(DType::kBF16, side * side, Purpose::kActivations));
    dw_ = Must(device.Allocate(DType::kF32, side * side, Purpose::kActivations));
    scale_ = Must(device.Allocate(DType::kF32, 1, Purpose::kActivations));
    const float scale = 64;
    Must(stream.Upload(&scale, scale_.view()));
  }

  const fp8::Tensor& cast(int index) const { return casts_[index].tensor(); }

  void Copy() const { Must(stream_.Copy(wide_[kX].view(), out_.view())); }
  void Cast(int index) const {
    Must(fp8::Cast(stream_, wide_[index].view(), scale_.view().as<float>(), cast(index)));
  }
  void Fp8Forward() const { Must(fp8::LinearForward(stream_, cast(kX), cast(kW), out_.view())); }

  void Fp8Step() const {
    for (const int index : {kX, kW, kDy}) Cast(index);
    Fp8Forward();
    Must(fp8::LinearInputGradient(stream_, cast(kDy), cast(kW), out_.view()));
    Must(fp8::LinearWeightGradient(stream_, cast(kDy), cast(kX), dw_.view()));
  }

  void Bf16Step() const {
    const auto wide = [&](int index) { return Matrix{wide_[index].view(), side_, side_}; };
    Must(stream_.Matmul({.a = wide(kX), .b = wide(kW).T(), .out = out_.view()}));
    Must(stream_.Matmul({.a = wide(kDy), .b = wide(kW), .out = out_.view()}));
    Must(stream_.Matmul({.a = wide(kDy).T(), .b = wide(kX), .out = dw_.view()}));
  }

  static constexpr int kX = 0, kW = 1, kDy = 2;

 private:
  Stream& stream_;
  int64_t side_;
  std::array<Buffer, 3> wide_;
  std::array<fp8::TensorBuffer, 3> casts_;
  Buffer out_, dw_, scale_;
};

}  // namespace

void MeasureLinearLayer(const Sizes& sizes, Report report) {
  const auto device = Must(cuda::CreateDevice());
  const auto stream = Must(device->CreateStream());
  const Layer layer(*stream, sizes.side);
  const auto time = [&](absl::FunctionRef<void()> call) {
    return SecondsPerCall(*stream, sizes.repeats, call);
  };
  const auto side = static_cast<double>(sizes.side);
  report(absl::StrFormat("Matrices of %d x %d", sizes.side, sizes.side), {{"side", sizes.side}});

  // Both read two bytes of each element and write two.
  const double copy = 4e-9 * side * side / time([&] { layer.Copy(); });
  const double cast = 4e-9 * side * side / time([&] { layer.Cast(Layer::kX); });
  report(absl::StrFormat("Cast + transpose + amax: %.0f GB/s; device copy: %.0f GB/s; ratio %s",
                         cast, copy, Verdict(cast / copy, 0.8)),
         {{"cast_gb_per_s", cast}, {"copy_gb_per_s", copy}, {"cast_over_copy", cast / copy}});

  const double tera_flop = 2e-12 * side * side * side;
  const double fp8 = 3 * tera_flop / time([&] { layer.Fp8Step(); });
  const double bf16 = 3 * tera_flop / time([&] { layer.Bf16Step(); });
  report(
      absl::StrFormat(
          "Linear, forward and backward: FP8 with casts %.0f TFLOP/s; BF16 %.0f TFLOP/s; ratio %s",
          fp8, bf16, Verdict(fp8 / bf16, 1.5)),
      {{"linear_fp8_tflops", fp8},
       {"linear_bf16_tflops", bf16},
       {"linear_fp8_over_bf16", fp8 / bf16}});

  const testing::BareProduct bare(
      *stream, {.out = DType::kBF16, .m = sizes.side, .n = sizes.side, .k = sizes.side});
  Must(stream->Copy(layer.cast(Layer::kW).bytes, bare.a()));
  Must(stream->Copy(layer.cast(Layer::kX).bytes, bare.b()));
  const double ours = tera_flop / time([&] { layer.Fp8Forward(); });
  const double theirs = tera_flop / time([&] { testing::Expect(bare.Run()); });
  report(
      absl::StrFormat("One FP8 product: ours %.0f TFLOP/s; bare cuBLASLt %.0f TFLOP/s; ratio %.2f",
                      ours, theirs, ours / theirs),
      {{"product_tflops", ours},
       {"bare_product_tflops", theirs},
       {"product_over_bare", ours / theirs}});
}

}  // namespace shard8::gpu_check
