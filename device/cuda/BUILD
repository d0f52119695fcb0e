load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "NEEDS_CUDA_CONFIG")

cc_library(
    name = "cuda",
    hdrs = ["cuda_device.h"],
    target_compatible_with = NEEDS_CUDA_CONFIG,
    visibility = ["//visibility:public"],
    deps = [
        ":unlinked",
        "//third_party:cublasLt",
        "//third_party:cudart",
    ],
)

# Without NVIDIA's libraries, so that tests can link stand-ins.
cc_library(
    name = "unlinked",
    srcs = [
        "cuda_device.cc",
        "memory_pool.cc",
        "memory_pool.h",
        "products.cc",
        "products.h",
    ],
    hdrs = ["cuda_device.h"],
    visibility = ["//:__subpackages__"],
    deps = [
        ":kernel_support",
        "//device",
        "//third_party:absl",
        "//third_party:cuda_headers",
    ],
)

cc_library(
    name = "kernel_support",
    hdrs = [
        "check.h",
        "kernel_support.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//third_party:absl",
        "//third_party:cuda_headers",
    ],
)
