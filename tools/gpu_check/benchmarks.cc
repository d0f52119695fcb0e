#include "tools/gpu_check/benchmarks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "comm/threads/threads.h"
#include "device/cuda/cuda_device.h"
#include "device/split_mix.h"
#include "fp8/linear.h"
#include "models/hugging_face/config.h"
#include "tests/cuda/bare_product.h"
#include "tests/support/expect.h"
#include "tools/train/step/rank_trainer.h"
#include "tools/train/step/run_plan.h"

namespace shard8::gpu_check {
namespace {

using testing::Must;

constexpr int kMicrobatches = 4;

// The median of five timings of `repeats` calls, after one that warms up.
double SecondsPerCall(Stream& stream, int repeats, absl::FunctionRef<void()> call) {
  std::array<double, 6> seconds = {};
  for (double& time : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) call();
    Must(stream.Synchronize());
    time =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  }
  std::sort(seconds.begin() + 1, seconds.end());
  return seconds[3];
}

std::string Verdict(double ratio, double target) {
  return absl::StrFormat("%.2f (H100 target %.2f: %s)", ratio, target,
                         ratio >= target ? "met" : "MISSED");
}

// The three matrices of a linear layer. They are random, since a GPU multiplies zeros faster.
class Layer {
 public:
  Layer(Stream& stream, int64_t side) : stream_(stream), side_(side) {
    Device& device = stream.device();
    std::vector<float> values(side * side);
    Must(fsdp::Normal(0, "values", 1)(0, absl::MakeSpan(values)));
    std::vector<uint16_t> halves(values.size());
    std::ranges::transform(values, halves.begin(),
                           [](float value) { return std::bit_cast<uint32_t>(value) >> 16; });
    for (int i = 0; i < 3; ++i) {
      wide_[i] = Must(device.Allocate(DType::kBF16, side * side, Purpose::kActivations));
      Must(stream.Upload(halves.data(), wide_[i].view()));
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

void MeasureKernels(const Sizes& sizes, Report report) {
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

// Drawing a billion normal values would take a core longer than the benchmark takes the GPU.
std::vector<fsdp::UnitSpec> WithRepeatingWeights(std::vector<fsdp::UnitSpec> units) {
  constexpr int64_t kPeriod = 100003;  // A prime, so that rows differ.
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      param.init = [draw = param.init](int64_t offset, absl::Span<float> values) {
        absl::Status status = draw(offset, values.subspan(0, kPeriod));
        for (int64_t i = kPeriod; i < std::ssize(values); ++i) values[i] = values[i - kPeriod];
        return status;
      };
    }
  }
  return units;
}

train::Job LlamaJob(const Sizes& sizes, const std::string& precision) {
  train::Options options;
  options.device = "cuda";
  options.ranks = 1;
  options.seq_len = sizes.seq_len;
  options.microbatch_size = sizes.microbatch_size;
  options.global_batch = kMicrobatches * sizes.microbatch_size;
  options.lr = 1e-4;
  options.precision = precision;
  std::string text(1 << 20, ' ');
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(SplitMix(0, i) % 128);
  return {options,
          {{sizes.llama,
            WithRepeatingWeights(models::LlamaUnits(sizes.llama, PrecisionOf(options), 0)),
            {sizes.microbatch_size, sizes.seq_len}}},
          Must(train::Dataset::Create("text", text, sizes.seq_len, sizes.llama.vocab_size))};
}

double TokensPerSecond(const train::Job& job) {
  const auto device = Must(cuda::CreateDevice());
  const auto ranks = Must(comm::threads::CreateCommunicators({device.get()}));
  const auto trainer = Must(train::RankTrainer::Create(job, *ranks[0]));
  std::array<double, 7> rates = {};
  for (int step = 0; step < std::ssize(rates); ++step) {
    const train::StepMetrics metrics = Must(trainer->Step(step));
    testing::Expect(!metrics.skipped);
    rates[step] = metrics.tokens_per_s;
  }
  std::sort(rates.begin() + 2, rates.end());  // The first two warm up.
  return rates[4];
}

}  // namespace

Sizes FitToMemory(Sizes sizes, int64_t free_bytes) {
  // The plan leaves out what CUDA takes for itself, and PyTorch has to fit the same model.
  const int64_t usable = free_bytes / 4 * 3;
  while (true) {
    absl::Status fits;
    for (const char* precision : {"bf16", "fp8"}) {
      fits.Update(train::CheckMemory(LlamaJob(sizes, precision), usable));
    }
    if (fits.ok()) return sizes;
    int64_t& halved =
        sizes.microbatch_size > 1 ? sizes.microbatch_size : sizes.llama.num_hidden_layers;
    if (halved == 1) Must(fits);
    halved /= 2;
  }
}

void RunBenchmarks(const Sizes& wanted, Report report) {
  MeasureKernels(wanted, report);
  const Sizes sizes = FitToMemory(wanted, Must(cuda::FreeMemoryBytes(0)));
  const int64_t parameters = sizes.llama.parameter_count();
  report(absl::StrFormat("Llama of %.2fB parameters, %d microbatches of %d x %d tokens",
                         1e-9 * static_cast<double>(parameters), kMicrobatches,
                         sizes.microbatch_size, sizes.seq_len),
         {{"llama",
           {{"config", nlohmann::json::parse(models::ConfigText(sizes.llama))},
            {"parameters", parameters},
            {"microbatches", kMicrobatches},
            {"microbatch_size", sizes.microbatch_size},
            {"seq_len", sizes.seq_len}}}});
  const double bf16 = TokensPerSecond(LlamaJob(sizes, "bf16"));
  report(absl::StrFormat("  BF16: %.0f tokens/s", bf16), {{"llama_bf16_tokens_per_s", bf16}});
  const double fp8 = TokensPerSecond(LlamaJob(sizes, "fp8"));
  report(absl::StrFormat("  FP8: %.0f tokens/s, %.2f times BF16's", fp8, fp8 / bf16),
         {{"llama_fp8_tokens_per_s", fp8}, {"llama_fp8_over_bf16", fp8 / bf16}});
}

}  // namespace shard8::gpu_check
