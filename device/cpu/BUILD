load("//config:defs.bzl", "NEEDS_CPU")
load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = [
        "copy.cc",
        "copy.h",
        "cpu_device.cc",
        "gemm.cc",
        "gemm.h",
        "matmul.cc",
        "matmul.h",
        "prefetcher.h",
    ],
    hdrs = ["cpu_device.h"],
    join = False,
    kind = "kernels",
    target_compatible_with = NEEDS_CPU,
    deps = [
        ":kernel_support",
        "//device",
        "//device:arena",
        "//third_party:absl",
    ],
)

# What the CPU kernels of every layer are written with.
shard8_library(
    name = "kernel_support",
    srcs = [
        "convert.cc",
        "workers.cc",
    ],
    hdrs = [
        "cache.h",
        "convert.h",
        "targets.h",
        "workers.h",
    ],
    join = False,
    kind = "kernels",
    target_compatible_with = NEEDS_CPU,
    textual_hdrs = [
        "simd-inl.h",
        "tile-inl.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//third_party:absl",
        "//third_party:highway",
    ],
)
