load("//config:defs.bzl", "if_cuda")
load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")

package(default_testonly = True)

# Link this in place of NVIDIA's libraries and the kernels that nvcc builds.
shard8_library(
    name = "gpu",
    target_compatible_with = if_cuda(["@platforms//:incompatible"]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":kernels",
        ":stand_ins",
    ],
)

# The same as a back end for Catch2's suites.
shard8_library(
    name = "cuda_sim",
    srcs = ["listener.cc"],
    kind = "tests",
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":gpu",
        "//tests/support:cuda_back_end",
        "//third_party:catch2",
    ],
    alwayslink = True,
)

shard8_library(
    name = "stand_ins",
    srcs = [
        "cublas_lt.cc",
        "cudnn.cc",
        "grid.cc",
        "machine.h",
        "memory.cc",
        "nccl.cc",
        "nccl_connections.cc",
        "nccl_connections.h",
        "nccl_operations.cc",
        "nccl_operations.h",
        "runtime.cc",
        "tensor_cores.cc",
        "tensor_cores.h",
    ],
    hdrs = [
        "device_code.h",
        "grid.h",
        "sim.h",
    ],
    kind = "kernels",
    deps = [
        "//models/cudnn:plan",
        "//tests/support:reference",
        "//third_party:cuda_headers",
        "//third_party:nccl_headers",
    ],
    alwayslink = True,
)

# The kernels' unchanged sources, compiled for the host.
shard8_library(
    name = "kernels",
    srcs = ["kernels.cc"],
    copts = [
        # `#pragma unroll` is for nvcc. GCC does not know it, and Clang cannot always obey it.
        "-Wno-unknown-pragmas",
        "-Wno-pass-failed",
        "-fno-strict-aliasing",
        # A GPU faults on a misaligned access, and x86 would not.
        "-fsanitize=alignment",
        "-fsanitize-trap=alignment",
    ],
    kind = "kernels",
    textual_hdrs = [
        "//comm/cuda:cuda_sources",
        "//device/cuda:decode_sources",
        "//examples:fused_cast_sources",
        "//fp8/cuda:cuda_sources",
        "//fsdp/cuda:cuda_sources",
        "//fsdp/optim/cuda:cuda_sources",
        "//models/cuda:cuda_sources",
        "//tests/cuda:own_kernels_sources",
    ],
    deps = [
        ":stand_ins",
        "//comm:kernels",
        "//device/cuda:kernel_support",
        "//device/cuda:unlinked",
        "//examples:fused_cast_header",
        "//fp8:kernels",
        "//fp8/cuda:tile_writer",
        "//fsdp:kernels",
        "//fsdp:optimizer_kernels",
        "//models:kernels",
    ],
    alwayslink = True,
)

suites(
    name = "simulator",
    sim_deps = ["//tools/train:cuda_ranks"],
    suites = [
        suite(
            name = "launch",
            srcs = ["launch_test.cc"],
            back_ends = ["sim"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "step",
            srcs = ["step_test.cc"],
            back_ends = ["sim"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "nccl",
            srcs = [
                "borrowed_test.cc",
                "nccl_test.cc",
                "processes.cc",
                "processes.h",
            ],
            back_ends = ["sim"],
        ),
        suite(
            name = "simulator",
            srcs = [
                "benchmarks_test.cc",
                "cudnn_test.cc",
                "offload_test.cc",
                "overlap_test.cc",
                "planted_faults_test.cc",
                "scale_modes_test.cc",
                "streams_test.cc",
                "tensor_cores_test.cc",
            ],
            back_ends = ["sim"],
        ),
    ],
    deps = [
        ":stand_ins",
        "//comm/nccl:unlinked",
        "//fsdp:streamer",
        "//tests/cuda:bare_product",
        "//tests/cuda:contracts",
        "//tests/cuda:on_gpus",
        "//tests/fp8:probes",
        "//tests/fsdp:toy",
        "//tests/train:run",
        "//tools/gpu_check:benchmarks",
    ],
)
