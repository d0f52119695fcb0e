load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_kernels", "if_cuda")

cc_library(
    name = "threads",
    srcs = [
        "meeting.cc",
        "meeting.h",
        "task.cc",
        "task.h",
        "threads.cc",
    ],
    hdrs = ["threads.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":cpu_kernels",
        ":kernels",
        "//comm",
        "//comm:transport",
        "//third_party:absl",
    ] + if_cuda([":cuda"]),
)

cc_library(
    name = "kernels",
    hdrs = ["kernels.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//comm",
        "//device:back_ends",
        "//third_party:absl",
    ],
)

cc_library(
    name = "cpu_kernels",
    srcs = ["cpu_kernels.cc"],
    deps = [
        ":kernels",
        "//device/cpu:kernel_support",
    ],
    alwayslink = True,
)

cuda_kernels(
    name = "cuda",
    srcs = ["cuda_kernels.cu"],
    deps = [":kernels"],
)
