load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "cpu",
    srcs = ["kernels.cc"],
    visibility = ["//comm:__subpackages__"],
    deps = [
        "//comm:kernels",
        "//device/cpu:kernel_support",
    ],
    alwayslink = True,
)
