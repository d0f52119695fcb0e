#ifndef SHARD8_TESTS_CUDA_BARE_PRODUCT_H_
#define SHARD8_TESTS_CUDA_BARE_PRODUCT_H_

#include <cublasLt.h>

#include <array>
#include <cstdint>

#include "device/device.h"

namespace shard8::testing {

// In cuBLASLt's own terms. The defaults are a product that it accepts.
struct BareShape {
  DType a = DType::kE4M3;
  DType b = DType::kE4M3;
  DType out = DType::kF32;
  bool transpose_a = true;
  bool transpose_b = false;
  int64_t m = 16;
  int64_t n = 16;
  int64_t k = 16;
  int scale_offset = 0;  // Bytes past an aligned address.
  int32_t a_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  int32_t b_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
};

// A call of cuBLASLt with none of shard8's checks or caches, on matrices that start as zeros.
class BareProduct {
 public:
  BareProduct(Stream& stream, const BareShape& shape);
  BareProduct(const BareProduct&) = delete;
  BareProduct& operator=(const BareProduct&) = delete;
  ~BareProduct();

  View a() const { return matrices_[0].view(); }
  View b() const { return matrices_[1].view(); }
  View out() const { return matrices_[2].view(); }

  // Queues the product. Returns false if cuBLASLt refuses it, in any of its ways.
  bool Run() const;

 private:
  Stream& stream_;
  std::array<Buffer, 3> matrices_;
  Buffer scales_, workspace_;
  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDesc_t operation_ = nullptr;
  std::array<cublasLtMatrixLayout_t, 3> layouts_ = {};
  cublasLtMatmulHeuristicResult_t choice_ = {};
  bool has_kernel_ = false;
};

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_CUDA_BARE_PRODUCT_H_
