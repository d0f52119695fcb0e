#ifndef SHARD8_TESTS_CUDA_ON_GPUS_H_
#define SHARD8_TESTS_CUDA_ON_GPUS_H_

#include <cuda_runtime_api.h>

#include <functional>
#include <future>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "tests/support/expect.h"

namespace shard8::testing {

// Runs `body` on a thread for each GPU, which is its current one. The test fails if any throws.
inline void OnGpus(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int gpu = 0; gpu < count; ++gpu) {
    threads.push_back(std::async(std::launch::async, [&, gpu] {
      Expect(cudaSetDevice(gpu) == cudaSuccess);
      body(gpu);
    }));
  }
  for (std::future<void>& thread : threads) CHECK_NOTHROW(thread.get());
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_CUDA_ON_GPUS_H_
