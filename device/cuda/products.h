#ifndef SHARD8_DEVICE_CUDA_PRODUCTS_H_
#define SHARD8_DEVICE_CUDA_PRODUCTS_H_

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::cuda {

struct ProductArgs : MatmulArgs {
  // Optional, in device memory: what the sums are multiplied by, and what the addend is.
  const float* factors = nullptr;
};

// Not thread-safe. The device must be current.
//
// One stream's cuBLASLt handle and workspace, and the descriptors and algorithm of each kind of
// product that it has run.
class Products {
 public:
  static absl::StatusOr<std::unique_ptr<Products>> Create(Device& device, bool tunes);
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;
  ~Products();

  absl::Status Run(cudaStream_t stream, const ProductArgs& args);

 private:
  struct Plan;

  Products(Device& device, bool tunes);
  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const ProductArgs& args) const;
  // Runs the plan's first candidate.
  absl::Status Launch(cudaStream_t stream, const Plan& plan, const ProductArgs& args) const;
  // Keeps only the fastest candidate. It writes the product several times.
  absl::Status Tune(cudaStream_t stream, Plan& plan, const ProductArgs& args) const;

  Device& device_;
  const bool tunes_;
  cublasLtHandle_t handle_ = nullptr;
  Buffer workspace_;
  std::map<std::array<int64_t, 17>, std::unique_ptr<Plan>> plans_;
};

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_PRODUCTS_H_
