load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_binary(
    name = "schedule",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":report",
        "//pipeline:schedule",
        "//pipeline:timeline",
        "//third_party:absl",
    ],
)

cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    implementation_deps = ["//pipeline:timeline"],
    visibility = ["//tests/pipeline:__pkg__"],
    deps = [
        "//pipeline:schedule",
        "//third_party:absl",
    ],
)
