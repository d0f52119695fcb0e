load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "cpu",
    srcs = ["cpu_device.cc"],
    hdrs = ["cpu_device.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":kernel_support",
        "//device",
        "//third_party:absl",
    ],
)

# What the CPU kernels of every layer are written with.
cc_library(
    name = "kernel_support",
    srcs = [
        "convert.cc",
        "gemm.cc",
        "workers.cc",
    ],
    hdrs = [
        "convert.h",
        "gemm.h",
        "targets.h",
        "workers.h",
    ],
    textual_hdrs = ["simd-inl.h"],
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//third_party:absl",
        "//third_party:highway",
        "//third_party:onednn",
    ],
)
