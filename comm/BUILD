load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "comm",
    srcs = [
        "communicator.cc",
        "future.cc",
        "mesh.cc",
        "run_ranks.cc",
    ],
    hdrs = [
        "communicator.h",
        "future.h",
        "mesh.h",
        "run_ranks.h",
        "types.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":transport",
        "//device",
        "//third_party:absl",
    ],
)

cc_library(
    name = "transport",
    srcs = ["transport.cc"],
    hdrs = [
        "transport.h",
        "types.h",
    ],
    visibility = ["//comm:__subpackages__"],
    deps = [
        "//device",
        "//third_party:absl",
    ],
)

filegroup(
    name = "text",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tools/train:__pkg__"],
)
