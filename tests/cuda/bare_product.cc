#include "tests/cuda/bare_product.h"

#include <map>
#include <vector>

#include "device/cuda/cuda_device.h"
#include "tests/support/expect.h"

namespace shard8::testing {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;

void Succeed(cublasStatus_t status, Where where = Where::current()) {
  Expect(status == CUBLAS_STATUS_SUCCESS, where);
}

}  // namespace

BareProduct::BareProduct(Stream& stream, const BareShape& shape) : stream_(stream) {
  const auto allocate = [&](DType dtype, int64_t count) {
    return Must(stream.device().Allocate(dtype, count, Purpose::kWorkspace));
  };
  const auto describe = [&](int index, DType dtype, int64_t rows, int64_t cols, bool transposed) {
    const std::map<DType, cudaDataType> types = {{DType::kF32, CUDA_R_32F},
                                                 {DType::kBF16, CUDA_R_16BF},
                                                 {DType::kF16, CUDA_R_16F},
                                                 {DType::kE4M3, CUDA_R_8F_E4M3},
                                                 {DType::kE5M2, CUDA_R_8F_E5M2}};
    if (transposed) std::swap(rows, cols);
    matrices_[index] = allocate(dtype, rows * cols);
    Must(stream.Zero(matrices_[index].view()));
    Succeed(cublasLtMatrixLayoutCreate(&layouts_[index], types.at(dtype), rows, cols, rows));
  };
  describe(0, shape.a, shape.m, shape.k, shape.transpose_a);
  describe(1, shape.b, shape.k, shape.n, shape.transpose_b);
  describe(2, shape.out, shape.m, shape.n, false);
  workspace_ = allocate(DType::kU8, kWorkspaceBytes);
  scales_ = allocate(DType::kF32, 64);
  Must(stream.Upload(std::vector<float>(64, 1).data(), scales_.view()));

  Succeed(cublasLtCreate(&handle_));
  Succeed(cublasLtMatmulDescCreate(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    Succeed(cublasLtMatmulDescSetAttribute(operation_, attribute, static_cast<void*>(&value),
                                           sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, shape.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, shape.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (IsFp8(shape.a)) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales_.view().as<char>() + shape.scale_offset);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales_.view().data);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, shape.a_mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, shape.b_mode);
  }
  cublasLtMatmulPreference_t preference = nullptr;
  Succeed(cublasLtMatmulPreferenceCreate(&preference));
  Succeed(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                               &kWorkspaceBytes, sizeof(kWorkspaceBytes)));
  int found = 0;
  has_kernel_ = cublasLtMatmulAlgoGetHeuristic(handle_, operation_, layouts_[0], layouts_[1],
                                               layouts_[2], layouts_[2], preference, 1, &choice_,
                                               &found) == CUBLAS_STATUS_SUCCESS &&
                found == 1 && choice_.state == CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulPreferenceDestroy(preference);
}

BareProduct::~BareProduct() {
  for (cublasLtMatrixLayout_t layout : layouts_) cublasLtMatrixLayoutDestroy(layout);
  cublasLtMatmulDescDestroy(operation_);
  cublasLtDestroy(handle_);
}

bool BareProduct::Run() const {
  const float one = 1;
  const float zero = 0;
  return has_kernel_ &&
         cublasLtMatmul(handle_, operation_, &one, a().data, layouts_[0], b().data, layouts_[1],
                        &zero, out().data, layouts_[2], out().data, layouts_[2], &choice_.algo,
                        workspace_.view().data, kWorkspaceBytes,
                        cuda::NativeStream(stream_)) == CUBLAS_STATUS_SUCCESS;
}

}  // namespace shard8::testing
