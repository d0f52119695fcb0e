load("//config:rules.bzl", "shard8_binary")

shard8_binary(
    name = "plan",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        "//third_party:absl",
        "//tools/program",
        "//tools/train:flags",
        "//tools/train:step",
    ],
)
