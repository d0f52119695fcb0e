// Runs the benchmarks. With any argument, only says whether there is a GPU to run them on.

#include <cstdlib>
#include <exception>
#include <iostream>

#include "device/cuda/cuda_device.h"
#include "tools/gpu_check/benchmarks.h"

int main(int argc, char** /*argv*/) try {
  if (const auto device = shard8::cuda::CreateDevice(); !device.ok()) {
    std::cerr << device.status().message() << '\n';
    return EXIT_FAILURE;
  }
  if (argc == 1) shard8::gpu_check::RunBenchmarks({}, std::cout);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
