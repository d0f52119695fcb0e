load("//config:defs.bzl", "NEEDS_CUDA")
load("//config:rules.bzl", "shard8_library")
load("//third_party:cuda.bzl", "cuda_kernels")

shard8_library(
    name = "cuda",
    hdrs = ["cuda_device.h"],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":decode",
        ":unlinked",
        "//third_party:cuda",
    ],
)

# Without NVIDIA's libraries, so that tests can link stand-ins.
shard8_library(
    name = "unlinked",
    srcs = [
        "cuda_device.cc",
        "decode.h",
        "memory_pool.cc",
        "memory_pool.h",
        "products.cc",
        "products.h",
    ],
    hdrs = ["cuda_device.h"],
    linkopts = ["-ldl"],  # NVTX loads a profiler when there is one.
    visibility = ["//:__subpackages__"],
    deps = [
        ":attachment",
        ":kernel_support",
        "//device",
        "//device:arena",
        "//third_party:absl",
        "//third_party:cuda_headers",
    ],
)

shard8_library(
    name = "attachment",
    hdrs = ["attachment.h"],
    visibility = ["//comm/nccl:__pkg__"],
    deps = ["//device"],
)

cuda_kernels(
    name = "decode",
    srcs = [
        "decode.cu",
        "decode.h",
    ],
    deps = [],
)

shard8_library(
    name = "kernel_support",
    hdrs = [
        "check.h",
        "kernel_support.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//device:arena",
        "//third_party:absl",
        "//third_party:cuda_headers",
    ],
)
