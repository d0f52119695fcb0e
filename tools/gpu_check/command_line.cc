#include "tools/gpu_check/command_line.h"

#include <cublasLt.h>
#include <nccl.h>

#include <cstdlib>
#include <exception>
#include <fstream>
#include <iostream>
#include <string>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/cuda/cuda_device.h"
#include "tests/support/expect.h"

ABSL_FLAG(bool, probe, false, "Only describe the GPUs and NVIDIA's libraries");
ABSL_FLAG(bool, large, false, "Only train the 7B Llama");
ABSL_FLAG(std::string, figures, "/dev/null", "A file for what is printed, as lines of JSON");

namespace shard8::gpu_check {
namespace {

constexpr int kNoUsableGpu = 77;

std::string CudaVersion(cudaError_t (*get)(int*)) {
  int version = 0;
  testing::Expect(get(&version) == cudaSuccess);
  return absl::StrFormat("%d.%d", version / 1000, version % 1000 / 10);
}

std::string LibraryVersion(size_t version) {
  return absl::StrFormat("%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

absl::Status Probe(const Report& report) {
  nlohmann::json gpus;
  ABSL_ASSIGN_OR_RETURN(const int count, cuda::CountDevices());
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    ABSL_ASSIGN_OR_RETURN(const auto device, cuda::CreateDevice({.ordinal = ordinal}));
    ABSL_ASSIGN_OR_RETURN(const int64_t free, cuda::FreeMemoryBytes(ordinal));
    gpus.push_back({{"name", device->description()}, {"free_mib", free >> 20}});
  }
  int nccl = 0;
  testing::Expect(ncclGetVersion(&nccl) == ncclSuccess);
  const nlohmann::json versions = {{"cuda_driver", CudaVersion(cudaDriverGetVersion)},
                                   {"cuda_runtime", CudaVersion(cudaRuntimeGetVersion)},
                                   {"cublaslt", LibraryVersion(cublasLtGetVersion())},
                                   {"nccl", LibraryVersion(nccl)}};
  report(absl::StrFormat("GPUs: %s\nVersions: %s", gpus.dump(), versions.dump()),
         {{"gpus", gpus}, {"versions", versions}});
  return absl::OkStatus();
}

}  // namespace

int Main(int argc, char** argv, const Sizes& sizes) try {
  absl::ParseCommandLine(argc, argv);
  std::ofstream file(absl::GetFlag(FLAGS_figures));
  if (!file) testing::Fail("cannot write " + absl::GetFlag(FLAGS_figures));
  // Each line is flushed, since the program may be stopped.
  const auto report = [&](const std::string& text, const nlohmann::json& figures) {
    std::cout << text << '\n' << std::flush;
    file << figures << '\n' << std::flush;
  };
  if (const absl::Status probed = Probe(report); !probed.ok()) {
    std::cerr << probed.message() << '\n';
    return absl::IsFailedPrecondition(probed) ? kNoUsableGpu : EXIT_FAILURE;
  }
  if (absl::GetFlag(FLAGS_probe)) return EXIT_SUCCESS;
  if (absl::GetFlag(FLAGS_large)) {
    return MeasureLargeLlama(sizes, report) ? EXIT_SUCCESS : kNoUsableGpu;
  }
  RunBenchmarks(sizes, report);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}

}  // namespace shard8::gpu_check
