load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_binary(
    name = "plan",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":planner",
        "//third_party:absl",
        "//tools/train:flags",
    ],
)

cc_library(
    name = "planner",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fsdp",
        "//third_party:absl",
        "//third_party:json",
        "//tools/train:parts",
    ],
)
