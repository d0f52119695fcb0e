#include "device/cpu/amx.h"

#include <array>
#include <map>
#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "device/scratch.h"
#include "oneapi/dnnl/dnnl.hpp"

// Given no thread pool, this build stays on the calling thread. Others would start their own.
static_assert(DNNL_CPU_RUNTIME == DNNL_RUNTIME_THREADPOOL,
              "shard8 needs a oneDNN that is built with ONEDNN_CPU_RUNTIME=THREADPOOL");

#include "oneapi/dnnl/dnnl_threadpool.h"

namespace shard8::cpu {
namespace {

using dnnl::memory;

// The code for one size of product, with arguments for one thread to fill in.
class Kernel {
 public:
  Kernel(const dnnl::engine& engine, const PairProduct& product) {
    const auto bf16 = memory::data_type::bf16;
    const int64_t terms = 2 * product.words;
    const memory::desc a({product.rows, terms}, bf16, {2 * GemmScratch::kStripStride, 1});
    const memory::desc b({terms, product.cols}, bf16, memory::format_tag::BA16a64b2a);
    const memory::desc sums({product.rows, product.cols}, memory::data_type::f32,
                            memory::format_tag::ab);
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    // Or oneDNN would plan for all cores, and might cut the sums among them.
    dnnl_threadpool_interop_set_max_concurrency(1);
    const dnnl::matmul::primitive_desc plan(engine, a, b, sums, attributes);
    if (absl::StartsWith(plan.impl_info_str(), "ref")) {  // Thousands of times slower.
      throw dnnl::error(dnnl_unimplemented, "this version has only scalar code for the product");
    }
    matmul_ = dnnl::matmul(plan);
    arguments_ = {{DNNL_ARG_SRC, {a, engine, nullptr}},
                  {DNNL_ARG_WEIGHTS, {b, engine, nullptr}},
                  {DNNL_ARG_DST, {sums, engine, nullptr}},
                  {DNNL_ARG_SCRATCHPAD, {plan.scratchpad_desc(), engine}}};
  }

  void Run(dnnl::stream& stream, const PairProduct& product) {
    arguments_[DNNL_ARG_SRC].set_data_handle(const_cast<void*>(product.a));
    arguments_[DNNL_ARG_WEIGHTS].set_data_handle(const_cast<void*>(product.b));
    arguments_[DNNL_ARG_DST].set_data_handle(product.sums);
    matmul_.execute(stream, arguments_);
    stream.wait();
  }

 private:
  dnnl::matmul matmul_;
  std::unordered_map<int, memory> arguments_;
};

absl::Status MultiplyOnAmx(const PairProduct& product) try {
  thread_local const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  thread_local dnnl::stream stream(kEngine);
  // The sizes are rounded up and bounded, so there are at most 256 of these.
  thread_local std::map<std::array<int64_t, 3>, Kernel> kernels;
  kernels.try_emplace({product.rows, product.cols, product.words}, kEngine, product)
      .first->second.Run(stream, product);
  return absl::OkStatus();
} catch (const dnnl::error& error) {
  return absl::InternalError(
      absl::StrCat("oneDNN: ", error.what(), "; SHARD8_MAX_CPU_ISA=avx512 trains without oneDNN"));
}

}  // namespace

PairMultiplier FindAmx() {
  // A set has the bits of all those that it extends.
  constexpr auto kAmx = dnnl_cpu_isa_avx512_core_amx;
  return (dnnl_get_effective_cpu_isa() & kAmx) == kAmx ? MultiplyOnAmx : nullptr;
}

}  // namespace shard8::cpu
