load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "cpu",
    srcs = ["kernels.cc"],
    visibility = ["//fsdp:__pkg__"],
    deps = [
        "//device/cpu:kernel_support",
        "//fsdp:kernels",
    ],
    alwayslink = True,
)
