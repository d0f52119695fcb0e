// cuBLASLt is column-major, so it sees each of our matrices transposed. It is asked for
// out^T = b^T x a^T: its A is our `b`, and its B is our `a`.

#include "device/cuda/products.h"

#include <limits>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/cuda/check.h"
#include "device/scratch.h"

namespace shard8::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = kCublasWorkspaceBytes;
constexpr size_t kMaxPlans = 4096;  // Against shapes that never repeat.
constexpr int kTunedCandidates = 8;
constexpr int kTimedRuns = 3;

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

absl::Status Check(cublasStatus_t result) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("cuBLASLt: %s", cublasLtGetStatusString(result)));
}

template <typename Setter, typename Handle, typename Attribute, typename Value>
absl::Status Set(Setter setter, const Handle& handle, Attribute attribute, Value value) {
  return Check(setter(handle.get(), attribute, static_cast<const void*>(&value), sizeof(value)));
}

cudaDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kE4M3:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
    default:
      return CUDA_R_32F;
  }
}

int32_t ModeOf(Scales scales) {
  switch (scales.mode) {
    case ScaleMode::kRow:
      return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    case ScaleMode::kVector128:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case ScaleMode::kBlock128:
      return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    case ScaleMode::kVector32:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    case ScaleMode::kVector16:  // Always emulated.
    case ScaleMode::kTensor:
      break;
  }
  return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
}

// The largest power of two, up to 256, that divides the address of every row.
uint32_t AlignmentOf(View view, int64_t cols) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(view.data) | (cols * SizeOf(view.dtype)) | 256;
  return bits & -bits;
}

View AddendOrOut(const MatmulArgs& args) { return args.addend.empty() ? args.out : args.addend; }

absl::Status Describe(Owned<cublasLtMatrixLayout_t>& layout, const Matrix& matrix, int64_t batch) {
  cublasLtMatrixLayout_t raw = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatrixLayoutCreate(&raw, TypeOf(matrix.view.dtype),
                                                        matrix.cols, matrix.rows, matrix.cols)));
  layout.reset(raw);
  if (batch == 1) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Set(cublasLtMatrixLayoutSetAttribute, layout,
                           CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch)));
  return Set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
             matrix.rows * matrix.cols);
}

absl::Status SetScales(const Owned<cublasLtMatmulDesc_t>& operation, const MatmulArgs& args) {
  if (args.a_scale.data == nullptr) return absl::OkStatus();
  const auto set = cublasLtMatmulDescSetAttribute;
  ABSL_RETURN_IF_ERROR(
      Set(set, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.b_scale.data));
  return Set(set, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.a_scale.data);
}

absl::Status Describe(Owned<cublasLtMatmulDesc_t>& operation, const ProductArgs& args) {
  cublasLtMatmulDesc_t raw = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulDescCreate(&raw, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  operation.reset(raw);
  const auto set = cublasLtMatmulDescSetAttribute;
  const auto mode = [](const Matrix& matrix) -> int32_t {
    return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  ABSL_RETURN_IF_ERROR(Set(set, operation, CUBLASLT_MATMUL_DESC_TRANSA, mode(args.b)));
  ABSL_RETURN_IF_ERROR(Set(set, operation, CUBLASLT_MATMUL_DESC_TRANSB, mode(args.a)));
  if (args.fast_accumulation && IsFp8(args.a.view.dtype)) {
    ABSL_RETURN_IF_ERROR(Set(set, operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1}));
  }
  if (args.factors != nullptr) {
    ABSL_RETURN_IF_ERROR(Set(set, operation, CUBLASLT_MATMUL_DESC_POINTER_MODE,
                             int32_t{CUBLASLT_POINTER_MODE_DEVICE}));
  }
  if (args.a_scale.mode != ScaleMode::kTensor) {
    ABSL_RETURN_IF_ERROR(
        Set(set, operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, ModeOf(args.b_scale)));
    ABSL_RETURN_IF_ERROR(
        Set(set, operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, ModeOf(args.a_scale)));
  }
  return SetScales(operation, args);
}

absl::Status Describe(Owned<cublasLtMatmulPreference_t>& preference, const MatmulArgs& args) {
  cublasLtMatmulPreference_t raw = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceCreate(&raw)));
  preference.reset(raw);
  const auto set = cublasLtMatmulPreferenceSetAttribute;
  ABSL_RETURN_IF_ERROR(
      Set(set, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
  const std::array<std::pair<cublasLtMatmulPreferenceAttributes_t, uint32_t>, 4> settings = {{
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(args.b.view, args.b.cols)},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(args.a.view, args.a.cols)},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(AddendOrOut(args), args.n())},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(args.out, args.n())},
  }};
  for (const auto& [attribute, value] : settings) {
    ABSL_RETURN_IF_ERROR(Set(set, preference, attribute, value));
  }
  return absl::OkStatus();
}

}  // namespace

struct Products::Plan {
  Owned<cublasLtMatmulDesc_t> operation = {nullptr, cublasLtMatmulDescDestroy};
  Owned<cublasLtMatrixLayout_t> a = {nullptr, cublasLtMatrixLayoutDestroy};
  Owned<cublasLtMatrixLayout_t> b = {nullptr, cublasLtMatrixLayoutDestroy};
  Owned<cublasLtMatrixLayout_t> out = {nullptr, cublasLtMatrixLayoutDestroy};
  std::vector<cublasLtMatmulHeuristicResult_t> candidates;  // The best first.
};

Products::Products(Device& device, bool tunes) : device_(device), tunes_(tunes) {}

Products::~Products() {
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

absl::StatusOr<std::unique_ptr<Products>> Products::Create(Device& device, bool tunes) {
  std::unique_ptr<Products> products(new Products(device, tunes));
  ABSL_RETURN_IF_ERROR(Check(cublasLtCreate(&products->handle_)));
  ABSL_ASSIGN_OR_RETURN(products->workspace_,
                        device.Allocate(DType::kU8, kWorkspaceBytes, Purpose::kWorkspace));
  return products;
}

absl::StatusOr<std::unique_ptr<Products::Plan>> Products::MakePlan(const ProductArgs& args) const {
  if (args.batch > std::numeric_limits<int32_t>::max()) {
    return absl::InvalidArgumentError("cuBLASLt takes batches of less than 2^31 products");
  }
  auto plan = std::make_unique<Plan>();
  Owned<cublasLtMatmulPreference_t> preference = {nullptr, cublasLtMatmulPreferenceDestroy};
  ABSL_RETURN_IF_ERROR(Describe(plan->operation, args));
  ABSL_RETURN_IF_ERROR(Describe(plan->a, args.a, args.batch));
  ABSL_RETURN_IF_ERROR(Describe(plan->b, args.b, args.batch));
  ABSL_RETURN_IF_ERROR(Describe(plan->out, {args.out, args.m(), args.n()}, args.batch));
  ABSL_RETURN_IF_ERROR(Describe(preference, args));

  // The other ways to split a sum round its parts to the output's type, so they are a last resort.
  for (const uint32_t schemes :
       {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_MASK}) {
    ABSL_RETURN_IF_ERROR(Set(cublasLtMatmulPreferenceSetAttribute, preference,
                             CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes));
    const int wanted = tunes_ ? kTunedCandidates : 1;
    plan->candidates.resize(wanted);
    int found = 0;
    const cublasStatus_t result = cublasLtMatmulAlgoGetHeuristic(
        handle_, plan->operation.get(), plan->b.get(), plan->a.get(), plan->out.get(),
        plan->out.get(), preference.get(), wanted, plan->candidates.data(), &found);
    if (result == CUBLAS_STATUS_NOT_SUPPORTED) continue;
    ABSL_RETURN_IF_ERROR(Check(result));
    plan->candidates.resize(found);
    std::erase_if(plan->candidates,
                  [](const auto& candidate) { return candidate.state != CUBLAS_STATUS_SUCCESS; });
    if (!plan->candidates.empty()) return plan;
  }
  return absl::UnimplementedError(
      absl::StrFormat("cuBLASLt has no kernel on this GPU for %s [%d, %d] x %s [%d, %d] into %s",
                      Name(args.a.view.dtype), args.m(), args.k(), Name(args.b.view.dtype),
                      args.k(), args.n(), Name(args.out.dtype)));
}

absl::Status Products::Run(cudaStream_t stream, const ProductArgs& args) {
  const View addend = AddendOrOut(args);
  const auto code = [](auto value) { return static_cast<int64_t>(value); };
  const std::array<int64_t, 17> key = {args.m(),
                                       args.n(),
                                       args.k(),
                                       args.batch,
                                       code(args.a.view.dtype),
                                       code(args.b.view.dtype),
                                       code(args.out.dtype),
                                       code(args.a.transposed),
                                       code(args.b.transposed),
                                       code(args.fast_accumulation),
                                       code(args.factors != nullptr),
                                       code(args.a_scale.mode),
                                       code(args.b_scale.mode),
                                       AlignmentOf(args.a.view, args.a.cols),
                                       AlignmentOf(args.b.view, args.b.cols),
                                       AlignmentOf(addend, args.n()),
                                       AlignmentOf(args.out, args.n())};
  auto entry = plans_.find(key);
  if (entry == plans_.end()) {
    ABSL_ASSIGN_OR_RETURN(auto plan, MakePlan(args));
    if (plans_.size() == kMaxPlans) plans_.clear();
    entry = plans_.emplace(key, std::move(plan)).first;
  }
  Plan& plan = *entry->second;
  ABSL_RETURN_IF_ERROR(SetScales(plan.operation, args));
  if (plan.candidates.size() > 1 && !Overlap(args.addend, args.out)) {
    ABSL_RETURN_IF_ERROR(Tune(stream, plan, args));
  }
  return Launch(stream, plan, args);
}

absl::Status Products::Tune(cudaStream_t stream, Plan& plan, const ProductArgs& args) const {
  ABSL_ASSIGN_OR_RETURN(const auto start, device_.CreateTimedEvent());
  ABSL_ASSIGN_OR_RETURN(const auto end, device_.CreateTimedEvent());
  const auto record = [&](const Event& event) {
    return Check(cudaEventRecord(NativeEvent(event), stream), "cudaEventRecord");
  };
  auto fastest = plan.candidates.front();
  absl::Duration least = absl::InfiniteDuration();
  for (const auto& candidate : std::exchange(plan.candidates, {})) {
    plan.candidates = {candidate};
    // The first run loads the kernel, and shows whether it takes these operands.
    if (!Launch(stream, plan, args).ok()) continue;
    ABSL_RETURN_IF_ERROR(record(*start));
    for (int run = 0; run < kTimedRuns; ++run) ABSL_RETURN_IF_ERROR(Launch(stream, plan, args));
    ABSL_RETURN_IF_ERROR(record(*end));
    ABSL_ASSIGN_OR_RETURN(const absl::Duration time, device_.TimeBetween(*start, *end));
    if (time >= least) continue;
    least = time;
    fastest = candidate;
  }
  plan.candidates = {fastest};
  return absl::OkStatus();
}

absl::Status Products::Launch(cudaStream_t stream, const Plan& plan,
                              const ProductArgs& args) const {
  const std::array<float, 2> on_host = {1, args.addend.empty() ? 0.0F : 1.0F};
  const float* factors = args.factors == nullptr ? on_host.data() : args.factors;
  return Check(cublasLtMatmul(handle_, plan.operation.get(), factors, args.b.view.data,
                              plan.b.get(), args.a.view.data, plan.a.get(), factors + 1,
                              AddendOrOut(args).data, plan.out.get(), args.out.data, plan.out.get(),
                              &plan.candidates.front().algo, workspace_.view().data,
                              kWorkspaceBytes, stream));
}

}  // namespace shard8::cuda
