// cuBLASLt: column-major products, computed from their descriptors.

#include <cublasLt.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda_sim/machine.h"
#include "tests/cuda_sim/tensor_cores.h"
#include "tests/support/reference.h"
#include "tests/support/scale_places.h"

namespace shard8::sim {
namespace {

// Any kind of descriptor. The vendor's handle types are cast to it.
struct Descriptor {
  uint64_t Get(int attribute, uint64_t otherwise = 0) const {
    const auto found = attributes.find(attribute);
    return found == attributes.end() ? otherwise : found->second;
  }

  std::map<int, uint64_t> attributes;
};

const Descriptor& Read(const void* handle) { return *static_cast<const Descriptor*>(handle); }

template <typename Handle>
cublasStatus_t Create(Handle* handle, std::map<int, uint64_t> attributes = {}) {
  *handle = reinterpret_cast<Handle>(new Descriptor{std::move(attributes)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Destroy(const void* handle) {
  delete &Read(handle);
  return CUBLAS_STATUS_SUCCESS;
}

// `sizes` lists the attributes that are simulated.
cublasStatus_t Set(void* handle, const std::map<int, size_t>& sizes, int attribute,
                   const void* value, size_t bytes) {
  if (!sizes.contains(attribute) || sizes.at(attribute) != bytes) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  std::memcpy(&(static_cast<Descriptor*>(handle)->attributes[attribute] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Operand {
  Operand(cublasLtMatrixLayout_t handle, bool transposed) {
    const std::map<uint64_t, DType> types = {{CUDA_R_32F, DType::kF32},
                                             {CUDA_R_16BF, DType::kBF16},
                                             {CUDA_R_16F, DType::kF16},
                                             {CUDA_R_8F_E4M3, DType::kE4M3},
                                             {CUDA_R_8F_E5M2, DType::kE5M2}};
    const Descriptor& layout = Read(handle);
    dtype = types.at(layout.Get(CUBLASLT_MATRIX_LAYOUT_TYPE));
    rows = layout.Get(CUBLASLT_MATRIX_LAYOUT_ROWS);
    cols = layout.Get(CUBLASLT_MATRIX_LAYOUT_COLS);
    col_step = leading = layout.Get(CUBLASLT_MATRIX_LAYOUT_LD);
    batch = layout.Get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1);
    batch_step = layout.Get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    valid = rows > 0 && cols > 0 && leading >= rows;
    bytes = (Index(batch - 1, rows - 1, cols - 1) + 1) * SizeOf(dtype);
    if (!transposed) return;
    std::swap(rows, cols);
    std::swap(row_step, col_step);
  }

  uint64_t Index(uint64_t item, uint64_t row, uint64_t col) const {
    return item * batch_step + row * row_step + col * col_step;
  }

  // Row-major.
  std::vector<float> Values(const void* data, uint64_t item) const {
    std::vector<float> values(rows * cols);
    const uint64_t size = SizeOf(dtype);
    for (uint64_t row = 0; row < rows; ++row) {
      for (uint64_t col = 0; col < cols; ++col) {
        uint32_t code = 0;
        std::memcpy(&code, static_cast<const char*>(data) + Index(item, row, col) * size, size);
        values[row * cols + col] = testing::Decode(dtype, code);
      }
    }
    return values;
  }

  bool Is16ByteStrided() const { return leading * SizeOf(dtype) % 16 == 0; }

  DType dtype;
  uint64_t rows, cols, leading, row_step = 1, col_step, batch, batch_step, bytes;
  bool valid;
};

// The scales of A or B, whose `lines` are what is not summed.
struct OperandScales {
  bool scalar() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F; }
  bool by_128() const {
    return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ||
           mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  }
  bool by_32() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0; }

  float At(int64_t line, int64_t term) const {
    if (!by_32()) return data[Place(line, term)];
    return testing::DecodeE8M0(
        reinterpret_cast<const uint8_t*>(data)[testing::Vector32Place(k, line, term)]);
  }

  int64_t Place(int64_t line, int64_t term) const {
    if (!by_128()) return scalar() ? 0 : line;
    return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
               ? testing::Vector128Place(lines, line, term)
               : testing::Block128Place(k, line, term);
  }

  uint64_t bytes() const {
    if (by_32()) return (lines + 127) / 128 * ((k + 127) / 128) * 512;  // Whole tiles.
    return (Place(lines - 1, k - 1) + 1) * sizeof(float);
  }

  const float* data;
  uint64_t mode;
  int64_t lines, k;
};

struct Product {
  Product(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a_layout,
          cublasLtMatrixLayout_t b_layout, cublasLtMatrixLayout_t c_layout,
          cublasLtMatrixLayout_t d_layout)
      : settings(Read(operation)),
        a(a_layout, settings.Get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T),
        b(b_layout, settings.Get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T),
        c(c_layout, false),
        d(d_layout, false) {}

  OperandScales ScalesOf(bool of_a) const {
    return {
        reinterpret_cast<const float*>(settings.Get(of_a ? CUBLASLT_MATMUL_DESC_A_SCALE_POINTER
                                                         : CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)),
        settings.Get(of_a ? CUBLASLT_MATMUL_DESC_A_SCALE_MODE : CUBLASLT_MATMUL_DESC_B_SCALE_MODE),
        static_cast<int64_t>(of_a ? d.rows : d.cols), static_cast<int64_t>(a.cols)};
  }

  bool HasScaleModes() const {
    const OperandScales of_a = ScalesOf(true), of_b = ScalesOf(false);
    if (of_a.scalar() && of_b.scalar()) return true;
    // Transformer Engine passes only whole blocks, so more is not relied on.
    if (major >= 10) return of_a.by_32() && of_b.by_32() && a.cols % 32 == 0;
    if (major != 9) return false;
    if (!of_a.by_128() || !of_b.by_128()) {
      return of_a.mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F && of_b.mode == of_a.mode;
    }
    return std::min(of_a.mode, of_b.mode) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F &&
           d.rows % 4 == 0 && d.cols % 4 == 0 && settings.Get(CUBLASLT_MATMUL_DESC_FAST_ACCUM) == 0;
  }

  bool HasFp8Layout() const {
    return major == 10 || major == 11 ||
           (settings.Get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T &&
            settings.Get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_N);
  }

  cublasStatus_t Check() const {
    if (!a.valid || !b.valid || !c.valid || !d.valid || a.cols != b.rows || a.rows != d.rows ||
        b.cols != d.cols || c.rows != d.rows || c.cols != d.cols || a.batch != d.batch ||
        b.batch != d.batch) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    bool supported = c.dtype == d.dtype && !IsFp8(c.dtype);
    if (IsFp8(a.dtype)) {
      supported = supported && IsFp8(b.dtype) && HasScaleModes() &&
                  (a.dtype == DType::kE4M3 || b.dtype == DType::kE4M3) && HasFp8Layout() &&
                  a.cols % 16 == 0 && a.Is16ByteStrided() && b.Is16ByteStrided() &&
                  d.Is16ByteStrided() && d.rows * SizeOf(d.dtype) % 16 == 0;
    } else {
      supported = supported && b.dtype == a.dtype &&
                  (d.dtype == a.dtype || d.dtype == DType::kF32) && ScalesOf(true).data == nullptr;
    }
    return supported ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  // Row-major, and with all scales but the scalar ones. cuBLASLt moves its partial sums to FP32 at
  // an interval that it does not document, so only scales by 128 do that here.
  std::vector<float> Sums(const std::vector<float>& a_values,
                          const std::vector<float>& b_values) const {
    const OperandScales of_a = ScalesOf(true), of_b = ScalesOf(false);
    const int64_t k = of_a.k;
    if (!IsFp8(a.dtype)) return testing::Product(a_values, b_values, k);
    static const bool kExact = std::getenv("SHARD8_SIM_EXACT_SUMS") != nullptr;
    const auto dot = kExact || major > 9 ? FullPrecisionDot : ReducedPrecisionDot;
    const std::vector<float> b_lines = testing::Transposed(b_values, k, of_b.lines);
    int64_t stretch = of_a.by_128() ? 128 : k;
    if (of_a.by_32()) stretch = 32;
    std::vector<float> sums(of_a.lines * of_b.lines);
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      const int64_t row = i / of_b.lines, col = i % of_b.lines;
      for (int64_t term = 0; term < k; term += stretch) {
        const float sum =
            dot(&a_values[row * k + term], &b_lines[col * k + term], std::min(stretch, k - term));
        sums[i] += of_a.scalar() ? sum : sum * of_a.At(row, term) * of_b.At(col, term);
      }
    }
    return sums;
  }

  void Run(float alpha, const void* a_data, const void* b_data, float beta, const void* c_data,
           void* d_data) const {
    for (const OperandScales& scales : {ScalesOf(true), ScalesOf(false)}) {
      if (scales.data != nullptr && scales.scalar()) alpha *= *scales.data;
    }
    for (uint64_t item = 0; item < d.batch; ++item) {
      const std::vector<float> sums = Sums(a.Values(a_data, item), b.Values(b_data, item));
      const auto addend = beta == 0 ? std::vector<float>(sums.size()) : c.Values(c_data, item);
      for (uint64_t i = 0; i < sums.size(); ++i) {
        const uint32_t code = testing::Encode(d.dtype, alpha * sums[i] + beta * addend[i]);
        std::memcpy(
            static_cast<char*>(d_data) + d.Index(item, i / d.cols, i % d.cols) * SizeOf(d.dtype),
            &code, SizeOf(d.dtype));
      }
    }
  }

  Descriptor settings;
  Operand a, b, c, d;
  int major = machine.capability.first;
};

bool Fits(const void* data, uint64_t bytes, uint64_t alignment) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0 && OnGpu(data, bytes, CurrentGpu());
}

// An algorithm remembers what it was promised: four alignments, and the workspace.
constexpr int kWorkspace = 4;

}  // namespace
}  // namespace shard8::sim

using namespace shard8::sim;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  Lock lock;
  WaitForNccl(lock, "cublasLtCreate");
  return Create(handle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return Destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return Destroy(handle);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  return Create(handle);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return Destroy(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  const bool simulated = compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F;
  return simulated ? Create(handle) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t leading) {
  return Create(handle, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                         {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                         {CUBLASLT_MATRIX_LAYOUT_COLS, cols},
                         {CUBLASLT_MATRIX_LAYOUT_LD, leading}});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return Set(handle,
             {{CUBLASLT_MATMUL_DESC_TRANSA, 4},
              {CUBLASLT_MATMUL_DESC_TRANSB, 4},
              {CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1},
              {CUBLASLT_MATMUL_DESC_POINTER_MODE, 4},
              {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, 4},
              {CUBLASLT_MATMUL_DESC_B_SCALE_MODE, 4},
              {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 8},
              {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 8}},
             attribute, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  return Set(
      handle,
      {{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4}, {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8}},
      attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return Set(handle,
             {{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
              {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4},
              {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4},
              {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 4},
              {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 4},
              {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 4}},
             attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  const Lock lock;
  const cublasStatus_t status = Product(operation, a, b, c, d).Check();
  results[0] = {.state = status};
  for (int i = 0; i < 4; ++i) {
    results[0].algo.data[i] =
        Read(preference).Get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 256);
  }
  results[0].algo.data[kWorkspace] = Read(preference).Get(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  // The real one has three ways to say that there is no kernel.
  const uint32_t way = status == CUBLAS_STATUS_NOT_SUPPORTED ? Random() % 3 : 0;
  *found = status == CUBLAS_STATUS_SUCCESS || way == 2 ? 1 : 0;
  if (status == CUBLAS_STATUS_SUCCESS && wanted >= 3) {
    // The second of three candidates is refused when it runs.
    *found = 3;
    results[1] = results[2] = results[0];
    results[1].algo.data[kWorkspace] += 1;
  }
  return way == 0 ? status : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  Lock lock;
  const Product product(operation, a_layout, b_layout, c_layout, d_layout);
  if (const cublasStatus_t status = product.Check(); status != CUBLAS_STATUS_SUCCESS) return status;
  const auto promised = [&](int index) {
    return std::max<uint64_t>(algorithm->data[index], IsFp8(product.a.dtype) ? 16 : 1);
  };
  bool fits = Fits(a, product.a.bytes, promised(0)) && Fits(b, product.b.bytes, promised(1)) &&
              Fits(c, product.c.bytes, promised(2)) && Fits(d, product.d.bytes, promised(3)) &&
              workspace_bytes >= algorithm->data[kWorkspace] &&
              Fits(workspace, workspace_bytes, 256);
  for (const OperandScales& scales : {product.ScalesOf(true), product.ScalesOf(false)}) {
    fits = fits && (scales.data == nullptr || Fits(scales.data, scales.bytes(), 16));
  }
  const bool factors_on_gpu =
      product.settings.Get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE;
  for (const void* factor : {alpha, beta}) fits = fits && Fits(factor, 4, 4) == factors_on_gpu;
  if (!fits) return CUBLAS_STATUS_NOT_SUPPORTED;
  LoadKernel(lock, "a product of shape " + std::to_string(product.d.rows) + " x " +
                       std::to_string(product.d.cols) + " x " + std::to_string(product.a.cols));
  const auto read = [=] {
    return std::pair(*static_cast<const float*>(alpha), *static_cast<const float*>(beta));
  };
  const auto on_host = factors_on_gpu ? std::nullopt : std::optional(read());
  const cudaError_t queued = EnqueueLaunch(stream, [=] {
    const auto [of_sums, of_addend] = on_host ? *on_host : read();
    product.Run(of_sums, a, b, of_addend, c, d);
    return true;
  });
  return queued == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
