#include "device/cpu/gemm.h"

#include <functional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/cpu/convert.h"
#include "oneapi/dnnl/dnnl.h"
#include "oneapi/dnnl/dnnl_debug.h"
#include "oneapi/dnnl/dnnl_threadpool.h"
#include "oneapi/dnnl/dnnl_threadpool_iface.hpp"

namespace shard8::cpu {
namespace {

class DnnlThreads final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  explicit DnnlThreads(Workers& workers) : workers_(workers) {}

  int get_num_threads() const override { return workers_.size(); }
  bool get_in_parallel() const override { return in_parallel_; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}

  void parallel_for(int parts, const std::function<void(int, int)>& work) override {
    in_parallel_ = true;
    workers_.Run(parts, [&](int part) { work(part, parts); });
    in_parallel_ = false;
  }

 private:
  Workers& workers_;
  bool in_parallel_ = false;
};

// How many floats of scratch `count` elements of this type need to become FP32.
int64_t WideningSpace(DType dtype, int64_t count) {
  return dtype == DType::kF32 ? 0 : RoundUp(count, kAlignment / sizeof(float));
}

// One scale for each operand multiplies the sums, as on a GPU. Other scales multiply the operands.
bool ScalesSums(const MatmulArgs& args) {
  return args.a_scale.mode == ScaleMode::kTensor && !args.emulate;
}

float Alpha(const MatmulArgs& args) {
  if (args.a_scale.data == nullptr || !ScalesSums(args)) return 1;
  return *static_cast<const float*>(args.a_scale.data) *
         *static_cast<const float*>(args.b_scale.data);
}

Gemm::Operand Widened(Workers& workers, const MatmulArgs& args, const Matrix& matrix, Scales scales,
                      int64_t index, float* space) {
  const int64_t count = matrix.rows * matrix.cols;
  const View view = matrix.view.Slice(index * count, count);
  if (view.dtype == DType::kF32) return {view.as<float>(), matrix.cols, matrix.transposed};
  if (scales.data == nullptr || ScalesSums(args)) {
    workers.For(count, kGrain, [&](Range range) {
      Widen(view.Slice(range.begin, range.size()), space + range.begin);
    });
  } else {
    workers.ForRows(matrix.rows, matrix.cols, [&](Range rows) {
      WidenScaled(matrix, scales, args.emulate, rows.begin, rows.end, space);
    });
  }
  return {space, matrix.cols, matrix.transposed};
}

}  // namespace

absl::Status RunGemm(const Gemm& gemm, Workers* workers) {
  const char a_mode = gemm.a.transposed ? 'T' : 'N';
  const char b_mode = gemm.b.transposed ? 'T' : 'N';
  dnnl_status_t status = dnnl_success;
  if (workers == nullptr || workers->size() == 1) {
    status =
        dnnl_sgemm(a_mode, b_mode, gemm.m, gemm.n, gemm.k, gemm.alpha, gemm.a.data, gemm.a.stride,
                   gemm.b.data, gemm.b.stride, gemm.beta, gemm.out, gemm.out_stride);
  } else {
    DnnlThreads threads(*workers);
    status = dnnl_threadpool_interop_sgemm(a_mode, b_mode, gemm.m, gemm.n, gemm.k, gemm.alpha,
                                           gemm.a.data, gemm.a.stride, gemm.b.data, gemm.b.stride,
                                           gemm.beta, gemm.out, gemm.out_stride, &threads);
  }
  if (status == dnnl_success) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("oneDNN's product failed: ", dnnl_status2str(status)));
}

absl::Status RunMatmul(Stream& stream, const MatmulArgs& args) {
  Workers& workers = Workers::Of(stream);
  const int64_t out_count = args.m() * args.n();
  const int64_t a_space = WideningSpace(args.a.view.dtype, args.m() * args.k());
  const int64_t b_space = WideningSpace(args.b.view.dtype, args.k() * args.n());
  const int64_t out_space = WideningSpace(args.out.dtype, out_count);
  ABSL_ASSIGN_OR_RETURN(const View scratch,
                        stream.Scratch(DType::kF32, a_space + b_space + out_space));
  float* const space = scratch.as<float>();

  for (int64_t index = 0; index < args.batch; ++index) {
    const View out = args.out.Slice(index * out_count, out_count);
    const bool add = !args.addend.empty();
    const View addend = add ? args.addend.Slice(index * out_count, out_count) : View{};
    const bool direct = out.dtype == DType::kF32;
    if (direct && add) {
      ABSL_RETURN_IF_ERROR(stream.Copy(addend, out));
    }
    const Gemm gemm = {.m = args.m(),
                       .n = args.n(),
                       .k = args.k(),
                       .a = Widened(workers, args, args.a, args.a_scale, index, space),
                       .b = Widened(workers, args, args.b, args.b_scale, index, space + a_space),
                       .out = direct ? out.as<float>() : space + a_space + b_space,
                       .out_stride = args.n(),
                       .alpha = Alpha(args),
                       .beta = direct && add ? 1.0F : 0.0F};
    ABSL_RETURN_IF_ERROR(RunGemm(gemm, &workers));
    if (direct) continue;
    workers.For(out_count, kGrain, [&](Range range) {
      Narrow(gemm.out + range.begin, add ? addend.Slice(range.begin, range.size()) : View{},
             out.Slice(range.begin, range.size()));
    });
  }
  return absl::OkStatus();
}

}  // namespace shard8::cpu
