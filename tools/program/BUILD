load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "program",
    srcs = ["program.cc"],
    hdrs = ["program.h"],
    visibility = ["//tools:__subpackages__"],
    deps = ["//third_party:absl"],
)
