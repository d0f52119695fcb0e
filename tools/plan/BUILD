load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "plan",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        "//third_party:absl",
        "//tools/train:flags",
        "//tools/train:parts",
    ],
)
