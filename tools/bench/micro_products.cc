// The matrix products of a linear layer: by `Stream::Matmul`, and by oneDNN alone.

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/cpu/cpu_device.h"
#include "models/llama_config.h"
#include "oneapi/dnnl/dnnl.hpp"
#include "oneapi/dnnl/dnnl_threadpool.h"
#include "tools/bench/micro.h"

namespace shard8::bench {
namespace {

// [m, k] x [k, n], with the operands stored as a layer of wide floats has them.
struct Product {
  std::string_view name;
  int64_t m;
  int64_t n;
  int64_t k;
  bool a_transposed = false;
  bool b_transposed = false;
  DType a_fp8 = DType::kE5M2;
  bool fp32_out = false;

  double flops() const { return 2.0 * static_cast<double>(m * n * k); }
};

std::vector<Product> ProductsOf(int64_t tokens, int64_t in, int64_t out) {
  return {{"forward", tokens, out, in, false, true, DType::kE4M3},
          {"input_gradient", tokens, in, out},
          {"weight_gradient", out, in, tokens, true, false, DType::kE5M2, true}};
}

// Google Benchmark adds up the threads' counters, unless told to average them.
void ReportFlops(benchmark::State& state, double per_iteration) {
  state.counters["flops_per_core"] = benchmark::Counter(
      per_iteration * static_cast<double>(state.iterations()), benchmark::Counter::kAvgThreadsRate);
}

struct ProductViews {
  View a, b, out;
};

using Multiply = std::function<absl::Status()>;

// Prepares a product.
using Implementation = Multiply (*)(const Product&, const ProductViews&, Stream&);

Multiply BySgemm(const Product& p, const ProductViews& views, Stream& /*stream*/) {
  return [=] {
    // Given no thread pool, it stays on the calling thread.
    const dnnl_status_t result =
        dnnl_sgemm(p.a_transposed ? 'T' : 'N', p.b_transposed ? 'T' : 'N', p.m, p.n, p.k, 1,
                   views.a.as<float>(), p.a_transposed ? p.m : p.k, views.b.as<float>(),
                   p.b_transposed ? p.k : p.n, 0, views.out.as<float>(), p.n);
    return result == dnnl_success ? absl::OkStatus() : absl::InternalError("oneDNN's sgemm failed");
  };
}

// Without BF16 instructions, this build of oneDNN has only its scalar reference.
bool OneDnnHasBf16() {
  constexpr auto kBf16 = dnnl_cpu_isa_avx512_core_bf16;
  return (dnnl_get_effective_cpu_isa() & kBf16) == kBf16;
}

Multiply ByOneDnnInBf16(const Product& p, const ProductViews& views, Stream& /*stream*/) {
  using dnnl::memory;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto wrap = [&](View view, int64_t rows, int64_t cols, bool transposed) {
    return memory({{rows, cols},
                   view.dtype == DType::kF32 ? memory::data_type::f32 : memory::data_type::bf16,
                   transposed ? memory::format_tag::ba : memory::format_tag::ab},
                  engine, view.data);
  };
  const memory a = wrap(views.a, p.m, p.k, p.a_transposed);
  const memory b = wrap(views.b, p.k, p.n, p.b_transposed);
  const memory out = wrap(views.out, p.m, p.n, false);
  dnnl_threadpool_interop_set_max_concurrency(1);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::matmul::primitive_desc plan(engine, a.get_desc(), b.get_desc(), out.get_desc(),
                                          attributes);
  return [=, matmul = dnnl::matmul(plan), stream = dnnl::stream(engine),
          scratch = memory(plan.scratchpad_desc(), engine)] {
    matmul.execute(stream, {{DNNL_ARG_SRC, a},
                            {DNNL_ARG_WEIGHTS, b},
                            {DNNL_ARG_DST, out},
                            {DNNL_ARG_SCRATCHPAD, scratch}});
    return absl::OkStatus();
  };
}

Matrix Operand(View view, int64_t rows, int64_t cols, bool transposed) {
  return transposed ? Matrix{view, cols, rows, true} : Matrix{view, rows, cols};
}

Multiply ByShard8(const Product& p, const ProductViews& views, Stream& stream) {
  alignas(16) static constexpr float kScale = 1.0F / 64;
  const bool fp8 = IsFp8(views.a.dtype);
  const Scales scales = {fp8 ? &kScale : nullptr};
  // FP8 tensors carry their transposes, so all three products have one form.
  const MatmulArgs args = {.a = Operand(views.a, p.m, p.k, !fp8 && p.a_transposed),
                           .b = Operand(views.b, p.k, p.n, fp8 || p.b_transposed),
                           .out = views.out,
                           .a_scale = scales,
                           .b_scale = scales};
  return [args, &stream] { return stream.Matmul(args); };
}

absl::Status Time(benchmark::State& state, absl::Span<const Product> products, DType dtype,
                  Implementation implementation) {
  ABSL_ASSIGN_OR_RETURN(const auto device, cpu::CreateDevice());
  ABSL_ASSIGN_OR_RETURN(const auto stream, device->CreateStream());
  std::vector<Buffer> buffers;
  std::vector<Multiply> all;
  double flops = 0;
  for (const Product& p : products) {
    const DType out = p.fp32_out || dtype == DType::kF32 ? DType::kF32 : DType::kBF16;
    for (const auto& [type, count] : {std::pair(IsFp8(dtype) ? p.a_fp8 : dtype, p.m * p.k),
                                      {dtype, p.k * p.n},
                                      {out, p.m * p.n}}) {
      ABSL_ASSIGN_OR_RETURN(buffers.emplace_back(), RandomBuffer(*device, type, count));
    }
    const auto own = absl::MakeSpan(buffers).last(3);
    all.push_back(implementation(p, {own[0].view(), own[1].view(), own[2].view()}, *stream));
    ABSL_RETURN_IF_ERROR(all.back()());  // The first call generates code or allocates.
    flops += p.flops();
  }
  while (state.KeepRunning()) {
    for (const Multiply& multiply : all) ABSL_RETURN_IF_ERROR(multiply());
  }
  ReportFlops(state, flops);
  return absl::OkStatus();
}

benchmark::Benchmark* RegisterTime(const std::string& name, std::vector<Product> products,
                                   DType dtype, Implementation implementation) {
  return Register(name, [=, products = std::move(products)](benchmark::State& state) {
    return Time(state, products, dtype, implementation);
  });
}

void RegisterLayer(const std::string& layer, int64_t tokens, int64_t in, int64_t out) {
  for (const Product& product : ProductsOf(tokens, in, out)) {
    const std::string stem = absl::StrCat("product/", layer, "/", product.name, "/");
    RegisterTime(stem + "sgemm", {product}, DType::kF32, BySgemm);
    if (OneDnnHasBf16()) {
      RegisterTime(stem + "onednn_bf16", {product}, DType::kBF16, ByOneDnnInBf16);
    }
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kE4M3}) {
      RegisterTime(absl::StrCat(stem, IsFp8(dtype) ? "fp8" : Name(dtype)), {product}, dtype,
                   ByShard8);
    }
  }
}

}  // namespace

// Two cores at once, as the workloads run, on a layer that is large enough for each one's best.
void RegisterCeiling() {
  const std::vector<Product> layer = ProductsOf(1024, 768, 2048);
  RegisterTime("ceiling/sgemm", layer, DType::kF32, BySgemm)->Threads(2);
  RegisterTime("ceiling/bf16", layer, DType::kBF16, ByShard8)->Threads(2);
  if (OneDnnHasBf16()) {
    RegisterTime("ceiling/onednn_bf16", layer, DType::kBF16, ByOneDnnInBf16)->Threads(2);
  }
}

void RegisterProducts() {
  for (const auto& [model, tokens] : {std::pair{"tiny", 1024}, {"small", 1024}, {"wide", 128}}) {
    const auto config = models::NamedConfig(model).value_or(models::LlamaConfig());
    const int64_t hidden = config.hidden_size;
    const std::string stem = absl::StrCat(model, "/");
    RegisterLayer(stem + "query", tokens, hidden, config.query_size());
    RegisterLayer(stem + "key", tokens, hidden, config.key_size());
    RegisterLayer(stem + "up", tokens, hidden, config.intermediate_size);
    RegisterLayer(stem + "down", tokens, config.intermediate_size, hidden);
  }
}

}  // namespace shard8::bench
