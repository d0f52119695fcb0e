load("//config:rules.bzl", "shard8_binary", "shard8_library")

shard8_binary(
    name = "schedule",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":report",
        "//pipeline:schedule",
        "//pipeline:timeline",
        "//third_party:absl",
        "//tools/program",
    ],
)

shard8_library(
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
